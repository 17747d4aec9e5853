"""Runs users' callbacks one after another, away from the thread that delivers results.

When one takes long, a new thread goes on with the rest.
"""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from ray_asyncdag.base.background import logger, watcher
from ray_asyncdag.base.deadline import Deadline

_PATIENCE_SECONDS, _POLL_SECONDS = 0.2, 0.001
_THREAD_NAME = "ray_asyncdag-callbacks"

_Job = tuple[Callable[..., object], tuple[Any, ...], set[object], object]


def run(callback: Callable[..., object], *args: Any, unfinished: set[object] | None = None) -> None:
    """Called by a user's own thread, it runs the callback at once, as a standard Future does."""
    if not watcher.is_current():
        callback(*args)
        return
    unfinished = set() if unfinished is None else unfinished
    unfinished.add(token := object())
    if not _Runner.open:
        _Runner.open = _Runner()
    _Runner.open.jobs.put((callback, args, unfinished, token))


def wait_for(unfinished: set[object], timeout: float | None = None) -> None:
    """Returns at once in a callback, which would otherwise wait for itself."""
    deadline = Deadline(timeout)
    while unfinished and deadline.left() != 0 and threading.current_thread().name != _THREAD_NAME:
        time.sleep(_POLL_SECONDS)


def forget_threads() -> None:
    _Runner.open = None


class _Runner:
    """Runs the callbacks of one busy period."""

    open: "_Runner | None" = None

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._begun = 0
        self._start_thread()
        watcher.spawn(self._oversee())

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    async def _oversee(self) -> None:
        while True:
            begun = self._begun
            await asyncio.sleep(_PATIENCE_SECONDS)
            if begun != self._begun:
                continue
            if self.jobs.empty():
                break
            self._start_thread()
        _Runner.open = None
        self.jobs.put(None)

    def _serve(self) -> None:
        while self._thread is threading.current_thread() and self._run_next():
            pass

    def _run_next(self) -> bool:
        if (job := self.jobs.get()) is None:
            # A thread that has been replaced may be waiting too.
            self.jobs.put(None)
            return False
        self._begun += 1
        callback, args, unfinished, token = job
        try:
            callback(*args)
        except BaseException:
            logger.exception("The callback %r raised.", callback)
        unfinished.discard(token)
        return True
