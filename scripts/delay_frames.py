"""Passes Ethernet frames between two interfaces, late. Not every kernel has netem.

python -m scripts.delay_frames INTERFACE INTERFACE SECONDS
"""

import asyncio
import socket
import sys

_ALL_PROTOCOLS = 3
# Keeps the notes on checksums and segmentation that veth leaves for hardware to act on.
_SOL_PACKET, _PACKET_VNET_HDR = 263, 15


def open_interface(name: str) -> socket.socket:
    raw = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ALL_PROTOCOLS))
    raw.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    raw.bind((name, 0))
    return raw


def main(first: str, second: str, seconds: str) -> None:
    def forward(source: socket.socket, target: socket.socket) -> None:
        loop.call_later(float(seconds), target.send, source.recv(1 << 18))

    loop = asyncio.new_event_loop()
    ends = open_interface(first), open_interface(second)
    for source, target in (ends, ends[::-1]):
        loop.add_reader(source, forward, source, target)
    loop.run_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
