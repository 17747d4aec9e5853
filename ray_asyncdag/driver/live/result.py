"""The one way in which an execution completes. Refs, futures, `map` and pools are built on it."""

from collections.abc import Callable, Generator
from typing import Any, Protocol

from ray.exceptions import TaskCancelledError

from ray_asyncdag._native import NO_VALUE, Execution, is_turn_over
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.protocol import failures

# A value and None, or None and an error.
Outcome = tuple[Any, BaseException | None]

CANCELLED = TaskCancelledError(error_message="The execution was cancelled.")


class Owner(Protocol):
    """The graph stays open for as long as this lives."""

    live: LiveGraph


class Result:
    """One output of one execution, or with `LiveGraph.whole_result` all of them."""

    def __init__(self, owner: Owner, execution: Execution, output: int) -> None:
        self.owner = owner
        self.execution = execution
        self.output = output

    @property
    def index(self) -> int:
        return self.execution.index

    def done(self) -> bool:
        return self.execution.is_done(self.output)

    def wait(self, timeout: float | None = None) -> bool:
        return self.execution.wait(self.output, timeout)

    def cancel_execution(self) -> bool:
        """False in an ordered graph, and if it has settled already."""
        return self.execution.cancel(CANCELLED)

    def is_cancelled(self) -> bool:
        return self.execution.is_cancelled

    def has_started(self) -> bool:
        return True

    def until_done(self) -> Generator[Any, None, None]:
        """For `__await__`. A coroutine whose turn is over gives way even if the result is there."""
        listener = self.owner.live.listeners.here()
        if not self.done():
            # A task that suspended on this object would run our Python as it does so. Ctrl-C there
            # would leave a task that nothing can wake or cancel.
            yield from listener.until(self.done, self.execution.index).__await__()
        elif is_turn_over():
            listener.schedule()
            yield

    def call_when_done(self, callback: Callable[[Any], object]) -> None:
        """Calls it with this result on the watcher's thread, which it must not hold up."""
        self.owner.live.background_watch.when_done(self, callback)

    def value(self, is_for_plain_get: bool = False) -> Any:
        """Once it is done, this decodes a new copy of the value, or raises the error."""
        if (value := self.execution.value(self.output)) is NO_VALUE:
            raise failures.as_error(self.failure(), is_for_plain_get)
        return value

    def failure(self) -> Any:
        """The exception that abandoned it, the report of a method's exception, or None."""
        return self.execution.failure(self.output)

    def error(self) -> BaseException | None:
        failure = self.failure()
        return None if failure is None else failures.as_error(failure)

    def outcome(self) -> Outcome:
        try:
            if (value := self.execution.value(self.output)) is NO_VALUE:
                return None, failures.as_error(self.failure())
        except Exception as error:
            return None, error
        return value, None
