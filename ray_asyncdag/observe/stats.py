"""A graph's statistics since it was compiled, or since its last restart."""

import asyncio
import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError

from ray_asyncdag.actor import calls as actor_calls
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.observe.explain import name_of

_EXPORT_SECONDS = 5
_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


@dataclass(frozen=True)
class MethodStats:
    name: str
    calls: int
    mean_seconds: float
    busy_share: float


@dataclass(frozen=True)
class GraphStats:
    executions: int
    errors: int
    in_flight: int
    # From the submit until the driver saw the execution end.
    latency_seconds: dict[str, float]
    # Shares of the time from the first submit to the latest result.
    actor_busy_share: dict[str, float]
    methods: list[MethodStats]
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
                f"{self.in_flight} in flight",
                f"latency: {latency}",
                f"arena: {arena}",
                f"bottleneck: {self.bottleneck}",
                f"\n{'actor':{width}}{'busy':>8}",
                *(f"{name:{width}}{share:8.1%}" for name, share in self.actor_busy_share.items()),
                f"\n{'method':{width}}{'busy':>8}{'calls':>12}{'mean µs':>12}",
                *(
                    f"{m.name:{width}}{m.busy_share:8.1%}{m.calls:12,}{m.mean_seconds * 1e6:12,.1f}"
                    for m in self.methods
                ),
                f"\n{'edge':{width}}{'bytes':>20}",
                *(f"{name:{width}}{size:20,}" for name, size in self.edge_bytes.items()),
            ]
        )


async def collect(graph: LiveGraph) -> GraphStats:
    counts = await graph.ask_actors(actor_calls.counts)
    plan, driver, memory = graph.session.plan, graph.driver, graph.session.memory
    driver.drain()
    elapsed = max(driver.time_in_use, 1)
    sent = driver.bytes_sent()
    # Nodes that call one method of one actor are counted together.
    totals: dict[tuple[int, str], tuple[int, int]] = {}
    for steps, edges in filter(None, counts.values()):
        sent |= edges
        for step, (calls, busy) in steps.items():
            key = plan.steps[step].process, plan.name_of(step)
            calls_before, busy_before = totals.get(key, (0, 0))
            totals[key] = calls_before + calls, busy_before + busy
    shares = dict.fromkeys(plan.actors, 0.0)
    for (process, _), (_, busy) in totals.items():
        shares[process] += busy / elapsed
    ran = [key for key, (calls, _) in totals.items() if calls]
    slowest = max(ran, key=lambda key: (shares[key[0]], totals[key][1]), default=None)
    return GraphStats(
        executions=driver.submitted,
        errors=driver.failed,
        in_flight=driver.submitted - driver.retired,
        latency_seconds={name: driver.latency(share) / 1e9 for name, share in _PERCENTILES.items()},
        actor_busy_share={plan.names[process]: min(share, 1) for process, share in shares.items()},
        methods=[
            MethodStats(name, calls, busy / max(calls, 1) / 1e9, min(busy / elapsed, 1))
            for (_, name), (calls, busy) in totals.items()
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
        with contextlib.suppress(RayError):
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
