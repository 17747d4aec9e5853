"""Ends the calls that a program hands over: to tasks, to threads, or as deferred results."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ray_asyncdag._native import MEMORY_RETRY_SECONDS, Call, Program, is_turn_over, start_turn
from ray_asyncdag.actor import running
from ray_asyncdag.actor.deferral import Deferred
from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.actor.executors.loop import LoopExecutor
from ray_asyncdag.actor.executors.pending import Items, ThreadedCall
from ray_asyncdag.actor.threads import Threads
from ray_asyncdag.base.background import (
    BackgroundLoop,
    Tasks,
    call_on,
    cancel_all,
    running_loop,
    supervisor,
)
from ray_asyncdag.base.identity import Identity
from ray_asyncdag.protocol.actor_plan import ActorPlan

DEFERRED_TYPES = (Deferred, concurrent.futures.Future)

# No window is larger, so no deferred result has to wait for a thread.
_MOST_THREADS = 4096

_coroutine_runner = BackgroundLoop("ray_asyncdag-deferred")


class Finishers:
    def __init__(
        self,
        plan: ActorPlan,
        identity: Identity,
        on_quiet: Callable[[], None],
        on_crash: Callable[[str], None],
    ) -> None:
        self.program: Program | None = None
        self._identity = identity
        self._is_ordered, self._on_quiet, self._on_crash = plan.is_ordered, on_quiet, on_crash
        # These take no slot, since they may be waiting for a generator that needs one.
        self._iterating = {s.id for s in plan.steps if s.streaming and s.streaming.iterates}
        self._threads: dict[object, Threads] = {}
        # The user's code that teardown waits for.
        self._running: set[Call] = set()
        self._cancellable: dict[Call, asyncio.Task[Any]] = {}
        # Teardown cannot wait for these, since no more items or credit will come.
        self._streaming: set[Call] = set()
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
            self._tasks.start_now(self._await_method(step, call, result))
        elif isinstance(result, ThreadedCall):
            job = functools.partial(self._run, call, result.work, result.limit.slots)
            context = contextvars.copy_context()
            self._threads_for("methods", result.limit.count).put(lambda: context.run(job))
        elif isinstance(result, Items):
            if result.limit is None:
                self._tasks.start_now(self._await_items(step, call, result.generator))
            else:
                self._queue_items(call, result, contextvars.copy_context())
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
            threads.put(functools.partial(result.context.run, self._run, call, result.run))
        else:
            coroutine = self._await_deferred(call, result)
            self._loop().call_soon_threadsafe(self._tasks.start, coroutine, context=result.context)

    def cancel_calls(self) -> None:
        for call, task in list(self._cancellable.items()):
            if (program := self.program) and program.is_cancelled(call):
                call_on(task.get_loop(), self._cancel, call)

    def _cancel(self, call: Call) -> None:
        """Only once, so that a `finally` block can await."""
        if task := self._cancellable.pop(call, None):
            task.cancel()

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
        for call, task in list(self._cancellable.items()):
            if call in self._streaming:
                call_on(task.get_loop(), self._cancel, call)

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
            self._streaming.discard(call)
            self._cancellable.pop(call, None)
            if self._closed.done():
                self._on_quiet()

    def _begin(self, call: Call) -> Program:
        if (program := self.program) is None or not program.begin(call):
            self._cancellable.pop(call, None)
            raise asyncio.CancelledError
        running.handed_over.set((self._identity, call.executions()))
        return program

    def _run(self, call: Call, work: Callable[[], Any], slots: Any = None) -> None:
        with slots or contextlib.nullcontext(), self._ending(call) as end:
            self._begin(call)
            end(work())

    async def _await_method(self, step: int, call: Call, coroutine: Any) -> None:
        """The result is copied before anything else on the loop can change it."""
        with contextlib.closing(coroutine), self._ending(call) as end:
            self._make_cancellable(call, is_streaming=step in self._iterating)
            async with self._slot(step):
                self._begin(call)
                end(await _loop_executor().gated(coroutine))

    def _slot(self, step: int) -> contextlib.AbstractAsyncContextManager[Any]:
        return _loop_executor().slot(not self._is_ordered and step not in self._iterating)

    async def _await_items(self, step: int, call: Call, generator: Any) -> None:
        async def send_all() -> None:
            changed = asyncio.Event()
            async with contextlib.aclosing(generator):
                while True:
                    async with self._slot(step):
                        program = self._begin(call)
                        async for item in generator:
                            if not program.send_item(call, item, True):
                                break
                        else:
                            return
                    if is_turn_over():
                        await asyncio.sleep(0)
                        start_turn()
                    while not program.has_credit(call, changed.set):
                        changed.clear()
                        await changed.wait()

        with self._ending(call) as end:
            self._make_cancellable(call, is_streaming=True)
            end(await _loop_executor().gated(send_all()))

    def _queue_items(self, call: Call, items: Items, context: contextvars.Context) -> None:
        """On a threaded actor, a generator has a thread only while it has credit."""

        def job() -> None:
            if context.run(self._send_some, call, items):
                self._queue_when_there_is_credit(call, items, context)

        assert items.limit is not None
        self._threads_for("methods", items.limit.count).put(job)

    def _queue_when_there_is_credit(self, call: Call, *job: Any) -> None:
        again = functools.partial(self._queue_when_there_is_credit, call, *job)
        if (program := self.program) and program.has_credit(call, again):
            self._queue_items(call, *job)

    def _send_some(self, call: Call, items: Items) -> bool:
        """Returns whether the generator has more."""
        assert items.limit is not None
        with items.limit.slots, self._ending(call) as end:
            with contextlib.ExitStack() as unless_parked:
                unless_parked.callback(items.generator.close)
                program = self._begin(call)
                if not all(program.send_item(call, item, False) for item in items.generator):
                    unless_parked.pop_all()
                    return True
            end(None)
        return False

    async def _await_deferred(self, call: Call, deferred: Deferred) -> None:
        coroutine: Any = deferred.work
        with contextlib.closing(coroutine), self._ending(call, holds_up_teardown=False) as end:
            self._make_cancellable(call)
            self._begin(call)
            deferred.select_device()
            end(await coroutine)

    def _make_cancellable(self, call: Call, is_streaming: bool = False) -> None:
        if is_streaming:
            self._streaming.add(call)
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


def _loop_executor() -> LoopExecutor:
    found = executor()
    assert isinstance(found, LoopExecutor)
    return found
