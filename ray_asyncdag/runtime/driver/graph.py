"""The compiled graph that users hold."""

import asyncio
import concurrent.futures
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any

import ray
from ray.dag import DAGNode

from ray_asyncdag import _native
from ray_asyncdag.channels import loans
from ray_asyncdag.compiler.plan import Plan
from ray_asyncdag.observe import drawing, explain, stats
from ray_asyncdag.observe.stats import GraphStats
from ray_asyncdag.observe.timeline import Timeline
from ray_asyncdag.runtime import options
from ray_asyncdag.runtime.background import supervisor
from ray_asyncdag.runtime.driver import mapping, registry, submitting
from ray_asyncdag.runtime.driver.background_watch import BackgroundWatch
from ray_asyncdag.runtime.driver.future import CompiledDAGFuture
from ray_asyncdag.runtime.driver.live_graph import LiveGraph
from ray_asyncdag.runtime.driver.quota import Quota
from ray_asyncdag.runtime.driver.ref import CompiledDAGRef
from ray_asyncdag.runtime.driver.starting import start_graph
from ray_asyncdag.runtime.driver.whole_result import Completion, OnDone, SubmittedFuture

_KILL_SECONDS = 2.0


def compile(dag: DAGNode, /, *args: Any, **kwargs: Any) -> "CompiledDAG":
    """Compile a graph of bound actor methods. docs/reference.md lists the options."""
    graph = start_graph(dag, options.parse(args, kwargs), CompiledDAG)
    if graph._live.options.export_metrics:
        supervisor.spawn(stats.export(graph._live))
    if os.environ.get("RAY_CGRAPH_VISUALIZE_SCHEDULE") == "1":
        print(graph.explain())
    return graph


