"""The control connection between a graph's driver and one actor. It carries no user data.

Its end of file is how each side learns that the other has died.
"""

import asyncio
import contextlib
import enum
import os
import socket
import struct
import weakref
from collections.abc import AsyncIterator, Iterator

from ray_asyncdag import _native


class Signal(enum.Enum):
    # From the driver.
    CLOSE = b"c"
    # Like CLOSE, after a death or a crash: transfers that are under way will never end.
    ABORT = b"a"
    # From an actor.
    IDLE = b"i"
    STOPPED = b"s"
    CRASHED = b"x"
    SHORT_OF_MEMORY = b"m"
    HOLDS_REFS = b"r"


_links: "weakref.WeakSet[Link]" = weakref.WeakSet()


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        _links.add(self)

    def send(self, signal: Signal) -> None:
        """Any thread may send. A peer that has gone shows as end of file, not here."""
        with contextlib.suppress(OSError):
            self._connection.send(signal.value, socket.MSG_NOSIGNAL)

    async def signals(self) -> AsyncIterator[Signal]:
        """Ends when the peer has closed the link or died."""
        loop = asyncio.get_running_loop()
        with self._watching_peer(loop), contextlib.suppress(ConnectionError):
            while data := await loop.sock_recv(self._connection, 4096):
                for position in range(len(data)):
                    yield Signal(data[position : position + 1])

    @contextlib.contextmanager
    def _watching_peer(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """A child that the peer forked from native code keeps the socket open after its death."""
        credentials = self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        with contextlib.ExitStack() as stack:
            # This fails for a peer that is already dead, or in another PID namespace.
            with contextlib.suppress(OSError):
                pidfd = _native.open_pidfd(struct.unpack("iII", credentials)[0])
                stack.callback(os.close, pidfd)
                loop.add_reader(pidfd, self._connection.shutdown, socket.SHUT_RD)
                stack.callback(loop.remove_reader, pidfd)
            yield

    def finish_sending(self) -> None:
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._connection.close()


def close_all() -> None:
    """A forked child that kept these open would hide its parent's death."""
    for link in list(_links):
        link.close()
