"""Ray's two counting limits. They apply only to a graph that sets them."""

import math

from ray.exceptions import RayCgraphCapacityExceeded

from ray_asyncdag.runtime.options import Options


class Quota:
    """Finalizers change it too, so it takes no lock and iterates only over copies."""

    def __init__(self, options: Options) -> None:
        self._most_unfetched = options.max_inflight_executions or math.inf
        self._most_buffered = options.max_buffered_results or math.inf
        # The outputs that are neither read nor dropped, for each execution in either state.
        self._unfetched: dict[int, set[int]] = {}
        self._buffered: dict[int, set[int]] = {}

    @staticmethod
    def of(options: Options) -> "Quota | None":
        is_set = options.max_inflight_executions or options.max_buffered_results
        return Quota(options) if is_set else None

    def check_room(self) -> None:
        if len(self._unfetched) >= self._most_unfetched:
            raise RayCgraphCapacityExceeded(
                f"The compiled graph can't have more than {self._most_unfetched} in-flight "
                f"executions, and you currently have {len(self._unfetched)} in-flight executions. "
                "Get or drop a result first, or leave _max_inflight_executions unset to wait "
                "for room instead."
            )

    def claim(self, execution: int, output: int) -> "Claim":
        self._unfetched.setdefault(execution, set()).add(output)
        return Claim(self, execution, output)

    def check_buffer(self, execution: int) -> None:
        if execution in self._unfetched and self._most_buffered < math.inf:
            buffered = len(self._buffered) + sum(i < execution for i in list(self._unfetched))
            if buffered >= self._most_buffered:
                raise RayCgraphCapacityExceeded(
                    f"The compiled graph can't have more than {self._most_buffered} buffered "
                    f"results, and you currently have {min(buffered, self._most_buffered)} "
                    "buffered results. Get or drop earlier results first, or raise "
                    "_max_buffered_results."
                )

    def fetch(self, execution: int, with_earlier: bool) -> None:
        for index in list(self._unfetched) if with_earlier else [execution]:
            if index > execution:
                break
            if outputs := self._unfetched.pop(index, None):
                self._buffered[index] = outputs

    def release(self, execution: int, output: int) -> None:
        for executions in (self._unfetched, self._buffered):
            if (outputs := executions.get(execution)) is not None:
                outputs.discard(output)
                if not outputs:
                    executions.pop(execution, None)


class Claim:
    """One output's share of the quota, until it is read or dropped."""

    __slots__ = ("_execution", "_output", "_quota")

    def __init__(self, quota: Quota, execution: int, output: int) -> None:
        self._quota, self._execution, self._output = quota, execution, output

    def check_get(self) -> None:
        self._quota.check_buffer(self._execution)

    def read(self, with_earlier: bool) -> None:
        """In Ray, a blocking get first moves all earlier executions to a buffer."""
        self._quota.fetch(self._execution, with_earlier)
        self._quota.release(self._execution, self._output)

    def __del__(self) -> None:
        self._quota.release(self._execution, self._output)
