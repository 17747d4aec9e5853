"""The compiled graph that users hold."""

import asyncio
import concurrent.futures
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Literal, overload

import ray
from ray.dag import DAGNode

from ray_asyncdag import _native
from ray_asyncdag._native import BARRIER_IF_DROPPED, PLAIN
from ray_asyncdag.api import mapping
from ray_asyncdag.api.future import CompiledDAGFuture
from ray_asyncdag.api.pausing import Paused
from ray_asyncdag.api.pipeline import GraphPipeline
from ray_asyncdag.api.quota import Quota
from ray_asyncdag.api.ref import CompiledDAGRef
from ray_asyncdag.api.stream import Stream, start_stream
from ray_asyncdag.api.submitted import SubmittedFuture
from ray_asyncdag.base import callbacks
from ray_asyncdag.base.background import supervisor
from ray_asyncdag.base.checks import seconds
from ray_asyncdag.base.generic import T
from ray_asyncdag.codec import loans
from ray_asyncdag.compiler.passes import read_dag
from ray_asyncdag.compiler.plan import Plan
from ray_asyncdag.driver import options
from ray_asyncdag.driver.live import registry, submitting
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.driver.live.result import Result
from ray_asyncdag.driver.supervision.starting import start_graph
from ray_asyncdag.errors import GraphClosedError
from ray_asyncdag.observe import collecting, drawing, explain, metrics
from ray_asyncdag.observe.stats import GraphStats
from ray_asyncdag.observe.timeline import Timeline

if TYPE_CHECKING:
    from ray_asyncdag._ray.compiled_graph import Communicator

_KILL_SECONDS = 2.0


class Outputs(list[T]):
    """Only for annotations: the graph of a MultiOutputNode of ints is CompiledDAG[Outputs[int]]."""


@options.with_spelling_help
def compile(
    dag: DAGNode,
    /,
    _submit_timeout: float | None = None,
    _buffer_size_bytes: int | None = None,
    enable_asyncio: bool = False,
    _max_inflight_executions: int | None = None,
    _max_buffered_results: int | None = None,
    _overlap_gpu_communication: bool | None = None,
    _default_communicator: "Communicator | Literal['create'] | None" = "create",
    *,
    name: str | None = None,
    ordered: bool | None = None,
    max_memory: int | None = None,
    independent_outputs: bool = False,
    on_error: Literal["continue", "stop"] = "continue",
    restart: bool = False,
    tensor_backend: Literal["nccl", "gloo"] = "nccl",
    export_metrics: bool = False,
    trace: bool | None = None,
    stall_warning_s: float | None = options.STALL_SECONDS,
) -> "CompiledDAG[Any]":
    """Compile a graph of bound actor methods. docs/reference.md explains the options."""
    chosen = options.parse(**locals())
    graph: CompiledDAG[Any] = start_graph(*read_dag(dag, chosen.ordered), chosen, CompiledDAG)
    if chosen.export_metrics:
        supervisor.spawn(metrics.export_graph(graph.live))
    if os.environ.get("RAY_CGRAPH_VISUALIZE_SCHEDULE") == "1":
        print(graph.explain())
    return graph


def _check_callable(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}.")


