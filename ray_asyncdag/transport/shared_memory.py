"""Creates a graph's anonymous files and hands them to its other processes on this host.

The files have no name, so the only way in is the FileServer, whose secret travels through Ray.
"""

import asyncio
import contextlib
import os
import secrets
import socket
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import ray

from ray_asyncdag import _native
from ray_asyncdag._ray import this_process
from ray_asyncdag.base.background import supervisor
from ray_asyncdag.transport import authentication
from ray_asyncdag.transport.acceptor import Acceptor

# Linux passes at most 253 descriptors in one message.
_DESCRIPTORS_AT_ONCE = 250
_ANSWER_SECONDS = 60


def as_file(descriptor: int) -> BinaryIO:
    return open(descriptor, "r+b", buffering=0)


def new_file(name: str) -> BinaryIO:
    file = as_file(_native.open_memfd(name))
    os.fchmod(file.fileno(), 0o600)
    return file


def new_region() -> BinaryIO:
    file = new_file("ray_asyncdag")
    try:
        file.truncate(_native.FILE_BYTES)
    except OSError as error:
        file.close()
        raise OSError(
            error.errno,
            f"{error.strerror}: a graph's memory is a sparse file of 256 TiB, of which only the "
            "pages in use are real. Start the driver and Ray with `ulimit -f unlimited`",
        ) from None
    return file


def new_eventfd() -> BinaryIO:
    return as_file(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK))


class Budget:
    """A limit on shared memory, and the file in which its graphs count what they use."""

    def __init__(self, limit: int) -> None:
        self.file = new_file("ray_asyncdag-budget")
        with contextlib.ExitStack() as unless_set:
            _native.set_budget(unless_set.enter_context(self.file).fileno(), limit)
            unless_set.pop_all()
        weakref.finalize(self, self.file.close).atexit = False


_default_budget: "weakref.WeakValueDictionary[int, Budget]" = weakref.WeakValueDictionary()


def default_limit() -> int:
    return this_process.memory_of_container() // 2


@contextlib.contextmanager
def budget_for(max_memory: int | None) -> Iterator[int]:
    """Gives the descriptor of the budget's file.

    Of the graphs that this process sets up, those without a limit of their own share one.
    """
    if max_memory is not None:
        budget = Budget(max_memory)
    else:
        budget = _default_budget.get(os.getpid()) or Budget(default_limit())
        _default_budget[os.getpid()] = budget
    yield budget.file.fileno()


def host_key() -> str:
    """Equal for processes that can hand memory to each other and belong to one Ray node."""
    network = os.stat("/proc/self/ns/net").st_ino
    return f"{ray.get_runtime_context().get_node_id()}:{network}"


@dataclass(frozen=True)
class Address:
    path: str
    secret: bytes


def listen() -> tuple[socket.socket, Address]:
    """The socket is in the abstract namespace, so it leaves no file behind."""
    address = Address(f"\0ray_asyncdag-{secrets.token_hex(16)}", authentication.new_secret())
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(address.path)
    listener.listen(socket.SOMAXCONN)
    return listener, address


def connect(address: Address, name: int) -> socket.socket:
    with contextlib.ExitStack() as unless_admitted:
        connection = unless_admitted.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(address.path)
        connection.setblocking(False)
        checking = authentication.check_server(connection, address.secret, name)
        supervisor.run(asyncio.wait_for(checking, _ANSWER_SECONDS))
        connection.settimeout(_ANSWER_SECONDS)
        unless_admitted.pop_all()
    return connection


class FileServer(Acceptor):
    """Serves descriptors to the clients that hold its address. Each gives its process."""

    def __init__(self, descriptors: dict[int, list[int]]) -> None:
        self._descriptors = descriptors
        listener, self.address = listen()
        listener.setblocking(False)
        super().__init__(listener)

    async def _admit(
        self, connection: socket.socket, cleanup: contextlib.ExitStack
    ) -> tuple[int, socket.socket]:
        process = await authentication.check_client(connection, self.address.secret)
        descriptors = self._descriptors[process]
        for start in range(0, len(descriptors), _DESCRIPTORS_AT_ONCE):
            socket.send_fds(connection, [b"."], descriptors[start : start + _DESCRIPTORS_AT_ONCE])
        return process, connection


@contextlib.contextmanager
def fetch_files(
    address: Address, process: int, count: int
) -> Iterator[tuple[socket.socket, list[int]]]:
    """The descriptors last as long as the block; the connection outlasts one that succeeds."""
    descriptors: list[int] = []
    connection = connect(address, process)
    try:
        while len(descriptors) < count:
            _, batch, flags, _ = socket.recv_fds(connection, 1, _DESCRIPTORS_AT_ONCE)
            descriptors += batch
            if not batch or flags & socket.MSG_CTRUNC:
                raise OSError("could not receive the graph's descriptors; raise `ulimit -n`")
        yield connection, descriptors
    except BaseException:
        connection.close()
        raise
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
