"""What `execute_async` returns."""

import asyncio
import contextvars
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from ray.experimental import compiled_dag_ref

from ray_asyncdag._native import NO_VALUE, Execution, is_turn_over
from ray_asyncdag.runtime import failures
from ray_asyncdag.runtime.driver.output import Output

if TYPE_CHECKING:
    from ray_asyncdag.runtime.driver.graph import CompiledDAG

Callback = Callable[["CompiledDAGFuture"], object]


class CompiledDAGFuture(Output, compiled_dag_ref.CompiledDAGFuture):
    """One output of one execution, with the interface of `asyncio.Future`.

    It belongs to no loop: any loop may await it, and a callback runs on the loop that added it.
    It never reads a channel itself. Cancelling it gives up on the value; the execution still runs.
    """

    _asyncio_future_blocking = False
    _value: Any = NO_VALUE
    _error: BaseException | None = None
    _is_cancelled = False
    _cancel_message: Any = None

    def __init__(
        self,
        graph: "CompiledDAG",
        execution: Execution,
        position: int,
        first_loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._graph = graph
        self._execution = execution
        self._position = position
        self._first_loop = first_loop

    def __await__(self) -> Generator[Any, None, Any]:
        if self._value is NO_VALUE and not self._is_cancelled:
            value = self._execution.take_within_turn(self._position)
            if value is not NO_VALUE:
                self._value = value
                if self._claim is not None:
                    self._count_fetch()
                return value
        if not self.done():
            # A task that suspended on this object would run our Python as it does so. Ctrl-C there
            # would leave a task that nothing can wake or cancel.
            try:
                yield from self._graph._listeners.here().until(self.done).__await__()
            except asyncio.CancelledError as cancellation:
                self.cancel(*cancellation.args[:1])
                raise
        elif not self._is_cancelled and is_turn_over():
            self._graph._listeners.here().schedule()
            yield
        return self.result()

    __iter__ = __await__

    def done(self) -> bool:
        return self._is_cancelled or self._execution.is_done(self._position)

    def cancelled(self) -> bool:
        return self._is_cancelled

    def result(self) -> Any:
        if self._value is NO_VALUE and (error := self.exception()) is not None:
            raise error
        return self._value

    def exception(self) -> BaseException | None:
        if self._value is not NO_VALUE or self._error is not None:
            return self._error
        if self._is_cancelled:
            raise self._make_cancelled_error()
        execution, position = self._execution, self._position
        if not execution.is_done(position):
            raise asyncio.InvalidStateError(f"{self} is not done yet. Await it first.")
        self._count_fetch()
        try:
            self._value = execution.value(position)
        except Exception as error:
            self._error = error
        else:
            if self._value is NO_VALUE:
                self._error = failures.as_error(execution.failure(position))
        return self._error

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        self._is_cancelled, self._cancel_message = True, msg
        self._claim = None
        self._graph._listeners.look_again()
        return True

    def _make_cancelled_error(self) -> asyncio.CancelledError:
        message = self._cancel_message
        return asyncio.CancelledError() if message is None else asyncio.CancelledError(message)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """The running loop, or outside any the one that submitted the execution."""
        return asyncio._get_running_loop() or self._first_loop

    def add_done_callback(
        self, callback: Callback, *, context: contextvars.Context | None = None
    ) -> None:
        context = contextvars.copy_context() if context is None else context
        self._graph._listeners.on(self.get_loop()).watch(self, callback, context)

    def remove_done_callback(self, callback: Callback) -> int:
        return self._graph._listeners.on(self.get_loop()).unwatch(self, callback)
