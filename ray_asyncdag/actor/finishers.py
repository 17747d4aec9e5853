"""Finishes deferred results, and sends each step's in execution order.

Each step that defers has a thread of its own, so one step's slow result holds up no other's.
"""

import asyncio
import concurrent.futures
import functools
import queue
import time
from collections.abc import Callable
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag.actor import thread_settings
from ray_asyncdag.actor.deferral import Deferred
from ray_asyncdag.base.background import (
    BackgroundLoop,
    Tasks,
    cancel_all,
    running_loop,
    start_thread,
)

DEFERRED_TYPES = (Deferred, concurrent.futures.Future)

_coroutine_runner = BackgroundLoop("ray_asyncdag-deferred")

Work = Callable[[], Any]


class Finishers:
    def __init__(self, on_quiet: Callable[[], None], on_crash: Callable[[str], None]) -> None:
        self.program: _native.Program | None = None
        self._on_quiet, self._on_crash = on_quiet, on_crash
        self._queues: dict[
            int, queue.SimpleQueue[tuple[_native.StepOutput, Work | None] | None]
        ] = {}
        self._running: set[int] = set()
        self._closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._closed.set_running_or_notify_cancel()
        self._tasks = Tasks()
        self._coroutine_loop: asyncio.AbstractEventLoop | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def add(self, step: int, output: _native.StepOutput, result: Any) -> None:
        """Called where the method ran. `result` is None if the output only has to wait its turn."""
        work: Work | None = None
        if isinstance(result, concurrent.futures.Future):
            work = functools.partial(self._wait_for, result)
        elif result is not None and callable(result.work):
            work = functools.partial(self._call, step, result)
        elif result is not None:
            work = functools.partial(self._wait_for, self._start_coroutine(result))
        if step not in self._queues:
            self._queues[step] = queue.SimpleQueue()
            arguments = self._queues[step], thread_settings.capture()
            start_thread("finisher", self._serve, *arguments)
        self._queues[step].put(None if self._closed.done() else (output, work))

    def close(self) -> None:
        """Drops the work that has not begun."""
        self.program = None
        self._closed.set_result(None)
        if not self._running:
            self._on_quiet = lambda: None
        self._on_crash = lambda _: None
        for waiting in list(self._queues.values()):
            waiting.put(None)

    def _call(self, step: int, deferred: Any) -> Any:
        self._running.add(step)
        try:
            deferred.select_device()
            return deferred.context.run(deferred.work)
        finally:
            self._running.discard(step)
            if self._closed.done():
                self._on_quiet()

    def _wait_for(self, future: "concurrent.futures.Future[Any]") -> Any:
        # wait() would never notice a future that was cancelled with no executor to announce it.
        relay: concurrent.futures.Future[None] = concurrent.futures.Future()
        future.add_done_callback(lambda _: relay.set_result(None))
        concurrent.futures.wait([relay, self._closed], return_when="FIRST_COMPLETED")
        return future.result(0)

    def _start_coroutine(self, deferred: Deferred) -> "concurrent.futures.Future[Any]":
        """On the actor's own loop if it has one."""
        outcome: concurrent.futures.Future[Any] = concurrent.futures.Future()

        async def run(coroutine: Any) -> None:
            try:
                deferred.select_device()
                outcome.set_result(await coroutine)
            except BaseException as error:
                outcome.set_exception(error)

        coroutine = run(deferred.work)
        self._loop().call_soon_threadsafe(self._tasks.start, coroutine, context=deferred.context)
        return outcome

    def _loop(self) -> asyncio.AbstractEventLoop:
        if self._coroutine_loop is None:
            self._coroutine_loop = running_loop() or _coroutine_runner.spawn(self._until_closed())
        return self._coroutine_loop

    async def _until_closed(self) -> None:
        await asyncio.wrap_future(self._closed)
        await cancel_all(self._tasks)

    def _serve(self, waiting: "queue.SimpleQueue[Any]", settings: thread_settings.Settings) -> None:
        try:
            thread_settings.apply(settings)
            while self._finish_next(waiting):
                pass
        except BaseException as error:
            self._on_crash(f"the engine failed: {error!r}")

    def _finish_next(self, waiting: "queue.SimpleQueue[Any]") -> bool:
        entry, program = waiting.get(), self.program
        if entry is None or program is None:
            return False
        output, work = entry
        if work is not None:
            began = time.monotonic_ns()
            try:
                value = work()
            except BaseException as error:
                program.fill_with_error(output, error)
            else:
                program.fill(output, value)
            program.record_finishing(output, began)
        while not program.deliver(output):
            time.sleep(_native.MEMORY_RETRY_SECONDS)
        return True
