"""Encrypts a graph's connections when Ray's own are, with the same certificates."""

import asyncio
import contextlib
import os
import socket
import ssl

from ray_asyncdag.base.background import supervisor
from ray_asyncdag.base.checks import is_switched_on

_CHUNK_BYTES = 1 << 20


async def wrap(connection: socket.socket, was_accepted: bool) -> socket.socket:
    """With TLS, gives a local socket whose bytes the supervisor relays. Call on the supervisor."""
    if not is_switched_on("RAY_USE_TLS"):
        return connection
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if was_accepted else ssl.PROTOCOL_TLS_CLIENT)
    # The cluster's CA vouches for the host, and the graph's secret for the process.
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_cert_chain(os.environ["RAY_TLS_SERVER_CERT"], os.environ["RAY_TLS_SERVER_KEY"])
    context.load_verify_locations(os.environ["RAY_TLS_CA_CERT"])

    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader(_CHUNK_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    # The transport closes its socket, and the caller may close its own at any time.
    own = socket.socket(fileno=connection.detach())
    if was_accepted:
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, own, ssl=context)
    else:
        transport, _ = await loop.create_connection(
            lambda: protocol, sock=own, ssl=context, server_hostname=""
        )
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    supervisor.spawn(_relay(reader, asyncio.StreamWriter(transport, protocol, reader, loop), ours))
    return theirs


async def _relay(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, local: socket.socket
) -> None:
    async def pump(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await source.read(_CHUNK_BYTES):
                target.write(data)
                await target.drain()
        target.close()
        with contextlib.suppress(OSError):
            await target.wait_closed()

    local_reader, local_writer = await asyncio.open_connection(sock=local, limit=_CHUNK_BYTES)
    await asyncio.gather(pump(reader, local_writer), pump(local_reader, writer))
