"""Holds an async actor's graph calls back while Ray stores what a plain call has returned.

Ray does that on another thread, so a graph call could change the value half way through.
"""

import asyncio
import concurrent.futures
import contextlib
import inspect
import types
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterator
from typing import Any

from ray_asyncdag._ray import this_actor
from ray_asyncdag._ray.this_actor import Method
from ray_asyncdag.base.background import call_on, running_loop


class ResultGate:
    """For the actor's default loop. Other concurrency groups are meant to run beside it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._calls: set[object] = set()
        # The gate is closed while this has anything in it.
        self.storing: set[object] = set()
        self._has_opened = asyncio.Event()
        # Graph calls wait inside it, so that new plain calls cannot keep the gate closed for ever.
        self._turnstile = asyncio.Lock()
        this_actor.surround_plain_calls(self._around_call)
        this_actor.wrap_users_methods(self._wrap)
        this_actor.watch_streamed_items(self._close_for_item)

    async def until_open(self) -> None:
        async with self._turnstile:
            while self.storing:
                self._has_opened.clear()
                await self._has_opened.wait()

    @types.coroutine
    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Awaits a graph call, and lets it go on only while the gate is open."""
        error: BaseException | None = None
        while True:
            try:
                if self.storing:
                    yield from self.until_open().__await__()
            except BaseException as cancellation:
                error = cancellation
            try:
                awaited = coroutine.send(None) if error is None else coroutine.throw(error)
            except StopIteration as stop:
                return stop.value
            try:
                error = None
                yield awaited
            except BaseException as thrown:
                error = thrown

    @contextlib.contextmanager
    def _around_call(self) -> Iterator[None]:
        self._calls.add(call := this_actor.call_id())
        try:
            yield
        finally:
            self._calls.discard(call)
            if call in self.storing:
                call_on(self._loop, self._open_for, call)

    def _open_for(self, stored: object) -> None:
        self.storing.discard(stored)
        self._has_opened.set()

    def _is_on_loop(self) -> bool:
        return running_loop() is self._loop

    def _close_for_item(self, storing: "concurrent.futures.Future[Any]") -> None:
        if self._is_on_loop():
            self.storing.add(storing)
            storing.add_done_callback(lambda _: call_on(self._loop, self._open_for, storing))

    async def _give_way(self) -> None:
        if self._turnstile.locked() and self._is_on_loop():
            async with self._turnstile:
                pass

    def _wrap(self, method: Method) -> Method:
        is_async = inspect.iscoroutinefunction(method)

        async def call(*args: Any, **kwargs: Any) -> Any:
            await self._give_way()
            result = await method(*args, **kwargs) if is_async else method(*args, **kwargs)
            if self._is_on_loop():
                self.storing.add(call := this_actor.call_id())
                # It was cancelled, or it began before there was a gate.
                if call not in self._calls:
                    self.storing.discard(call)
            return result

        async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            sent = None
            async with contextlib.aclosing(method(*args, **kwargs)) as items:
                with contextlib.suppress(StopAsyncIteration):
                    while True:
                        await self._give_way()
                        sent = yield await items.asend(sent)

        return stream if inspect.isasyncgenfunction(method) else call
