"""Keeps a forked child, such as a DataLoader worker, and its parent out of each other's way."""

import asyncio
import functools
import os
import threading

from ray_asyncdag import _native
from ray_asyncdag.base import callbacks
from ray_asyncdag.base.background import supervisor, watcher
from ray_asyncdag.protocol import control

_forking = threading.local()
# Without a descriptor to spare, there is no telling when a child has ended.
_held_for_good: list[_native.Lease] = []


@functools.cache
def set_up() -> None:
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)


def _before() -> None:
    _forking.leases, _forking.pipe = _native.prepare_for_fork(), None
    if _forking.leases:
        try:
            _forking.pipe = os.pipe()
        except OSError:
            _held_for_good.extend(_forking.leases)


def _in_parent() -> None:
    leases, pipe, _forking.leases, _forking.pipe = _forking.leases, _forking.pipe, [], None
    if pipe:
        read_end, write_end = pipe
        os.close(write_end)
        supervisor.spawn(_hold_until_closed(leases, read_end))


async def _hold_until_closed(leases: list[_native.Lease], read_end: int) -> None:
    """The child holds the pipe's other end until it exits or calls exec."""
    loop = asyncio.get_running_loop()
    closed = asyncio.Event()
    loop.add_reader(read_end, closed.set)
    await closed.wait()
    loop.remove_reader(read_end)
    os.close(read_end)
    leases.clear()


def _in_child() -> None:
    _native.disown_all_memory()
    _forking.leases = []
    control.close_all()
    supervisor.forget_thread()
    watcher.forget_thread()
    callbacks.forget_threads()
