"""Measures deferred results, the timeline, the pool and the scheduler beside their rivals."""

import asyncio
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import ray
from ray.dag import InputNode
from ray.util import ActorPool

import ray_asyncdag
from benchmarks import timing
from benchmarks.engines import OURS

PHASE_SECONDS = 0.005
REPEATS = 5


@ray.remote(num_cpus=0)
class Replica:
    def __init__(self, seconds: float = 0) -> None:
        self.seconds = seconds

    def call(self, value: Any) -> int:
        if self.seconds:
            time.sleep(self.seconds)
        return 1

    def work_then_finish(self, value: int) -> Any:
        time.sleep(PHASE_SECONDS)
        return ray_asyncdag.defer(lambda: time.sleep(PHASE_SECONDS) or value)


@ray.remote(num_cpus=0)
class RelayScheduler:
    """The design that RayActorScheduler replaces: every call passes through one async actor."""

    def __init__(self, actors: list[Any], actor_fn: Callable[..., Any]) -> None:
        self.actor_fn = actor_fn
        self.free: asyncio.Queue[Any] = asyncio.Queue()
        for actor in actors * 2:
            self.free.put_nowait(actor)

    async def submit(self, value: Any) -> Any:
        actor = await self.free.get()
        try:
            return await self.actor_fn(actor, value)
        finally:
            self.free.put_nowait(actor)


def seconds_each(count: int, *rivals: Callable[[int], int]) -> list[float]:
    """Each function makes `count` calls and returns how many were right. They take turns."""
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(1 + REPEATS):
        for run, taken in zip(rivals, times, strict=True):
            began = time.perf_counter()
            assert run(count) == count, "wrong result"
            taken.append((time.perf_counter() - began) / count)
    return [statistics.median(taken[1:]) for taken in times]


def report(check: str, ours: float, rival: float, target: str) -> None:
    timing.report(engine=OURS, check=check, ours_us=ours * 1e6, rival_us=rival * 1e6, target=target)


def measure_deferral(actor: Any) -> None:
    with InputNode() as inp, ray_asyncdag.compile(actor.work_then_finish.bind(inp)) as graph:
        (step,) = seconds_each(100, lambda count: sum(graph.map([1] * count)))
    report("5 ms of work, 5 ms deferred; against their sum", step, 2 * PHASE_SECONDS, "5,800 µs")


def measure_timeline(actor: Any) -> None:
    def plain(count: int) -> int:
        return sum(ray.get(graph.execute(0)) for _ in range(count))

    def recorded(count: int) -> float:
        with graph.timeline() as timeline:
            began = time.perf_counter()
            plain(count)
            took = time.perf_counter() - began
        spans.append(len(timeline.spans) / count)
        return took / count

    spans: list[float] = []
    with InputNode() as inp, ray_asyncdag.compile(actor.call.bind(inp)) as graph:
        (off,) = seconds_each(20_000, plain)
        on = statistics.median(recorded(20_000) for _ in range(REPEATS))
    report(f"timeline on, {spans[0]:.0f} spans an execution; against off", on, off, "1 µs a span")


def measure_pool(actors: list[Any], unequal: list[Any]) -> None:
    rays = ActorPool(actors)
    with ray_asyncdag.ReplicaPool(actors, "call") as pool:
        times = seconds_each(
            1000,
            lambda count: sum(pool.map(range(count))),
            lambda count: sum(rays.map(lambda actor, i: actor.call.remote(i), range(count))),
        )
    report("pool.map of no-ops; against ActorPool", *times, "20x")

    def pool_seconds(replicas: list[Any], count: int) -> float:
        with ray_asyncdag.ReplicaPool(replicas, "call") as pool:
            return seconds_each(count, lambda count: sum(pool.map(range(count))))[0]

    summed_rate = sum(1 / pool_seconds([replica], 30) for replica in unequal)
    report(
        "pool.map on 2 and 8 ms; against summed rates",
        pool_seconds(unequal, 300),
        1 / summed_rate,
        "0.9x",
    )


def measure_scheduler(actors: list[Any]) -> None:
    def call(actor: Any, value: Any) -> Any:
        return actor.call.remote(value)

    relay = RelayScheduler.remote(actors, call)
    with ray_asyncdag.RayActorScheduler(actors, call) as scheduler:
        time.sleep(timing.SETTLE_SECONDS)
        submits = scheduler.submit, relay.submit.remote
        for name, value, count, target in [
            ("no-op", 0, 200, "2x"),
            ("8 MiB", np.ones(1 << 20), 30, "3x"),
        ]:
            singly = (lambda n, s=s, v=value: sum(ray.get(s(v)) for _ in range(n)) for s in submits)
            report(
                f"scheduler, one {name} call; against a relay",
                *seconds_each(count, *singly),
                target,
            )
        bursts = (lambda n, s=s: sum(ray.get([s(0) for _ in range(n)])) for s in submits)
        report("scheduler, burst of no-ops; against a relay", *seconds_each(500, *bursts), "1x")


def main(address: str) -> None:
    ray.init(address, log_to_driver=False, logging_level="error")
    actors, unequal = (
        [Replica.remote(), Replica.remote()],
        [Replica.remote(0.002), Replica.remote(0.008)],
    )
    ray.get([actor.call.remote(0) for actor in actors + unequal])
    time.sleep(timing.SETTLE_SECONDS)
    measure_deferral(actors[0])
    measure_timeline(actors[0])
    measure_pool(actors, unequal)
    measure_scheduler(actors)


if __name__ == "__main__":
    main(sys.argv[1])
