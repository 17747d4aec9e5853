"""Ends the calls that a program hands over: coroutines, threaded calls and deferred results."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ray_asyncdag._native import MEMORY_RETRY_SECONDS, Call, Program
from ray_asyncdag.actor.deferral import Deferred
from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.actor.executors.loop import LoopExecutor
from ray_asyncdag.actor.executors.thread import ThreadedCall
from ray_asyncdag.actor.threads import Threads
from ray_asyncdag.base.background import (
    BackgroundLoop,
    Tasks,
    call_on,
    cancel_all,
    running_loop,
    supervisor,
)

DEFERRED_TYPES = (Deferred, concurrent.futures.Future)

# No window is larger, so no deferred result has to wait for a thread.
_MOST_THREADS = 4096

_coroutine_runner = BackgroundLoop("ray_asyncdag-deferred")


class Finishers:
    def __init__(
        self, is_ordered: bool, on_quiet: Callable[[], None], on_crash: Callable[[str], None]
    ) -> None:
        self.program: Program | None = None
        self._is_ordered, self._on_quiet, self._on_crash = is_ordered, on_quiet, on_crash
        self._threads: dict[object, Threads] = {}
        # The user's code that teardown waits for.
        self._running: set[Call] = set()
        self._cancellable: dict[Call, asyncio.Task[Any]] = {}
        self._tasks = Tasks()
        self._closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._closed.set_running_or_notify_cancel()
        self._coroutine_loop: asyncio.AbstractEventLoop | None = None
        self._is_retrying = False

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    def add(self, step: int, call: Call, result: Any) -> None:
        """Called where the method ran."""
        if inspect.iscoroutine(result):
            self._tasks.start(self._await_method(call, result))
        elif isinstance(result, ThreadedCall):
            job = functools.partial(self._run, call, result.work, result.slots)
            context = contextvars.copy_context()
            self._threads_for("methods", result.concurrency).put(lambda: context.run(job))
        elif isinstance(result, concurrent.futures.Future):
            # Whoever settles it may be on a thread that must not be held up, such as one of Ray's.
            threads, job = (
                self._threads_for("any"),
                functools.partial(self._run, call, result.result),
            )
            result.add_done_callback(lambda _: threads.put(job))
        elif callable(result.work):
            # In an ordered graph, one step's functions run one after another.
            threads = self._threads_for(step, 1) if self._is_ordered else self._threads_for("any")
            threads.put(functools.partial(self._run, call, result.run))
        else:
            coroutine = self._await_deferred(call, result)
            self._loop().call_soon_threadsafe(self._tasks.start, coroutine, context=result.context)

    def cancel_calls(self) -> None:
        for call, task in list(self._cancellable.items()):
            if (program := self.program) and program.is_cancelled(call):
                self._cancellable.pop(call, None)
                call_on(task.get_loop(), task.cancel)

    def close(self) -> None:
        """Drops the work that has not begun."""
        self.program = None
        if self._closed.done():
            return
        self._closed.set_result(None)
        if not self._running:
            self._on_quiet = lambda: None
        self._on_crash = lambda _: None
        for threads in list(self._threads.values()):
            threads.close()

    def _threads_for(self, purpose: object, most: int = _MOST_THREADS) -> Threads:
        if purpose not in self._threads:
            self._threads.setdefault(purpose, Threads(most))
        if self._closed.done():
            self._threads[purpose].close()
        return self._threads[purpose]

    @contextlib.contextmanager
    def _ending(
        self, call: Call, holds_up_teardown: bool = True
    ) -> Iterator[Callable[[Any], None]]:
        """Gives the function that takes the call's value. An exception takes that value's place."""
        if holds_up_teardown:
            self._running.add(call)
        try:
            yield functools.partial(self._end, call, False)
        except BaseException as error:
            self._end(call, True, error)
        finally:
            self._running.discard(call)
            self._cancellable.pop(call, None)
            if self._closed.done():
                self._on_quiet()

    def _begin(self, call: Call) -> None:
        if (program := self.program) is None or not program.begin(call):
            raise asyncio.CancelledError

    def _run(self, call: Call, work: Callable[[], Any], slots: Any = None) -> None:
        with slots or contextlib.nullcontext(), self._ending(call) as end:
            self._begin(call)
            end(work())

    async def _await_method(self, call: Call, coroutine: Any) -> None:
        """The result is copied before anything else on the loop can change it."""
        loop_executor = executor()
        assert isinstance(loop_executor, LoopExecutor)
        with contextlib.closing(coroutine), self._ending(call) as end:
            self._make_cancellable(call)
            async with loop_executor.slot(self._is_ordered):
                self._begin(call)
                end(await loop_executor.gated(coroutine))

    async def _await_deferred(self, call: Call, deferred: Deferred) -> None:
        coroutine: Any = deferred.work
        with contextlib.closing(coroutine), self._ending(call, holds_up_teardown=False) as end:
            self._make_cancellable(call)
            self._begin(call)
            deferred.select_device()
            end(await coroutine)

    def _make_cancellable(self, call: Call) -> None:
        if not self._is_ordered and (task := asyncio.current_task()):
            self._cancellable[call] = task

    def _end(self, call: Call, is_error: bool, outcome: Any) -> None:
        if (program := self.program) is None:
            return
        try:
            (program.finish_with_error if is_error else program.finish)(call, outcome)
            # The executor may be in a long method, so it cannot be left to try again.
            if not program.flush() and not self._is_retrying:
                self._is_retrying = True
                supervisor.spawn(self._flush_when_there_is_memory())
            executor().wake(program)
        except BaseException as error:
            self._on_crash(f"the engine failed: {error!r}")

    async def _flush_when_there_is_memory(self) -> None:
        while program := self.program:
            await asyncio.sleep(MEMORY_RETRY_SECONDS)
            self._is_retrying = False
            if program.flush() or self._is_retrying:
                program.wake()
                return
            self._is_retrying = True

    def _loop(self) -> asyncio.AbstractEventLoop:
        """Deferred coroutines run on the actor's own loop, if it has one."""
        if self._coroutine_loop is None:
            self._coroutine_loop = running_loop() or _coroutine_runner.spawn(self._until_closed())
        return self._coroutine_loop

    async def _until_closed(self) -> None:
        await asyncio.wrap_future(self._closed)
        await cancel_all(self._tasks)
