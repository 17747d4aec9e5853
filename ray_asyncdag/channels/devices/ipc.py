"""Tensors from one process to another through a ring of slots in the writer's device memory.

For each slot the writer copies in, records "full" and sends a byte; the reader waits for "full",
copies out, records "free" and sends a byte back. The bytes matter because a wait binds to the
latest record at the time of the call. Readers copy out, since users keep what they receive.
"""

import contextlib
import multiprocessing.connection
import os
import pickle
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from ray_asyncdag.channels.devices.transport import Transport, Wait

SLOTS = 4
SLOT_BYTES = 16 << 20


class SharedSlots(Protocol):
    """The device's side of it. `stream` is what `queue` passed to `start`."""

    device: torch.device

    def create(self, size: int, events: int) -> object:
        """Returns what another process needs for `open`."""

    def open(self, handles: Any) -> None: ...
    def queue(
        self, tensors: Sequence[torch.Tensor], start: Callable[[int], object], reads: bool
    ) -> Wait: ...
    def allocating(self) -> contextlib.AbstractContextManager[object]: ...
    def copy_in(self, offset: int, address: int, size: int, stream: int) -> None: ...
    def copy_out(self, address: int, offset: int, size: int, stream: int) -> None: ...
    def record(self, event: int, stream: int) -> None: ...
    def wait(self, event: int, stream: int) -> None: ...
    def finish(self, seconds: float) -> None: ...
    def close(self) -> None: ...


class Meeting:
    """The writer's socket. Both ends prove that they know the key before anything is unpickled."""

    def __init__(self) -> None:
        self.offer = f"\0ray_asyncdag-{secrets.token_hex(16)}", secrets.token_bytes(32)
        self.listener = multiprocessing.connection.Listener(self.offer[0], authkey=self.offer[1])


class IpcTransport(Transport):
    def __init__(
        self, slots: SharedSlots, offer: tuple[str, bytes], meeting: Meeting | None
    ) -> None:
        self.device = slots.device
        self._slots = slots
        self._is_writer = meeting is not None
        self._chunks = 0
        self._credits = SLOTS
        if meeting is not None:
            with meeting.listener:
                connection = meeting.listener.accept()
        else:
            connection = multiprocessing.connection.Client(offer[0], authkey=offer[1])
        with connection:
            if self._is_writer:
                connection.send_bytes(pickle.dumps(slots.create(SLOTS * SLOT_BYTES, 2 * SLOTS)))
            else:
                slots.open(pickle.loads(connection.recv_bytes()))
            self._socket = socket.socket(fileno=os.dup(connection.fileno()))

    def _chunks_of(self, tensors: Sequence[torch.Tensor]) -> Iterator[tuple[int, int, int]]:
        """The slot, address and size of each piece."""
        for tensor in tensors:
            for start in range(0, tensor.nbytes, SLOT_BYTES):
                self._chunks += 1
                size = min(SLOT_BYTES, tensor.nbytes - start)
                yield self._chunks % SLOTS, tensor.data_ptr() + start, size

    def _hear(self, most: int) -> int:
        if count := len(self._socket.recv(most)):
            return count
        raise ConnectionError("the other end of a CUDA IPC edge has gone")

    def send(self, tensors: Sequence[torch.Tensor], readers: Sequence[int]) -> Wait:
        def start(stream: int) -> None:
            for slot, address, size in self._chunks_of(tensors):
                self._credits = (self._credits or self._hear(SLOTS)) - 1
                self._slots.wait(SLOTS + slot, stream)
                self._slots.copy_in(slot * SLOT_BYTES, address, size, stream)
                self._slots.record(slot, stream)
                self._socket.sendall(b".", socket.MSG_NOSIGNAL)

        return self._slots.queue(tensors, start, reads=True)

    def receive(self, tensors: Sequence[torch.Tensor], writer: int) -> Wait:
        def start(stream: int) -> None:
            for slot, address, size in self._chunks_of(tensors):
                self._hear(1)
                self._slots.wait(slot, stream)
                self._slots.copy_out(address, slot * SLOT_BYTES, size, stream)
                self._slots.record(SLOTS + slot, stream)
                self._socket.sendall(b".", socket.MSG_NOSIGNAL)

        return self._slots.queue(tensors, start, reads=False)

    def allocating(self) -> contextlib.AbstractContextManager[object]:
        return self._slots.allocating()

    def finish(self, seconds: float) -> None:
        self._slots.finish(seconds)

    def abort(self) -> None:
        with contextlib.suppress(OSError), self._socket:
            if self._is_writer:
                # Freeing memory that the reader still has open is undefined, so it closes first.
                self._socket.shutdown(socket.SHUT_WR)
                self._socket.settimeout(5)
                while self._socket.recv(SLOTS):
                    pass
            else:
                self._socket.shutdown(socket.SHUT_RD)
                self._slots.close()
        if self._is_writer:
            self._slots.close()
