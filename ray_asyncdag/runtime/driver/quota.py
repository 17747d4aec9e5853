"""Ray's two counting limits. They apply only to a graph that sets them."""

import math

from ray.exceptions import RayCgraphCapacityExceeded

from ray_asyncdag.runtime.options import Options


class Quota:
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

    def open(self, execution: int, outputs: int) -> None:
        self._unfetched[execution] = set(range(outputs))

    def check_get(self, execution: int) -> None:
        """In Ray, getting one execution first moves all earlier ones to a buffer."""
        if execution in self._unfetched and self._most_buffered < math.inf:
            buffered = len(self._buffered) + sum(i < execution for i in list(self._unfetched))
            if buffered >= self._most_buffered:
                raise RayCgraphCapacityExceeded(
                    f"The compiled graph can't have more than {self._most_buffered} buffered "
                    f"results, and you currently have {min(buffered, self._most_buffered)} "
                    "buffered results. Get or drop earlier results first, or raise "
                    "_max_buffered_results."
                )

    def fetch_through(self, execution: int) -> None:
        while execution in self._unfetched:
            self.fetch(min(self._unfetched.copy(), default=execution))

    def fetch(self, execution: int) -> None:
        if outputs := self._unfetched.pop(execution, None):
            self._buffered[execution] = outputs

    def release(self, execution: int, output: int) -> None:
        """The output was read or dropped. This runs in finalizers, so it takes no lock."""
        for executions in (self._unfetched, self._buffered):
            if (outputs := executions.get(execution)) is not None:
                outputs.discard(output)
                if not outputs:
                    executions.pop(execution, None)