class CompiledDAG(Generic[T]):
    """A running graph. Any number of threads, coroutines and event loops may use it at once."""

    def __init__(self, live: LiveGraph) -> None:
        # The engine's side of the graph, which is no part of the public interface.
        self.live = live
        self._submit = live.driver.submit
        self._submit_within_turn = live.driver.submit_within_turn
        self._listeners = live.listeners
        self._returns_list = live.session.plan.returns_list
        self._positions = range(len(live.session.plan.outputs))
        self._quota = Quota.of(live.options)

    @overload
    def execute[EachT](
        self: "CompiledDAG[Outputs[EachT]]", /, *args: Any, **kwargs: Any
    ) -> list[CompiledDAGRef[EachT]]: ...
    @overload
    def execute(self, /, *args: Any, **kwargs: Any) -> CompiledDAGRef[T]: ...
    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start an execution, and return a CompiledDAGRef, or a list for a MultiOutputNode.

        The arguments are captured by the time this returns. If the graph is full, it waits.
        """
        if (quota := self._quota) is not None:
            self._check_room(quota)
        execution = self._submit(args, kwargs, BARRIER_IF_DROPPED)
        if isinstance(execution, int):
            execution = submitting.wait_and_submit(self.live, args, kwargs, BARRIER_IF_DROPPED)
        refs: Any = (
            [CompiledDAGRef(self, execution, position) for position in self._positions]
            if self._returns_list
            else CompiledDAGRef(self, execution, 0)
        )
        if quota is not None:
            self._count(quota, refs)
        return refs

    @overload
    async def execute_async[EachT](
        self: "CompiledDAG[Outputs[EachT]]", /, *args: Any, **kwargs: Any
    ) -> list[CompiledDAGFuture[EachT]]: ...
    @overload
    async def execute_async(self, /, *args: Any, **kwargs: Any) -> CompiledDAGFuture[T]: ...
    async def execute_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like `execute`, but gives CompiledDAGFutures, and waits without blocking the loop."""
        if (quota := self._quota) is not None:
            self._check_room(quota)
        loop = asyncio.get_running_loop()
        if self._listeners.on(loop).submitters:
            execution: _native.Execution | int = 0
        elif quota is None:
            execution = self._submit_within_turn(args, kwargs, PLAIN)
        else:
            # Giving way here would let other coroutines pass the same check.
            execution = self._submit(args, kwargs, PLAIN)
        if isinstance(execution, int):
            execution = await submitting.submit_async(self.live, args, kwargs)
        futures: Any = (
            [CompiledDAGFuture(self, execution, position, loop) for position in self._positions]
            if self._returns_list
            else CompiledDAGFuture(self, execution, 0, loop)
        )
        if quota is not None:
            self._count(quota, futures)
        return futures

    def _check_room(self, quota: Quota) -> None:
        self.live.life.raise_if_closed()
        quota.check_room()

    def _count(self, quota: Quota, outputs: Any) -> None:
        listed = outputs if self._returns_list else [outputs]
        ticket = quota.ticket(listed[0].execution.index)
        for output in listed:
            output.ticket = ticket

    def submit(self, /, *args: Any, **kwargs: Any) -> "concurrent.futures.Future[T]":
        """Start an execution, and return one future for its value, or its list of values."""
        return SubmittedFuture(self._start(args, kwargs))

    def submit_with_callback(
        self,
        on_done: Callable[[T | None, BaseException | None], object],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Like `submit`, but a background thread calls `on_done(value, error)` once instead."""
        _check_callable("on_done", on_done)
        self._start(args, kwargs).call_when_done(
            lambda result: callbacks.run(on_done, *result.outcome())
        )

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        return Result(self, submitting.submit(self.live, args, kwargs), self.live.whole_result)

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream[T]:
        """Start an execution, and return its output's items as they come. It never blocks."""
        return start_stream(self, args, kwargs)

    def map(
        self, items: Iterable[Any], *, ordered: bool = True, progress: bool = False
    ) -> Iterator[T]:
        """Run each item, with the pipeline kept full, and yield the results in order.

        For a graph with several inputs, an item is a tuple of them or a dict of keywords. With
        `ordered=False`, an unordered graph yields each result as soon as it is ready.
        """
        return mapping.map_items(GraphPipeline(self, ordered), items, progress)

    def amap(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        progress: bool = False,
    ) -> AsyncIterator[T]:
        """Like `map`, for `async for`."""
        return mapping.map_items_async(GraphPipeline(self, ordered), items, progress)

    def empty(self, shape: int | Iterable[int], dtype: Any = float) -> Any:
        """Like `numpy.empty`, or `torch.empty` for a torch dtype, but sending it copies nothing.

        As with any argument, what is written to it after `execute` never reaches that execution.
        """
        self.live.life.raise_if_closed()
        return loans.empty_in(self.live.session.memory, shape, dtype)

    def drain(self, timeout: float | None = None) -> None:
        """Wait until every execution submitted so far has run all its methods."""
        count = self.live.driver.submitted
        self.live.wait_until_retired(count, seconds("timeout", timeout))
        self.live.driver.mark_fetched(count)

    async def drain_async(self) -> None:
        """Like `drain`, without blocking the loop."""
        driver = self.live.driver
        count = driver.submitted
        driver.want(count)
        await self._listeners.here().until(lambda: driver.retired >= count)
        driver.mark_fetched(count)

    def paused(self) -> Paused:
        """For `with` or `async with`: waits for running executions, and holds new ones back."""
        return Paused(self.live)

    def teardown(self, kill_actors: bool = False) -> None:
        """End the graph: abandon queued executions and wait for running methods.

        The actors stay usable, unless `kill_actors` is set. Methods then get only a moment.
        """
        timeout = options.teardown_timeout(_KILL_SECONDS if kill_actors else None)
        self.live.begin_teardown(timeout, kill_actors)
        registry.wait_until_ended([self.live])
        if kill_actors and ray.is_initialized():
            for handle in self.live.actors.handles.values():
                ray.kill(handle)

    def on_close(self, callback: Callable[[GraphClosedError], object]) -> None:
        """Have a background thread call `callback(cause)` once the graph takes no more work."""
        _check_callable("callback", callback)
        self.live.life.on_close(callback)

    def __enter__(self) -> "CompiledDAG[T]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.teardown()

    async def __aenter__(self) -> "CompiledDAG[T]":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.teardown)

    def explain(self) -> str:
        """Each actor's schedule, and each edge's channel with the reason for it."""
        return explain.explain(self.live.session)

    def visualize(
        self,
        filename: str = "compiled_graph",
        format: str = "png",
        view: bool = False,
        channel_details: bool = False,
    ) -> str:
        """Write a drawing and return its DOT source. With `format="ascii"`, only return text."""
        if format != "ascii":
            return drawing.draw(self.live, filename, format, view, channel_details)
        if channel_details:
            raise ValueError('channel_details does not go with format="ascii". Use explain().')
        text = drawing.as_ascii(self.live)
        if view:
            print(text)
        return text

    def stats(self) -> GraphStats:
        """Counts, latencies, busy shares and the bottleneck. Print it, or call `to_dict()`."""
        return supervisor.run(collecting.collect(self.live))

    def timeline(self, max_spans: int = 200_000) -> Timeline:
        """Record what happens inside a `with` block, then `save` it as .json, .png or .svg."""
        return Timeline(self.live, max_spans)

    @property
    def plan(self) -> Plan:
        """Each actor's steps and the edges between them. Print it to read it."""
        return self.live.session.plan

    @property
    def is_teardown(self) -> bool:
        return self.live.life.cause is not None

    def get_id(self) -> str:
        return self.live.id

    def __repr__(self) -> str:
        return f"CompiledDAG({self.live.id})"

    def __reduce__(self) -> Any:
        raise TypeError(
            "A CompiledDAG cannot be pickled: only the process that compiled it can run it. "
            "Send the actor handles, and compile there."
        )
