"""A graph's statistics since it was compiled, or since its last restart."""

import asyncio
import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError

from ray_asyncdag.actor import calls as actor_calls
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.driver.session.session import Session
from ray_asyncdag.observe.explain import name_of

_EXPORT_SECONDS = 5
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


@dataclass(frozen=True)
class MethodStats:
    name: str
    calls: int
    mean_seconds: float
    busy_share: float
    # Executions that did not need it, because of a branch or a cancellation.
    skips: int


@dataclass(frozen=True)
class StageStats:
    name: str
    # For each replica that takes calls now, the executions that it holds.
    replicas: dict[str, int]
    queued: int
    calls: int
    mean_batch_size: float
    skips: int
    retries: int
    lost_replicas: int

    def __str__(self) -> str:
        return (
            f"{self.name}: {len(self.replicas)} replicas hold {sum(self.replicas.values())}, "
            f"{self.queued} queued, {self.calls:,} calls of {self.mean_batch_size:.1f} executions, "
            f"{self.skips:,} skips, {self.retries:,} retries, {self.lost_replicas} replicas lost"
        )


@dataclass(frozen=True)
class GraphStats:
    executions: int
    errors: int
    cancelled: int
    in_flight: int
    # From the submit until the driver saw the execution end.
    latency_seconds: dict[str, float]
    # Shares of the time from the first submit to the latest result.
    actor_busy_share: dict[str, float]
    methods: list[MethodStats]
    stages: list[StageStats]
    edge_bytes: dict[str, int]
    # On the driver's host: leased, committed and limit.
    arena_bytes: dict[str, int]
    # The method that takes longest on the actor that is busiest.
    bottleneck: str | None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        width = max(map(len, [*self.edge_bytes, *(method.name for method in self.methods)])) + 2
        latency = ", ".join(f"{name} {s * 1e6:,.0f} µs" for name, s in self.latency_seconds.items())
        arena = ", ".join(
            f"{size / 2**20:,.1f} MiB {name}" for name, size in self.arena_bytes.items()
        )
        return "\n".join(
            [
                f"{self.executions:,} executions, {self.errors:,} errors, "
                f"{self.cancelled:,} cancelled, "
                f"{self.in_flight} in flight",
                f"latency: {latency}",
                f"arena: {arena}",
                f"bottleneck: {self.bottleneck}",
                *map(str, self.stages),
                f"\n{'actor':{width}}{'busy':>8}",
                *(f"{name:{width}}{share:8.1%}" for name, share in self.actor_busy_share.items()),
                f"\n{'method':{width}}{'busy':>8}{'calls':>12}{'mean µs':>12}{'skips':>12}",
                *(
                    f"{m.name:{width}}{m.busy_share:8.1%}{m.calls:12,}{m.mean_seconds * 1e6:12,.1f}"
                    f"{m.skips:12,}"
                    for m in self.methods
                ),
                f"\n{'edge':{width}}{'bytes':>20}",
                *(f"{name:{width}}{size:20,}" for name, size in self.edge_bytes.items()),
            ]
        )


async def _stage_stats(session: Session, sent: dict[int, int]) -> list[StageStats]:
    """Adds the bytes that routers have passed on to `sent`."""
    found = []
    for router, counts in (await session.ask_routers("counts")).items():
        calls, requests, skips, retries, lost, queued, sizes = counts
        sent.update(zip((edge.id for edge in session.topology.outputs[router]), sizes, strict=True))
        if group := session.stages.get(router):
            held = {
                each.name: await group.node.call_router("held_by", each.slot)
                for each in list(group.attachments.values())
                if each.is_open
            }
            name, batch = session.plan.name_of(group.node.step.id), requests / max(calls, 1)
            found.append(StageStats(name, held, queued, calls, batch, skips, retries, lost))
    return found


async def collect(graph: LiveGraph) -> GraphStats:
    graph.life.raise_if_closed()
    session = graph.session
    plan, driver, memory, names = session.plan, graph.driver, session.memory, session.names
    counts = await session.ask_actors(actor_calls.counts)
    driver.drain()
    elapsed = max(driver.time_in_use, 1)
    sent = driver.bytes_sent()
    # Nodes that call one method of one actor are counted together.
    totals: dict[tuple[int, str], tuple[int, ...]] = {}
    for process, answer in sorted(counts.items()):
        steps, edges = answer or ({}, {})
        sent |= edges
        for step, (calls, busy, skips, _) in steps.items():
            key = process, f"{names[process]}.{plan.steps[step].method}"
            before = totals.get(key, (0, 0, 0))
            totals[key] = before[0] + calls, before[1] + busy, before[2] + skips
    stages = await _stage_stats(session, sent)
    shares = dict.fromkeys(sorted(counts), 0.0)
    for (process, _), (_, busy, _) in totals.items():
        shares[process] += busy / elapsed
    ran = [key for key, (calls, *_) in totals.items() if calls]
    slowest = max(ran, key=lambda key: (shares[key[0]], totals[key][1]), default=None)
    return GraphStats(
        executions=driver.executions,
        cancelled=driver.cancelled,
        stages=stages,
        errors=driver.failed,
        in_flight=driver.unfinished,
        latency_seconds={name: driver.latency(share) / 1e9 for name, share in _PERCENTILES.items()},
        actor_busy_share={names[process]: min(share, 1) for process, share in shares.items()},
        methods=[
            MethodStats(name, calls, busy / max(calls, 1) / 1e9, min(busy / elapsed, 1), skips)
            for (_, name), (calls, busy, skips) in totals.items()
        ],
        edge_bytes={name_of(plan, edge): sent.get(edge.id, 0) for edge in plan.edges},
        arena_bytes={}
        if memory is None
        else {
            "leased": memory.leased_bytes,
            "committed": memory.committed_bytes,
            "limit": memory.limit,
        },
        bottleneck=slowest[1] if slowest else None,
    )


async def export(graph: LiveGraph) -> None:
    """Sets gauges of `ray.util.metrics` until the graph ends."""
    from ray.util.metrics import Gauge

    gauges: dict[str, Gauge] = {}
    has_ended = asyncio.wrap_future(graph.life.has_ended)
    while graph.life.cause is None:
        with contextlib.suppress(RayError, ConnectionError):
            for field, value in (await collect(graph)).to_dict().items():
                if not isinstance(value, int | dict):
                    continue
                if field not in gauges:
                    gauges[field] = Gauge(
                        f"asyncdag_{field}", field.replace("_", " "), ("graph", "part")
                    )
                for part, number in value.items() if isinstance(value, dict) else [("all", value)]:
                    gauges[field].set(number, {"graph": graph.id, "part": part})
        await asyncio.wait([has_ended], timeout=_EXPORT_SECONDS)
