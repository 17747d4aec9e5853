"""What `execute_async` returns."""

import asyncio
import contextvars
from collections.abc import Callable, Generator
from typing import Any, Generic

from ray_asyncdag._native import NO_VALUE, Execution
from ray_asyncdag._ray import compiled_graph
from ray_asyncdag.api.output import Output
from ray_asyncdag.base.background import running_loop
from ray_asyncdag.base.generic import T
from ray_asyncdag.driver.live.result import Owner


class CompiledDAGFuture(Output, compiled_graph.CompiledDAGFuture, Generic[T]):
    """One output of one execution, with the interface of `asyncio.Future`.

    It belongs to no loop: any loop may await it, and a callback runs on the loop that added it.
    It never reads a channel itself. Cancelling it gives up on the value, and in an unordered graph
    cancelling all of an execution's futures cancels that execution.
    """

    _asyncio_future_blocking = False
    _value: Any = NO_VALUE
    _error: BaseException | None = None
    _is_cancelled = False
    _cancel_message: Any = None

    def __init__(
        self, owner: Owner, execution: Execution, output: int, first_loop: asyncio.AbstractEventLoop
    ) -> None:
        # Calling the base class would add a tenth to a round trip.
        self.owner, self.execution, self.output = owner, execution, output
        self._first_loop = first_loop

    def __await__(self) -> Generator[Any, None, T]:
        if self._is_cancelled:
            raise self._make_cancelled_error()
        if self._value is NO_VALUE:
            value: T = self.execution.take_within_turn(self.output)
            if value is not NO_VALUE:
                self._value = value
                if self.ticket is not None:
                    self._count_fetch()
                return value
        try:
            yield from self.until_done()
        except asyncio.CancelledError as cancellation:
            self.cancel(*cancellation.args[:1])
            raise
        return self.result()

    __iter__ = __await__

    def done(self) -> bool:
        return self._is_cancelled or self.execution.is_done(self.output)

    def cancelled(self) -> bool:
        return self._is_cancelled

    def result(self) -> T:
        if self._value is NO_VALUE and (error := self.exception()) is not None:
            raise error
        value: T = self._value
        return value

    def exception(self) -> BaseException | None:
        if self._value is not NO_VALUE or self._error is not None:
            return self._error
        if self._is_cancelled:
            raise self._make_cancelled_error()
        if not self.execution.is_done(self.output):
            raise asyncio.InvalidStateError(f"{self} is not done yet. Await it first.")
        self._count_fetch()
        value, self._error = self.outcome()
        if self._error is None:
            self._value = value
        return self._error

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        self._is_cancelled, self._cancel_message = True, msg
        self.ticket = None
        if self.execution.give_up_output():
            self.cancel_execution()
        self.owner.live.listeners.look_again()
        return True

    def _make_cancelled_error(self) -> asyncio.CancelledError:
        message = self._cancel_message
        return asyncio.CancelledError() if message is None else asyncio.CancelledError(message)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """The running loop, or outside any the one that submitted the execution."""
        return running_loop() or self._first_loop

    def add_done_callback(
        self,
        callback: Callable[["CompiledDAGFuture[T]"], object],
        *,
        context: contextvars.Context | None = None,
    ) -> None:
        context = contextvars.copy_context() if context is None else context
        self.owner.live.listeners.on(self.get_loop()).watch(self, callback, context)

    def remove_done_callback(self, callback: Callable[["CompiledDAGFuture[T]"], object]) -> int:
        return self.owner.live.listeners.on(self.get_loop()).unwatch(self, callback)
