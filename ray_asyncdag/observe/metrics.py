"""Exports statistics through `ray.util.metrics`, which Ray serves to Prometheus."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError

from ray_asyncdag.base.locks import Lock
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.observe.collecting import collect
from ray_asyncdag.observe.stats import GraphStats, Histogram, PoolStats, latency_fields

EXPORT_SECONDS = 5
_ANSWER_SECONDS = 3

Tags = dict[str, str]
Series = tuple[str, tuple[tuple[str, str], ...]]


@functools.cache
def _metric(kind: str, name: str, tags: tuple[str, ...]) -> Any:
    from ray.util import metrics

    return getattr(metrics, kind)(f"asyncdag_{name}", name.replace("_", " "), tags)


def _as_ascii(tags: Tags) -> Tags:
    """Ray takes nothing else."""
    return {key: text.encode("ascii", "backslashreplace").decode() for key, text in tags.items()}


class Exporter:
    """Serves one graph or pool. Counters with the same tags add up over all that have the name."""

    def __init__(self) -> None:
        self._counted: dict[Series, float] = {}
        self._gauges: set[Series] = set()
        self.is_over = False
        self._lock = Lock()

    def _count(self, name: str, total: float, tags: Tags) -> None:
        before = self._counted.get(series := (name, tuple(tags.items())))
        self._counted[series] = total
        # An actor's counts start again after a restart.
        news = total if before is None or total < before else total - before
        if news or before is None:
            # Ray refuses a step of zero, and Prometheus needs every bucket from the start.
            _metric("Counter", name, tuple(tags)).inc(news or 1e-300, _as_ascii(tags))

    def _set(self, name: str, value: float, tags: Tags) -> None:
        self._gauges.add((name, tuple(tags.items())))
        _metric("Gauge", name, tuple(tags)).set(value, _as_ascii(tags))

    def clear_gauges(self) -> None:
        for name, tags in list(self._gauges):
            self._set(name, 0, dict(tags))

    def _fields(self, kind: str, stats: object, counters: str, gauges: str, tags: Tags) -> None:
        for field in counters.split():
            self._count(f"{kind}_{field}", getattr(stats, field), tags)
        for field in gauges.split():
            self._set(f"{kind}_{field}", getattr(stats, field), tags)

    def _latencies(self, kind: str, histogram: Histogram, tags: Tags) -> None:
        """Ray's Histogram takes one value at a time, each at more than an execution's cost."""
        name = f"{kind}_latency_seconds"
        for limit, count in [*histogram.buckets.items(), ("+Inf", histogram.count)]:
            self._count(f"{name}_bucket", count, tags | {"le": str(limit)})
        self._count(f"{name}_count", histogram.count, tags)
        self._count(f"{name}_sum", histogram.sum_seconds, tags)

    def add_drivers_counts(self, graph: LiveGraph) -> None:
        """These stay true while actors do not answer, and once the graph has ended."""
        driver, tags = graph.driver, {"graph": graph.name}
        driver.drain()
        self._fields("graph", driver, "executions cancelled", "", tags)
        self._count("graph_errors", driver.failed, tags)
        self._set("graph_in_flight", driver.unfinished, tags)
        self._latencies("graph", latency_fields(driver.latencies())["latency_histogram"], tags)

    def add_graph(self, stats: GraphStats) -> None:
        tags = {"graph": stats.name}
        self._set("graph_starved_actors", len(stats.starved_actors), tags)
        for part, size in stats.arena_bytes.items():
            self._set("graph_arena_bytes", size, tags | {"part": part})
        for edge, size in stats.edge_bytes.items():
            self._count("edge_bytes", size, tags | {"edge": edge})
        for method in stats.methods:
            own = tags | {"method": method.name}
            self._fields("method", method, "calls skips", "", own)
            self._count("method_busy_seconds", method.busy_seconds, own)
        for stage in stats.stages:
            own = tags | {"stage": stage.name}
            counters = "calls executions skips retries lost_replicas"
            self._fields("stage", stage, counters, "queued", own)
            self._set("stage_replicas", len(stage.replicas), own)
            self._latencies("stage", stage.latency_histogram, own)

    def add_pool(self, read: Callable[[], PoolStats], is_last: bool = False) -> None:
        """Closing a pool exports it from another thread, and totals must come in order."""
        with self._lock:
            self.is_over |= is_last
            tags = {"pool": (stats := read()).name}
            counters = "requests errors rejected retried lost_replicas"
            self._fields("pool", stats, counters, "backlog", tags)
            self._set("pool_in_flight", sum(stats.in_flight), tags)
            self._set("pool_replicas", len(stats.in_flight), tags)
            self._latencies("pool", stats.latency_histogram, tags)


async def export_graph(graph: LiveGraph) -> None:
    exporter, has_ended = Exporter(), asyncio.wrap_future(graph.life.has_ended)
    while not has_ended.done():
        exporter.add_drivers_counts(graph)
        with contextlib.suppress(RayError, ConnectionError, asyncio.TimeoutError):
            exporter.add_graph(await asyncio.wait_for(collect(graph), _ANSWER_SECONDS))
        await asyncio.wait([has_ended], timeout=EXPORT_SECONDS)
    exporter.add_drivers_counts(graph)
    exporter.clear_gauges()


async def export_pool(
    exporter: Exporter, stats_of_pool: "weakref.ref[Callable[[], PoolStats]]"
) -> None:
    while not exporter.is_over and (read := stats_of_pool()):
        exporter.add_pool(read)
        del read
        await asyncio.sleep(EXPORT_SECONDS)
