"""An execution's outputs taken together, as `submit` and `map` give them."""

import concurrent.futures
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ray_asyncdag._native import NO_VALUE, Execution
from ray_asyncdag.compiler.plan import Plan
from ray_asyncdag.runtime import callbacks, failures
from ray_asyncdag.runtime.driver.listener import Condition
from ray_asyncdag.runtime.driver.live_graph import Deadline
from ray_asyncdag.runtime.futures import UsersFuture

if TYPE_CHECKING:
    from ray_asyncdag.runtime.driver.graph import CompiledDAG


OnDone = Callable[[Any, Exception | None], object]


def is_done(execution: Execution, plan: Plan) -> bool:
    if not plan.returns_list:
        return execution.is_done(0)
    return all(map(execution.is_done, range(len(plan.outputs))))


def value_of(execution: Execution, plan: Plan) -> Any:
    """For an execution that is done. Raises the first output's error, if any has one."""
    values = []
    for position in range(len(plan.outputs)):
        value = execution.value(position)
        if value is NO_VALUE:
            raise failures.as_error(execution.failure(position))
        values.append(value)
    return values if plan.returns_list else values[0]


def outcome_of(execution: Execution, plan: Plan) -> tuple[Any, Exception | None]:
    try:
        return value_of(execution, plan), None
    except Exception as error:
        return None, error


def wait(execution: Execution, plan: Plan, timeout: float | None = None) -> bool:
    if not plan.returns_list:
        return execution.wait(0, timeout)
    deadline = Deadline(timeout)
    return all(execution.wait(position, deadline.left()) for position in range(len(plan.outputs)))


class Completion:
    """Tells a callback how an execution ended, at a fraction of a Future's cost."""

    __slots__ = ("_callback", "_execution", "_graph")

    def __init__(self, graph: "CompiledDAG", execution: Execution, callback: OnDone) -> None:
        self._graph, self._execution, self._callback = graph, execution, callback

    def done(self) -> bool:
        return is_done(self._execution, self._graph._live.plan)

    def report(self) -> None:
        callbacks.run(self._callback, *outcome_of(self._execution, self._graph._live.plan))


class SubmittedFuture(UsersFuture):
    """Settled by whoever asks, so that no second thread is on the path of `result()`.

    Only a callback or `concurrent.futures.wait` makes the watcher settle it instead. Every use of
    a Future starts by taking `_condition`, and every such wait by reading `_waiters`.
    """

    def __init__(self, graph: "CompiledDAG", execution: Execution) -> None:
        self._pending: tuple[CompiledDAG, Execution] | None = None
        self._is_watched = False
        super().__init__()
        self._state = "RUNNING"
        self._pending = graph, execution

    @property
    def _condition(self) -> threading.Condition:
        if self._pending is not None:
            self._settle_if_done()
        return self.__condition

    @_condition.setter
    def _condition(self, condition: threading.Condition) -> None:
        self.__condition = condition

    @property
    def _waiters(self) -> list[Any]:
        self._watch()
        return self.__waiters

    @_waiters.setter
    def _waiters(self, waiters: list[Any]) -> None:
        self.__waiters = waiters

    def result(self, timeout: float | None = None) -> Any:
        self._wait(timeout)
        is_value = self._state == "FINISHED" and self._exception is None
        return self._result if is_value else super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()

    def add_done_callback(self, fn: Callable[["concurrent.futures.Future[Any]"], object]) -> None:
        # Watched first, so that a chain of callbacks that each submit again does not recurse.
        self._watch()
        super().add_done_callback(fn)

    def _wait(self, timeout: float | None) -> None:
        if (pending := self._pending) is not None:
            graph, execution = pending
            if not wait(execution, graph._live.plan, timeout and max(timeout, 0)):
                raise concurrent.futures.TimeoutError
            self._settle_if_done()

    def _settle_if_done(self) -> None:
        """Nobody has to be told, so Ctrl-C cannot leave this half done."""
        if (pending := self._pending) is None or self._is_watched:
            return
        graph, execution = pending
        if is_done(execution, graph._live.plan):
            value, error = outcome_of(execution, graph._live.plan)
            with self.__condition:
                if self._state == "RUNNING" and not self._is_watched:
                    self._result, self._exception, self._state = value, error, "FINISHED"
                    self._pending = None

    def _watch(self) -> None:
        if (pending := self._pending) is not None and not self._is_watched:
            graph, execution = pending
            plan = graph._live.plan
            graph._background_watch.when_done(
                Condition(lambda: is_done(execution, plan)), self._settle_and_tell
            )
            self._is_watched = True

    def _settle_and_tell(self, _: object) -> None:
        with self.__condition:
            pending, self._is_watched = self._pending, True
        if pending is not None and self._state == "RUNNING":
            value, error = outcome_of(pending[1], pending[0]._live.plan)
            self._pending = None
            self.set_result(value) if error is None else self.set_exception(error)
