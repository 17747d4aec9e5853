"""The statistics of graphs, stages and pools, and how they are shown."""

import dataclasses
import itertools
from dataclasses import dataclass, field
from typing import Any

from ray_asyncdag.observe.report import Report, Table

# In nanoseconds, the buckets end at these powers of two: from 4 µs to 69 s.
_BUCKETS = range(12, 37)


@dataclass(frozen=True)
class Histogram:
    """All latencies from the start. For each limit in seconds, `buckets` counts those below it."""

    buckets: dict[float, int]
    count: int
    sum_seconds: float


def latency_fields(summary: tuple[Any, ...]) -> dict[str, Any]:
    """From what the native core has counted."""
    percentiles, counts, total = summary
    below = list(itertools.accumulate(counts))
    return dict(
        latency_seconds={f"p{n}": t / 1e9 for n, t in zip((50, 90, 99), percentiles, strict=True)},
        latency_histogram=Histogram({2**n / 1e9: below[n] for n in _BUCKETS}, below[-1], total),
    )


@dataclass(frozen=True, kw_only=True)
class _Timed(Report):
    # The p50, p90 and p99 of the 10 to 15 seconds up to the latest result.
    latency_seconds: dict[str, float]
    latency_histogram: Histogram = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _latencies(self) -> str:
        times = (f"{name} {s * 1e6:,.0f} µs" for name, s in self.latency_seconds.items())
        return f"recent latency: {', '.join(times)}"


@dataclass(frozen=True)
class MethodStats:
    name: str
    calls: int
    busy_seconds: float
    mean_seconds: float
    busy_share: float
    # Executions that did not need it, because of a branch or a cancellation.
    skips: int


@dataclass(frozen=True)
class StageStats(_Timed):
    name: str
    # For each replica that takes calls now, the executions that it holds.
    replicas: dict[str, int]
    queued: int
    calls: int
    executions: int
    mean_batch_size: float
    skips: int
    retries: int
    lost_replicas: int

    def _parts(self) -> list[str | Table]:
        return [
            f"{self.name}: {len(self.replicas)} replicas hold {sum(self.replicas.values())}, "
            f"{self.queued} queued, {self.calls:,} calls of {self.mean_batch_size:.1f} executions, "
            f"{self.skips:,} skips, {self.retries:,} retries, {self.lost_replicas} replicas lost, "
            f"{self._latencies()}"
        ]


@dataclass(frozen=True)
class GraphStats(_Timed):
    name: str
    executions: int
    errors: int
    cancelled: int
    in_flight: int
    # Shares of the time from the first submit to the latest result.
    actor_busy_share: dict[str, float]
    # For each of them, the share of the recent past in which it waited for a core.
    starved_actors: dict[str, float]
    warnings: list[str]
    methods: list[MethodStats]
    stages: list[StageStats]
    edge_bytes: dict[str, int]
    # On the driver's host: leased, committed and limit.
    arena_bytes: dict[str, int]
    # The method that takes longest on the actor that is busiest.
    bottleneck: str | None

    def _parts(self) -> list[str | Table]:
        arena = (f"{size / 2**20:,.1f} MiB {name}" for name, size in self.arena_bytes.items())
        methods = [
            (
                m.name,
                f"{m.busy_share:.1%}",
                f"{m.calls:,}",
                f"{m.mean_seconds * 1e6:,.1f}",
                f"{m.skips:,}",
            )
            for m in self.methods
        ]
        return [
            f"{self.executions:,} executions, {self.errors:,} errors, "
            f"{self.cancelled:,} cancelled, {self.in_flight} in flight",
            self._latencies(),
            f"arena: {', '.join(arena)}",
            f"bottleneck: {self.bottleneck}",
            *(f"warning: {warning}" for warning in self.warnings),
            *map(str, self.stages),
            [("actor", "busy"), *((name, f"{s:.1%}") for name, s in self.actor_busy_share.items())],
            [("method", "busy", "calls", "mean µs", "skips"), *methods],
            [("edge", "bytes"), *((name, f"{size:,}") for name, size in self.edge_bytes.items())],
        ]


@dataclass(frozen=True)
class PoolStats(_Timed):
    name: str
    requests: int
    errors: int
    # Those of the requests that `max_backlog` turned away.
    rejected: int
    backlog: int
    retried: int
    lost_replicas: int
    # Counted in requests, for each replica that is in the pool now.
    in_flight: tuple[int, ...]
    finished: tuple[int, ...]

    def _parts(self) -> list[str | Table]:
        replicas = zip(itertools.count(), self.in_flight, self.finished)
        return [
            f"{self.requests:,} requests, {self.errors:,} errors, {self.rejected:,} rejected, "
            f"{self.backlog:,} waiting, {self.retried:,} retried, "
            f"{self.lost_replicas} replicas lost",
            self._latencies(),
            [("replica", "in flight", "finished"), *([f"{n:,}" for n in r] for r in replicas)],
        ]