class CompiledDAG:
    """A running graph. Any number of threads, coroutines and event loops may use it at once."""

    def __init__(self, live: LiveGraph) -> None:
        self._live = live
        self._submit = live.driver.submit
        self._submit_within_turn = live.driver.submit_within_turn
        self._listeners = live.listeners
        self._returns_list = live.plan.returns_list
        self._positions = range(len(live.plan.outputs))
        self._get_timeout = live.options.get_timeout
        self._quota = Quota.of(live.options)
        self._background_watch = BackgroundWatch(live)
        live.end_with(self)

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start an execution, and return a CompiledDAGRef, or a list for a MultiOutputNode.

        The arguments are captured by the time this returns. If the graph is full, it waits.
        """
        if (quota := self._quota) is not None:
            self._check_room(quota)
        execution = self._submit(args, kwargs, True)
        if isinstance(execution, int):
            execution = submitting.wait_and_submit(self._live, args, kwargs, True)
        refs: Any = (
            [CompiledDAGRef(self, execution, position) for position in self._positions]
            if self._returns_list
            else CompiledDAGRef(self, execution, 0)
        )
        if quota is not None:
            self._count(quota, refs)
        return refs

    async def execute_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like `execute`, but gives CompiledDAGFutures, and waits without blocking the loop."""
        if (quota := self._quota) is not None:
            self._check_room(quota)
        loop = asyncio.get_running_loop()
        if self._listeners.on(loop).submitters:
            execution: _native.Execution | int = 0
        elif quota is None:
            execution = self._submit_within_turn(args, kwargs)
        else:
            # Giving way here would let other coroutines pass the same check.
            execution = self._submit(args, kwargs, False)
        if isinstance(execution, int):
            execution = await submitting.submit_async(self._live, args, kwargs)
        futures: Any = (
            [CompiledDAGFuture(self, execution, position, loop) for position in self._positions]
            if self._returns_list
            else CompiledDAGFuture(self, execution, 0, loop)
        )
        if quota is not None:
            self._count(quota, futures)
        return futures

    def _check_room(self, quota: Quota) -> None:
        self._live.raise_if_closed()
        quota.check_room()

    def _count(self, quota: Quota, outputs: Any) -> None:
        listed = outputs if self._returns_list else [outputs]
        claim = quota.claim(listed[0]._execution.index)
        for output in listed:
            output._claim = claim

    def submit(self, /, *args: Any, **kwargs: Any) -> "concurrent.futures.Future[Any]":
        """Start an execution, and return one future for its value, or its list of values."""
        return SubmittedFuture(self, submitting.submit(self._live, args, kwargs))

    def submit_with_callback(self, on_done: OnDone, /, *args: Any, **kwargs: Any) -> None:
        """Like `submit`, but a background thread calls `on_done(value, error)` once instead."""
        if not callable(on_done):
            raise TypeError(f"on_done must be a function, not {type(on_done).__name__}.")
        completion = Completion(self, submitting.submit(self._live, args, kwargs), on_done)
        self._background_watch.when_done(completion, Completion.report)

    def map(self, items: Iterable[Any], *, progress: bool = False) -> Iterator[Any]:
        """Run each item, with the pipeline kept full, and yield the results in order.

        For a graph with several inputs, an item is a tuple of them or a dict of keywords.
        """
        return mapping.map_items(self, items, progress)

    def amap(
        self, items: Iterable[Any] | AsyncIterable[Any], *, progress: bool = False
    ) -> AsyncIterator[Any]:
        """Like `map`, for `async for`."""
        return mapping.map_items_async(self, items, progress)

    def empty(self, shape: int | Iterable[int], dtype: Any = float) -> Any:
        """Like `numpy.empty`, or `torch.empty` for a torch dtype, but sending it copies nothing.

        As with any argument, what is written to it after `execute` never reaches that execution.
        """
        self._live.raise_if_closed()
        return loans.empty_in(self._live.memory, shape, dtype)

    def drain(self, timeout: float | None = None) -> None:
        """Wait until every execution submitted so far has run all its methods."""
        count = self._live.driver.submitted
        self._live.wait_until_retired(count, options.seconds("timeout", timeout))
        self._live.driver.mark_fetched(count)

    async def drain_async(self) -> None:
        """Like `drain`, without blocking the loop."""
        driver = self._live.driver
        count = driver.submitted
        driver.want(count)
        await self._listeners.here().until(lambda: driver.retired >= count)
        driver.mark_fetched(count)

    def teardown(self, kill_actors: bool = False) -> None:
        """End the graph: abandon queued executions and wait for running methods.

        The actors stay usable, unless `kill_actors` is set. Methods then get only a moment.
        """
        self._live.kills_actors |= kill_actors
        self._live.begin_teardown(
            options.teardown_timeout(_KILL_SECONDS) if kill_actors else options.teardown_timeout()
        )
        registry.wait_until_ended([self._live])
        if kill_actors and ray.is_initialized():
            for handle in self._live.handles.values():
                ray.kill(handle)

    def __enter__(self) -> "CompiledDAG":
        return self

    def __exit__(self, *exception: object) -> None:
        self.teardown()

    async def __aenter__(self) -> "CompiledDAG":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.teardown)

    def explain(self) -> str:
        """Each actor's schedule, and each edge's channel with the reason for it."""
        return explain.explain(self._live.plan, self._live.topology)

    def visualize(
        self,
        filename: str = "compiled_graph",
        format: str = "png",
        view: bool = False,
        channel_details: bool = False,
    ) -> str:
        """Write a drawing and return its DOT source. With `format="ascii"`, only return text."""
        live = self._live
        if format != "ascii":
            return drawing.draw(
                live.plan, live.topology, live.outline, filename, format, view, channel_details
            )
        if channel_details:
            raise ValueError('channel_details does not go with format="ascii". Use explain().')
        text = drawing.as_ascii(live.plan, live.topology, live.outline)
        if view:
            print(text)
        return text

    def stats(self) -> GraphStats:
        """Counts, latencies, busy shares and the bottleneck. Print it, or call `to_dict()`."""
        return supervisor.run(stats.collect(self._live))

    def timeline(self, max_spans: int = 200_000) -> Timeline:
        """Record what happens inside a `with` block, then `save` it as .json, .png or .svg."""
        return Timeline(self._live, max_spans)

    @property
    def plan(self) -> Plan:
        """Each actor's steps and the edges between them. Print it to read it."""
        return self._live.plan

    @property
    def is_teardown(self) -> bool:
        return self._live.closed_with is not None

    def get_id(self) -> str:
        return self._live.id

    def __repr__(self) -> str:
        return f"CompiledDAG({self._live.id})"

    def __reduce__(self) -> Any:
        raise TypeError(
            "A CompiledDAG cannot be pickled: only the process that compiled it can run it. "
            "Send the actor handles, and compile there."
        )
