"""The control connection between a graph's driver and one actor or hub. It carries no user data.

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
from typing import Any

from ray_asyncdag import _native


class Signal(enum.IntEnum):
    # From the driver.
    CLOSE = enum.auto()
    # Like CLOSE, after a death or a crash: transfers that are under way will never end.
    ABORT = enum.auto()
    # To a replica that is leaving a graph that goes on.
    RELEASE = enum.auto()
    TRIM = enum.auto()
    PROCESS_IS_GONE = enum.auto()
    # From an actor.
    IDLE = enum.auto()
    STOPPED = enum.auto()
    CRASHED = enum.auto()
    SHORT_OF_MEMORY = enum.auto()
    HOLDS_REFS = enum.auto()
    # From a hub.
    LOST_HOST = enum.auto()


# A signal and the process, host or execution that it is about.
_MESSAGE = struct.Struct("<BQ")

# The execution and the edge of a message, and the ObjectRefs inside it.
HeldRefs = tuple[int, int, list[Any]]

_connections: "weakref.WeakSet[ControlConnection]" = weakref.WeakSet()


class ControlConnection:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        # False if it ended for lack of an answer: the peer may be alive but out of reach.
        self.was_closed_by_peer = True
        _connections.add(self)

    def send(self, signal: Signal, subject: int = 0) -> None:
        """Any thread may send. A peer that has gone shows as end of file, not here."""
        with contextlib.suppress(OSError):
            self._connection.send(_MESSAGE.pack(signal, subject), socket.MSG_NOSIGNAL)

    async def signals(self) -> AsyncIterator[tuple[Signal, int]]:
        """Ends when the peer has closed it, died, or stopped answering."""
        loop = asyncio.get_running_loop()
        unread = b""
        with self._watching_peer(loop):
            while True:
                try:
                    data = await loop.sock_recv(self._connection, 4096)
                except OSError as error:
                    self.was_closed_by_peer, data = isinstance(error, ConnectionError), b""
                if not data:
                    return
                unread += data
                whole = len(unread) - len(unread) % _MESSAGE.size
                for signal, subject in _MESSAGE.iter_unpack(unread[:whole]):
                    yield Signal(signal), subject
                unread = unread[whole:]

    @contextlib.contextmanager
    def _watching_peer(self, loop: asyncio.AbstractEventLoop) -> Iterator[None]:
        """A child that the peer forked from native code keeps the socket open after its death."""
        with contextlib.ExitStack() as stack:
            # This fails for a peer that is dead, in another PID namespace or on another host, and
            # in some sandboxes.
            with contextlib.suppress(OSError):
                credentials = self._connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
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
    for connection in list(_connections):
        connection.close()
