"""Runs a graph over many items with the pipeline kept full, and gives results in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Iterable,
    Iterator,
    Mapping,
)
from typing import TYPE_CHECKING, Any

from ray_asyncdag._native import Execution, is_turn_over
from ray_asyncdag.compiler.plan import Signature
from ray_asyncdag.progress import counter
from ray_asyncdag.runtime.driver import submitting, whole_result
from ray_asyncdag.runtime.driver.live_graph import LiveGraph

if TYPE_CHECKING:
    from ray_asyncdag.runtime.driver.graph import CompiledDAG

# Running further ahead with large inputs only pushes them out of the cache, onto fresh pages.
_BYTES_AHEAD = 16 << 20
_END = object()

_Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Pipeline:
    """Only the execution whose result is asked for may take more than spare memory."""

    def __init__(self, graph: LiveGraph) -> None:
        self._graph = graph
        self._executions: deque[Execution] = deque()
        self._fewest_ahead = min(graph.window, len(graph.plan.seat_names))
        self._bytes = self._end = 0

    def close(self) -> None:
        self._graph.driver.want(self._end)

    def __len__(self) -> int:
        return len(self._executions)

    def add(self, execution: Execution) -> None:
        self._executions.append(execution)
        self._bytes += execution.input_bytes
        self._end = execution.index + 1

    def try_to_add(self, call: _Call) -> bool:
        """Waiting for room could wait for memory that only taking a result would free."""
        outcome = self._graph.driver.submit_ahead(*call)
        if isinstance(outcome, int):
            return False
        self.add(outcome)
        return True

    def is_full(self) -> bool:
        count = len(self._executions)
        if self._bytes > self._bytes_ahead():
            return count >= self._fewest_ahead
        return count >= self._graph.window

    def _bytes_ahead(self) -> int:
        return min(_BYTES_AHEAD, (self._graph.options.max_memory or _BYTES_AHEAD * 4) // 4)

    def has_result(self) -> bool:
        return bool(self._executions) and whole_result.is_done(
            self._executions[0], self._graph.plan
        )

    def take(self) -> Any:
        execution = self._executions.popleft()
        self._bytes -= execution.input_bytes
        self._graph.driver.want(execution.index)
        whole_result.wait(execution, self._graph.plan)
        return whole_result.value_of(execution, self._graph.plan)

    async def until_result(self) -> None:
        if self._executions:
            self._graph.driver.want(self._executions[0].index)
        await self._graph.listeners.here().until(self.has_result)


def _as_arguments(item: Any, signature: Signature) -> _Call:
    if ... in signature.keys:
        return (item,), {}
    if signature.keywords and not signature.fewest_positional and isinstance(item, Mapping):
        return (), dict(item)
    if signature.fewest_positional > 1 and isinstance(item, tuple | list):
        return tuple(item), {}
    return (item,), {}


def map_items(graph: "CompiledDAG", items: Iterable[Any], progress: bool) -> Iterator[Any]:
    live, pipeline = graph._live, _Pipeline(graph._live)
    remaining = iter(items)
    with counter(items, progress) as count, contextlib.closing(pipeline):
        failure, call = None, None
        while True:
            try:
                if call is None:
                    if (item := next(remaining, _END)) is _END:
                        break
                    call = _as_arguments(item, live.plan.signature)
                if pipeline.try_to_add(call):
                    call = None
                elif not pipeline:
                    pipeline.add(submitting.submit(live, *call))
                    call = None
            except Exception as error:
                # The items before it have run, so their results come first.
                failure = error
                break
            if call is not None:
                yield pipeline.take()
                count()
            while pipeline.is_full() or pipeline.has_result():
                yield pipeline.take()
                count()
        while pipeline:
            yield pipeline.take()
            count()
        if failure is not None:
            raise failure


async def map_items_async(
    graph: "CompiledDAG", items: Iterable[Any] | AsyncIterable[Any], progress: bool
) -> AsyncIterator[Any]:
    live, pipeline = graph._live, _Pipeline(graph._live)
    source = _Source(items)
    with (
        counter(items, progress) as count,
        contextlib.closing(source),
        contextlib.closing(pipeline),
    ):
        failure, has_more, call, needs_room = None, True, None, False
        while has_more or pipeline:
            if pipeline.has_result() and not is_turn_over():
                needs_room = False
                yield pipeline.take()
                count()
            elif not has_more or needs_room or pipeline.is_full() or pipeline.has_result():
                needs_room = False
                await pipeline.until_result()
                yield pipeline.take()
                count()
            elif call or not source.is_async or await source.is_ready_before(pipeline):
                try:
                    if call is None and (has_more := (item := source.take()) is not _END):
                        call = _as_arguments(item, live.plan.signature)
                    if call is None or pipeline.try_to_add(call):
                        call = None
                    elif not (needs_room := bool(pipeline)):
                        pipeline.add(await submitting.submit_async(live, *call))
                        call = None
                except Exception as error:
                    failure, has_more = error, False
        if failure is not None:
            raise failure


class _Source:
    """Items from either kind of iterable. A slow async one must not hold back finished results."""

    def __init__(self, items: Iterable[Any] | AsyncIterable[Any]) -> None:
        self.is_async = isinstance(items, AsyncIterable)
        self._items: Any = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        self._next: asyncio.Future[Any] | None = None

    async def is_ready_before(self, pipeline: _Pipeline) -> bool:
        if self._next is None:
            self._next = asyncio.ensure_future(anext(self._items, _END))
            await asyncio.sleep(0)
        if not self._next.done():
            result = asyncio.ensure_future(pipeline.until_result())
            try:
                await asyncio.wait([self._next, result], return_when=asyncio.FIRST_COMPLETED)
            finally:
                result.cancel()
        return self._next.done()

    def take(self) -> Any:
        if self._next is None:
            return next(self._items, _END)
        ready, self._next = self._next, None
        return ready.result()

    def close(self) -> None:
        if self._next is not None:
            self._next.cancel()
