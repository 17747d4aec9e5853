"""Runs the graph calls of an async actor on that actor's own event loop."""

import asyncio
import contextlib
import inspect
import os
import threading
import types
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag._native import MEMORY_RETRY_SECONDS, State
from ray_asyncdag._ray import this_actor
from ray_asyncdag._ray.this_actor import Method
from ray_asyncdag.actor import profilers
from ray_asyncdag.actor.cpu_wait import CpuWait
from ray_asyncdag.actor.executors.pending import Items, as_async_generator, as_generator
from ray_asyncdag.actor.executors.result_gate import ResultGate
from ray_asyncdag.actor.executors.thread import OnEnd
from ray_asyncdag.base.background import Tasks

_DEFAULT_CONCURRENCY = 1000


class LoopExecutor:
    can_suspend = True
    pending_types = (types.CoroutineType,)
    lock = None
    cpu_wait: CpuWait | None = None

    def __init__(self) -> None:
        self.concurrency = this_actor.max_concurrency()
        # Shared by all the actor's unordered graphs.
        self._slots = asyncio.Semaphore(self.concurrency)
        self._tasks = Tasks()
        self._rung: dict[_native.Program, asyncio.Event] = {}
        self._profiling = contextlib.ExitStack()
        self._thread: int | None = None
        self._gate: ResultGate | None = None

    def learn_from_plain_call(self) -> None:
        """Graph calls run on the thread that runs plain calls, so they have its settings."""
        self._gate = self._gate or ResultGate(_default_loop(this_actor.instance()))

    def method(
        self, method: Method, name: str, is_ordered: bool, starts_in_order: bool = False
    ) -> Method:
        """With `starts_in_order`, a plain method cannot overtake a task that has yet to start."""
        instance = this_actor.instance()
        if (loop := this_actor.event_loop(instance, name)) is not _default_loop(instance):
            return _on_other_loop(method, loop)
        # Programs rely on a low limit to keep even their plain methods from running meanwhile.
        has_low_limit = not is_ordered and self.concurrency < _DEFAULT_CONCURRENCY
        is_task = (has_low_limit or starts_in_order) and not inspect.iscoroutinefunction(method)
        return _as_coroutine(method) if is_task else method

    def generator(self, method: Method, name: str) -> Method:
        loop = this_actor.event_loop(instance := this_actor.instance(), name)
        is_elsewhere = loop is not _default_loop(instance)

        def begin(*args: Any, **kwargs: Any) -> Items:
            if not inspect.isasyncgen(items := method(*args, **kwargs)):
                items = as_async_generator(as_generator(items))
            return Items(_items_from(loop, items) if is_elsewhere else items, True)

        return begin

    def slot(self, is_limited: bool) -> AbstractAsyncContextManager[Any]:
        return self._slots if is_limited else contextlib.nullcontext()

    def gated(self, coroutine: Any) -> Awaitable[Any]:
        assert self._gate is not None
        return self._gate.run(coroutine)

    def wake(self, program: _native.Program) -> None:
        if not self.blocks_graph_calls():
            program.wake()
        elif rung := self._rung.get(program):
            rung.set()

    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    blocks_graph_calls = is_own_thread

    def run(self, instance: object, program: _native.Program, on_end: OnEnd) -> None:
        def start() -> None:
            self._thread = threading.get_ident()
            if not self._rung:
                self.cpu_wait = CpuWait()
                self._profiling.enter_context(profilers.around_graph_calls())
            self._rung[program] = asyncio.Event()
            self._tasks.start(self._serve(program, on_end))

        _default_loop(instance).call_soon_threadsafe(start)

    async def _serve(self, program: _native.Program, on_end: OnEnd) -> None:
        assert self._gate is not None
        crash = None
        try:
            await _serve(program, self._gate, self._rung[program])
        except BaseException as error:
            crash = error
        del self._rung[program]
        if not self._rung:
            self._profiling.close()
        on_end(crash)


def _default_loop(instance: object) -> asyncio.AbstractEventLoop:
    return this_actor.event_loop(instance, "__ray_ready__")


def _as_coroutine(method: Method) -> Method:
    async def run(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        return await result if inspect.iscoroutine(result) else result

    return run


def _on_other_loop(method: Method, loop: asyncio.AbstractEventLoop) -> Method:
    """Each concurrency group has a loop of its own."""
    run = _as_coroutine(method)

    async def call(*args: Any, **kwargs: Any) -> Any:
        future = asyncio.run_coroutine_threadsafe(_outcome(run(*args, **kwargs)), loop)
        value, error = await asyncio.wrap_future(future)
        if error:
            raise error
        return value

    return call


async def _items_from(loop: asyncio.AbstractEventLoop, items: Any) -> AsyncGenerator[Any, None]:
    async def advance(step: Callable[[], Awaitable[Any]]) -> Any:
        async with is_idle:
            return await step()

    # A cancelled step may still be unwinding when the generator is to be closed.
    is_idle, there = asyncio.Lock(), _on_other_loop(advance, loop)
    try:
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield await there(items.__anext__)
    finally:
        await there(items.aclose)


async def _outcome(call: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """A task that raised SystemExit would stop the whole loop."""
    try:
        return await call, None
    except BaseException as error:
        return None, error


async def _serve(program: _native.Program, gate: ResultGate, rung: asyncio.Event) -> None:
    def on_ring() -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(program.eventfd)
        rung.set()

    loop = asyncio.get_running_loop()
    loop.add_reader(program.eventfd, on_ring)
    try:
        while True:
            if gate.storing:
                await gate.until_open()
            rung.clear()
            if (state := program.serve_for_a_turn()) is State.OVER:
                return
            if state is State.STUCK or state is State.SUSPENDED:
                due = program.seconds_until_due
                timer = None if due is None else loop.call_later(due, rung.set)
                await rung.wait()
                if timer is not None:
                    timer.cancel()
            else:
                await asyncio.sleep(MEMORY_RETRY_SECONDS if state is State.SHORT_OF_MEMORY else 0)
    finally:
        loop.remove_reader(program.eventfd)
