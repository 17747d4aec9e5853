"""The executions that a graph's `map` has submitted ahead."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from ray_asyncdag._native import AHEAD, Execution
from ray_asyncdag.api.mapping import Pipeline
from ray_asyncdag.compiler.plan import Signature
from ray_asyncdag.driver.live import submitting
from ray_asyncdag.driver.live.result import Owner, Result

# Running further ahead with large inputs only pushes them out of the cache, onto fresh pages.
_BYTES_AHEAD = 16 << 20
# Other callers of an unordered graph get the rest of its window.
_MOST_AHEAD = 256

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class GraphPipeline(Pipeline):
    """Only the execution whose result is asked for may take more than spare memory."""

    def __init__(self, owner: Owner, is_ordered: bool) -> None:
        self._owner, self._graph = owner, owner.live
        session, limit = owner.live.session, owner.live.options.max_memory
        self._signature, self._window = session.plan.signature, session.window
        if not session.plan.is_ordered:
            self._window = min(self._window, _MOST_AHEAD)
        self._is_ordered, self._seen_progress = is_ordered or session.plan.is_ordered, -1
        self._fewest_ahead = min(self._window, len(session.plan.names) + 2 * len(session.replicas))
        self._bytes_ahead = min(_BYTES_AHEAD, limit // 4) if limit else _BYTES_AHEAD
        self._results: deque[Result] = deque()
        # At most one. Waiting for room could wait for memory that only taking a result would free.
        self._refused: list[_Call] = []
        self._bytes = self._end = 0

    def __bool__(self) -> bool:
        return bool(self._results or self._refused)

    def has_room(self) -> bool:
        most = self._fewest_ahead if self._bytes > self._bytes_ahead else self._window
        return len(self._results) < most and not self._refused

    def add(self, item: Any) -> None:
        self._try(_as_arguments(item, self._signature))

    def _try(self, call: _Call) -> None:
        if isinstance(execution := self._graph.driver.submit(*call, AHEAD), int):
            self._refused.append(call)
        else:
            self._append(execution)

    def _append(self, execution: Execution) -> None:
        self._results.append(Result(self._owner, execution, self._graph.whole_result))
        self._bytes += execution.input_bytes
        self._end = execution.index + 1

    def has_result(self) -> bool:
        if not self._results:
            return False
        if (is_done := self._results[0].done()) or self._is_ordered:
            return is_done
        if self._seen_progress != (progress := self._graph.driver.progress):
            self._seen_progress = progress
            self._results = deque(sorted(self._results, key=Result.done, reverse=True))
        return self._results[0].done()

    def take(self) -> Any:
        result = self._results.popleft()
        self._bytes -= result.execution.input_bytes
        self._graph.driver.want(result.execution.index)
        return result.value()

    def wait(self) -> None:
        if not self._results:
            self._append(submitting.submit(self._graph, *self._refused.pop()))
        elif not self._must_wait():
            return
        elif self._is_ordered:
            self._results[0].wait()
        else:
            self._graph.driver.wait_for_progress(self._seen_progress, None)

    async def wait_async(self) -> None:
        if not self._results:
            self._append(await submitting.submit_async(self._graph, *self._refused.pop()))
        elif self._must_wait():
            await self._graph.listeners.here().until(self.has_result)

    def _must_wait(self) -> bool:
        """Not if the item that was refused now fits, since later ones may fit too."""
        if self._refused:
            try:
                self._try(self._refused.pop())
            except Exception as error:
                self.has_more, self.error = False, error
            if not self._refused:
                return False
        self._graph.driver.want(self._results[0].execution.index)
        return True

    def close(self) -> None:
        self._graph.driver.want(self._end)


def _as_arguments(item: Any, signature: Signature) -> _Call:
    if ... in signature.keys:
        return (item,), {}
    if signature.keywords and not signature.fewest_positional and isinstance(item, Mapping):
        return (), dict(item)
    if signature.fewest_positional > 1 and isinstance(item, tuple | list):
        return tuple(item), {}
    return (item,), {}
