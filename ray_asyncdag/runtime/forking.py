"""Keeps a forked child, such as a DataLoader worker, and its parent out of each other's way."""

import asyncio
import functools
import os
import threading

from ray_asyncdag import _native
from ray_asyncdag.runtime import link
from ray_asyncdag.runtime.background import callback_runner, supervisor

_forking = threading.local()


@functools.cache
def guard() -> None:
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)


def _before() -> None:
    _forking.leases = _native.prepare_for_fork()
    _forking.pipe = os.pipe() if _forking.leases else None


def _in_parent() -> None:
    leases, _forking.leases = _forking.leases, []
    if _forking.pipe:
        read_end, write_end = _forking.pipe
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
    link.close_all()
    supervisor.forget_thread()
    callback_runner.forget_thread()
