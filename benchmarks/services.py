"""Measures request graphs and pools beside plain Ray calls and Ray Serve's handles."""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import ray

import ray_asyncdag
from benchmarks import timing
from benchmarks.serving import Replica, report, seconds_each
from ray_asyncdag import InputNode

CLIENTS, BATCH = 32, 8
ARRAY_BYTES = 600_000
# Serve's own switch for throughput, without the parts that only concern HTTP.
SERVE_TUNING = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",
}

Request = Callable[[int], Awaitable[int]]


class Parts:
    """The three stages. A request is a number, and a negative one asks for an array."""

    def first(self, number: int) -> Any:
        return number if number >= 0 else np.full(ARRAY_BYTES // 8, number)

    def middle(self, batch: list[Any]) -> list[int]:
        return [value if isinstance(value, int) else int(value[-1]) for value in batch]

    def last(self, number: int) -> int:
        return number


class Batching(Parts):
    """What a program with plain calls needs in order to form batches."""

    def __init__(self) -> None:
        self.waiting: list[tuple[Any, asyncio.Future[int]]] = []

    async def one(self, value: Any) -> int:
        self.waiting.append((value, future := asyncio.get_running_loop().create_future()))
        await asyncio.sleep(0)
        while self.waiting:
            batch, self.waiting = self.waiting[:BATCH], self.waiting[BATCH:]
            results = self.middle([value for value, _ in batch])
            for (_, waiter), result in zip(batch, results, strict=True):
                waiter.set_result(result)
        return await future


def from_clients(
    request: Request, sign: int, loop: asyncio.AbstractEventLoop
) -> Callable[[int], int]:
    async def client(count: int) -> int:
        return sum(
            [await request(sign * number) == sign * number for number in range(1, count + 1)]
        )

    async def everybody(count: int) -> int:
        return sum(await asyncio.gather(*(client(count // CLIENTS) for _ in range(CLIENTS))))

    return lambda count: loop.run_until_complete(everybody(count))


def on_serve() -> Request:
    from ray import serve

    options = {"ray_actor_options": {"num_cpus": 0}, "max_ongoing_requests": 100}
    options["logging_config"] = {"enable_access_log": False, "log_level": "ERROR"}

    class Middle(Parts):
        @serve.batch(max_batch_size=BATCH, batch_wait_timeout_s=0)
        async def one(self, batch: list[Any]) -> list[int]:
            return self.middle(batch)

    class Ends(Parts):
        async def call_first(self, number: int) -> Any:
            return self.first(number)

        async def call_last(self, number: int) -> int:
            return self.last(number)

    serve.start(proxy_location="Disabled")
    kinds = {"first": (Ends, 1), "middle": (Middle, 2), "last": (Ends, 1)}
    first, middle, last = (
        serve.run(
            serve.deployment(kind, num_replicas=count, **options).bind(),
            name=name,
            route_prefix=None,
        )
        for name, (kind, count) in kinds.items()
    )
    return lambda n: last.call_last.remote(middle.one.remote(first.call_first.remote(n)))


def measure_service(with_rivals: bool) -> None:
    actor, loop = ray.remote(num_cpus=0), asyncio.new_event_loop()
    first, last, *middles = (actor(Parts).remote() for _ in range(4))
    staged = ray_asyncdag.stage([each.middle for each in middles], max_batch_size=BATCH)
    with InputNode() as inp:
        graph = ray_asyncdag.compile(last.last.bind(staged.bind(first.first.bind(inp))))

    async def ours(number: int) -> int:
        return await (await graph.execute_async(number))

    def each(request: Request, sign: int, count: int) -> float:
        time.sleep(timing.SETTLE_SECONDS)
        return seconds_each(count * CLIENTS, from_clients(request, sign, loop))[0]

    batching = [actor(Batching).remote() for _ in range(2 * with_rivals)]

    def plain(number: int) -> Awaitable[int]:
        return last.last.remote(batching[number % 2].one.remote(first.first.remote(number)))

    rows = [("small values", 1, 400, "100x", "200x"), ("600 kB", -1, 100, "40x", "60x")]
    # Serve's controller and replicas use the processor even when idle, so they start last.
    times = [each(ours, sign, count) for _, sign, count, *_ in rows]
    for (name, sign, _, target, _), took in zip(rows, times, strict=True):
        rival = each(plain, sign, 8) if with_rivals else took
        report(f"three stages, {name}; against plain calls", took, rival, target)
    graph.teardown()
    if with_rivals:
        handles = on_serve()
        for (name, sign, *_, target), took in zip(rows, times, strict=True):
            report(f"three stages, {name}; against Serve", took, each(handles, sign, 4), target)
        ray.serve.shutdown()


def measure_pool(actors: list[Any]) -> None:
    with InputNode() as inp:
        graph = ray_asyncdag.compile(actors[2].call.bind(inp))
    with graph, ray_asyncdag.ReplicaPool(actors[:2], "call") as pool:
        singly = (lambda n, t=t: sum(t.submit(0).result() for _ in range(n)) for t in (pool, graph))
        report("pool.submit(x).result(); against a graph's", *seconds_each(10_000, *singly), "0.4x")
        mapped = (lambda n, t=t: sum(t.map(range(n))) for t in (pool, graph))
        report("pool.map; against a graph's", *seconds_each(10_000, *mapped), "0.4x")


def measure_order(actors: list[Any]) -> None:
    def chain_seconds(ordered: bool) -> float:
        with InputNode() as node:
            for actor in actors:
                node = actor.call.bind(node)
        with ray_asyncdag.compile(node, ordered=ordered) as graph:
            return seconds_each(1000, lambda n: sum(ray.get(graph.execute(0)) for _ in range(n)))[0]

    turns = [(chain_seconds(False), chain_seconds(True)) for _ in range(15)]
    report("unordered chain of 3; against the ordered one", *np.median(turns, axis=0), "0.77x")


def measure_unequal(unequal: list[Any]) -> None:
    def stage_seconds(replicas: list[Any], count: int) -> float:
        with InputNode() as inp:
            dag = ray_asyncdag.stage([each.call for each in replicas]).bind(inp)
        with ray_asyncdag.compile(dag) as graph:
            return seconds_each(count, lambda count: sum(graph.map(range(count))))[0]

    summed_rate = sum(1 / stage_seconds([replica], 30) for replica in unequal)
    took = stage_seconds(unequal, 500)
    report("stage on 2 and 8 ms; against summed rates", took, 1 / summed_rate, "0.95x")


def main(address: str, *rivals: str) -> None:
    os.environ.update(SERVE_TUNING)
    environment = {"env_vars": SERVE_TUNING}
    ray.init(address, log_to_driver=False, logging_level="error", runtime_env=environment)
    actors = [Replica.remote() for _ in range(3)]
    unequal = [Replica.remote(0.002), Replica.remote(0.008)]
    ray.get([actor.call.remote(0) for actor in actors + unequal])
    time.sleep(timing.SETTLE_SECONDS)
    measure_pool(actors)
    measure_order(actors)
    measure_unequal(unequal)
    measure_service(with_rivals=bool(rivals))


if __name__ == "__main__":
    main(*sys.argv[1:])
