"""What `execute` returns."""

from typing import TYPE_CHECKING, Any, NoReturn

from ray.exceptions import RayChannelTimeoutError
from ray.experimental import compiled_dag_ref

from ray_asyncdag._native import NO_VALUE, Execution
from ray_asyncdag._ray import serialization
from ray_asyncdag.runtime import failures
from ray_asyncdag.runtime.driver.output import Output
from ray_asyncdag.runtime.options import seconds

if TYPE_CHECKING:
    from ray_asyncdag.runtime.driver.graph import CompiledDAG


class CompiledDAGRef(Output, compiled_dag_ref.CompiledDAGRef):
    """One output of one execution. Like an ObjectRef, it can be read any number of times."""

    def __init__(self, graph: "CompiledDAG", execution: Execution, position: int) -> None:
        self._graph = graph
        self._execution = execution
        self._position = position

    def get(self, timeout: float | None = None) -> Any:
        """Wait for the value. A timeout of 0 only looks, and -1 has no limit."""
        timeout = self._graph._get_timeout if timeout is None else seconds("timeout", timeout)
        if self._claim is not None:
            self._wait_within_quota(timeout)
        value = self._execution.get(self._position, timeout)
        return self._get_slowly(timeout) if value is NO_VALUE else value

    def _wait_within_quota(self, timeout: float | None) -> None:
        # A traceback would keep a local variable, and so the claim, alive.
        if (quota := self._graph._quota) is not None:
            quota.check_buffer(self._execution.index)
        if not self._execution.wait(self._position, timeout):
            self._time_out(timeout)
        self._count_fetch(with_earlier=True)

    def _get_slowly(self, timeout: float | None) -> Any:
        execution, position = self._execution, self._position
        if execution.is_forfeit:
            self._graph._live.raise_if_closed()
        if not execution.is_done(position):
            self._time_out(timeout)
        if (failure := execution.failure(position)) is not None:
            raise failures.as_error(failure, is_for_plain_get=True)
        # It arrived just after the wait ended.
        return execution.value(position)

    def _time_out(self, timeout: float | None) -> NoReturn:
        raise RayChannelTimeoutError(
            f"{self} was not ready within {timeout} s. It is still running: get it again, with a "
            "longer timeout or a larger RAY_CGRAPH_get_timeout."
        )


def _refuse_to_send(ref: CompiledDAGRef) -> NoReturn:
    raise TypeError("Serialization of CompiledDAGRef is not supported. Get its value first.")


serialization.RAY_REDUCERS[CompiledDAGRef] = _refuse_to_send
