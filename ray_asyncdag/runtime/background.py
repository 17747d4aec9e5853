"""Threads that do a graph's slow work off the hot path, and exist only while there is some."""

import asyncio
import concurrent.futures
import contextvars
import logging
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

_Result = TypeVar("_Result")

logger = logging.getLogger("ray_asyncdag")


class BackgroundLoop:
    """An event loop on a daemon thread that ends with its last coroutine."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.forget_thread()

    def forget_thread(self) -> None:
        self._lock = threading.RLock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._coroutines = 0
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.AbstractEventLoop:
        """Returns the loop, which runs at least until the coroutine ends."""
        with self._lock:
            if self._loop is None:
                loop = asyncio.SelectorEventLoop()
                threading.Thread(target=_run, args=(loop,), name=self._name, daemon=True).start()
                self._loop = loop
            self._coroutines += 1
            self._loop.call_soon_threadsafe(self._start, coroutine, context=contextvars.Context())
            return self._loop

    def run(self, coroutine: Coroutine[Any, Any, _Result]) -> _Result:
        """Waits for the coroutine, and cancels it if that wait is interrupted."""
        outcome: concurrent.futures.Future[_Result] = concurrent.futures.Future()
        is_over = asyncio.Event()

        async def run_to_outcome() -> None:
            task = asyncio.create_task(coroutine)
            task.add_done_callback(lambda _: is_over.set())
            await is_over.wait()
            await cancel_all([task])
            if not task.cancelled():
                if error := task.exception():
                    outcome.set_exception(error)
                else:
                    outcome.set_result(task.result())

        loop = self.spawn(run_to_outcome())
        try:
            return outcome.result()
        finally:
            call_on(loop, is_over.set)

    def is_current(self) -> bool:
        return threading.current_thread().name == self._name

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._finish)

    def _finish(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("%s failed.", self._name, exc_info=error)
        with self._lock:
            self._coroutines -= 1
            if self._coroutines == 0:
                self._loop = None
                task.get_loop().call_soon(task.get_loop().stop)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: Any) -> None:
    """Like call_soon_threadsafe, but does nothing once the loop is closed. Safe in finalizers."""
    try:
        loop.call_soon_threadsafe(function, *args)
    except RuntimeError:
        if not loop.is_closed():
            raise


async def cancel_all(tasks: "list[asyncio.Task[Any]] | set[asyncio.Task[Any]]") -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


supervisor = BackgroundLoop("ray_asyncdag-supervisor")
# Users' callbacks may block, and the supervisor has to notice deaths meanwhile.
callback_runner = BackgroundLoop("ray_asyncdag-callbacks")
