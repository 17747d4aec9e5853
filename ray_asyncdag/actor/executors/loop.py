"""Runs the graph calls of an async actor on that actor's own event loop."""

import asyncio
import contextlib
import inspect
import os
import threading
from collections.abc import Awaitable
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag._native import MEMORY_RETRY_SECONDS, State
from ray_asyncdag._ray import this_actor
from ray_asyncdag._ray.this_actor import Method
from ray_asyncdag.actor import profilers
from ray_asyncdag.actor.executors.result_gate import ResultGate
from ray_asyncdag.actor.executors.thread import OnEnd
from ray_asyncdag.base.background import Tasks


class LoopExecutor:
    can_suspend = True
    lock = None

    def __init__(self) -> None:
        self._tasks = Tasks()
        self._profiling = contextlib.ExitStack()
        self._thread: int | None = None
        self._gate: ResultGate | None = None

    def learn_from_plain_call(self) -> None:
        """Graph calls run on the thread that runs plain calls, so they have its settings."""
        self._gate = self._gate or ResultGate(_default_loop(this_actor.instance()))

    def method(self, instance: object, name: str) -> Method:
        method = this_actor.bound_method(instance, name)
        loop = this_actor.event_loop(instance, name)
        return method if loop is _default_loop(instance) else _on_other_loop(method, loop)

    def blocks_graph_calls(self) -> bool:
        return threading.get_ident() == self._thread

    def run(self, instance: object, program: _native.Program, on_end: OnEnd) -> None:
        def start() -> None:
            self._thread = threading.get_ident()
            if not self._tasks:
                self._profiling.enter_context(profilers.around_graph_calls())
            assert self._gate is not None
            self._tasks.start(_serve(program, self._gate, on_end)).add_done_callback(self._on_done)

        _default_loop(instance).call_soon_threadsafe(start)

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        if not self._tasks:
            self._profiling.close()


def _default_loop(instance: object) -> asyncio.AbstractEventLoop:
    return this_actor.event_loop(instance, "__ray_ready__")


def _on_other_loop(method: Method, loop: asyncio.AbstractEventLoop) -> Method:
    """Each concurrency group has a loop of its own."""

    async def run(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        return await result if inspect.iscoroutine(result) else result

    async def call(*args: Any, **kwargs: Any) -> Any:
        future = asyncio.run_coroutine_threadsafe(_outcome(run(*args, **kwargs)), loop)
        value, error = await asyncio.wrap_future(future)
        if error:
            raise error
        return value

    return call


async def _outcome(call: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """A task that raised SystemExit would stop the whole loop."""
    try:
        return await call, None
    except BaseException as error:
        return None, error


async def _serve(program: _native.Program, gate: ResultGate, on_end: OnEnd) -> None:
    loop = asyncio.get_running_loop()
    rung = asyncio.Event()

    def on_ring() -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(program.eventfd)
        rung.set()

    loop.add_reader(program.eventfd, on_ring)
    crash = None
    try:
        while True:
            if gate.storing:
                await gate.until_open()
            if (state := program.serve_for_a_turn()) is State.OVER:
                break
            if state is State.SUSPENDED:
                # A task gives the call its own context, and lets it be cancelled, like a plain one.
                await asyncio.create_task(_finish_method(program, gate))
            elif state is State.STUCK:
                rung.clear()
                await rung.wait()
            else:
                await asyncio.sleep(MEMORY_RETRY_SECONDS if state is State.SHORT_OF_MEMORY else 0)
    except BaseException as error:
        crash = error
    loop.remove_reader(program.eventfd)
    on_end(crash)


async def _finish_method(program: _native.Program, gate: ResultGate) -> None:
    """The result is copied before anything else on the loop can change it."""
    value, error = await _outcome(gate.run(program.take_coroutine()))
    if error is None:
        program.resume(value)
    else:
        program.resume_with_error(error)
