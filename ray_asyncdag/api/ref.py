"""What `execute` returns."""

from collections.abc import Generator
from typing import Any, Generic, NoReturn

from ray_asyncdag._native import NO_VALUE
from ray_asyncdag._ray import compiled_graph, serialization
from ray_asyncdag._ray.compiled_graph import RayChannelTimeoutError
from ray_asyncdag.api.output import Output
from ray_asyncdag.base.checks import seconds
from ray_asyncdag.base.generic import T


class CompiledDAGRef(Output, compiled_graph.CompiledDAGRef, Generic[T]):
    """One output of one execution. Like an ObjectRef, it can be read any number of times."""

    def ready(self) -> bool:
        """Whether `get` would return, or raise, at once."""
        return self.done()

    def wait(self, timeout: float | None = None) -> bool:
        """Like `ready`, but it waits up to `timeout` seconds for that. It consumes nothing."""
        return self.execution.wait(self.output, timeout)

    def cancel(self) -> bool:
        """In an unordered graph, skip what is left of the execution. False if it is too late."""
        return self.cancel_execution()

    def get(self, timeout: float | None = None) -> T:
        """Wait for the value. A timeout of 0 only looks, and -1 has no limit."""
        value: T
        graph = self.owner.live
        timeout = graph.options.get_timeout if timeout is None else seconds("timeout", timeout)
        if self.ticket is not None:
            # A traceback would keep a local variable, and so the ticket, alive.
            self.ticket.quota.check_buffer(self.execution.index)
            if not self.wait(timeout):
                self._time_out(timeout)
            self._count_fetch(with_earlier=True)
        if graph.life.is_torn_down:
            self._raise_if_taken_away()
        if (value := self.execution.get(self.output, timeout)) is not NO_VALUE:
            return value
        value = self.value(is_for_plain_get=True) if self.done() else self._time_out(timeout)
        return value

    def __await__(self) -> Generator[Any, None, T]:
        if not self.execution.is_done_within_turn(self.output):
            yield from self.until_done()
        self._count_fetch()
        if self.owner.live.life.is_torn_down:
            self._raise_if_taken_away()
        value: T = self.execution.get(self.output, 0)
        return self.value() if value is NO_VALUE else value

    def _raise_if_taken_away(self) -> None:
        if self.execution.index >= self.owner.live.driver.fetched:
            self.owner.live.life.raise_if_closed()

    def _time_out(self, timeout: float | None) -> NoReturn:
        raise RayChannelTimeoutError(
            f"{self} was not ready within {timeout} s. It is still running: get it again, with a "
            "longer timeout or a larger RAY_CGRAPH_get_timeout."
        )


def _refuse_to_send(ref: CompiledDAGRef) -> NoReturn:
    raise TypeError("Serialization of CompiledDAGRef is not supported. Get its value first.")


serialization.RAY_REDUCERS[CompiledDAGRef] = _refuse_to_send
