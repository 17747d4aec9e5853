"""Measures direct calls and streams beside plain Ray calls, and beside Monarch if it is there."""

import asyncio
import importlib.util
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import numpy as np
import ray

import ray_asyncdag
from benchmarks import timing
from benchmarks.serving import report, seconds_each
from ray_asyncdag import InputNode, direct, stage

SMALL = {"id": 7, "text": "a short request", "scores": [0.5, 0.25]}
LARGE = np.ones(1 << 18)
BURST, STREAMS = 500, 1000

Rounds = Callable[[int], int]


@ray.remote(num_cpus=0)
class Plain:
    def echo(self, value: Any) -> Any:
        return value

    def count(self, number: int, item: Any = None) -> Iterator[Any]:
        for each in range(number):
            yield each if item is None else item


@ray.remote(num_cpus=0)
class Awaiting:
    async def echo(self, value: Any) -> Any:
        return value

    async def count(self, number: int) -> AsyncIterator[int]:
        for each in range(number):
            yield each


def compare(name: str, target: str, ours: tuple[Rounds, int], rival: tuple[Rounds, int]) -> None:
    """Ray's calls leave work behind, so the two do not take turns."""
    time.sleep(timing.SETTLE_SECONDS / 3)
    report(name, *(seconds_each(count, rounds)[0] for rounds, count in (ours, rival)), target)


def by_get(handle: Any, value: Any = SMALL) -> Rounds:
    return lambda n: sum(len(ray.get(handle.echo.remote(value))) == len(value) for _ in range(n))


def by_await(call: Callable[[Any], Any]) -> Rounds:
    async def rounds(count: int) -> int:
        return sum([await call(SMALL) == SMALL for _ in range(count)])

    return lambda count: asyncio.run(rounds(count))


def in_bursts(handle: Any) -> Rounds:
    def burst() -> int:
        return ray.get([handle.echo.remote(SMALL) for _ in range(BURST)]).count(SMALL)

    return lambda count: sum(burst() for _ in range(count // BURST))


def measure_calls(actor: Any, awaiting: Any) -> None:
    fast, fast_awaiting = direct(actor), direct(awaiting)
    compare(
        "direct call, ray.get; against Ray", "150x", (by_get(fast), 10_000), (by_get(actor), 150)
    )
    ours, rival = by_await(fast.echo.remote), by_await(actor.echo.remote)
    compare("direct call, await; against Ray", "150x", (ours, 10_000), (rival, 150))
    with InputNode() as inp, ray_asyncdag.compile(actor.echo.bind(inp)) as graph:

        def by_graph(count: int) -> int:
            return sum(len(ray.get(graph.execute(SMALL))) == len(SMALL) for _ in range(count))

        report(
            "direct call; against a graph", *seconds_each(10_000, by_get(fast), by_graph), "0.67x"
        )
    name = f"{BURST} direct calls, one ray.get; against Ray"
    compare(name, "100x", (in_bursts(fast), 10_000), (in_bursts(actor), BURST))
    name = "direct call, async actor; against Ray"
    compare(name, "", (by_get(fast_awaiting), 2000), (by_get(awaiting), 150))
    name = "direct call, 2 MB; against Ray"
    compare(name, "", (by_get(fast, LARGE), 300), (by_get(actor, LARGE), 30))


def measure_first_call(actor: Any) -> None:
    def seconds(wrap: Callable[[Any], Any]) -> float:
        time.sleep(0.1)
        began = time.perf_counter()
        assert ray.get(wrap(actor).echo.remote(1)) == 1
        return time.perf_counter() - began

    medians = (statistics.median(seconds(w) for _ in range(9)) for w in (direct, lambda a: a))
    report("first direct call; against a plain call", *medians, "15,000 µs")
    fresh = [Plain.remote() for _ in range(3)]
    ray.get([each.echo.remote(1) for each in fresh])
    medians = (
        statistics.median(seconds(lambda _, a=a, w=w: w(a)) for a in fresh)
        for w in (direct, lambda a: a)
    )
    report("the same, to an actor new to the engine", *medians, "15,000 µs")


def measure_streams(actor: Any, second: Any, awaiting: Any) -> None:
    def of(graph: Any, *more: Any) -> Rounds:
        return lambda count: sum(1 for _ in graph.stream(count, *more))

    def plain(source: Any, *more: Any) -> Rounds:
        return lambda n: sum(ray.get(ref) is not None for ref in source.count.remote(n, *more))

    def plain_through(count: int) -> int:
        return len(ray.get([second.echo.remote(ref) for ref in actor.count.remote(count)]))

    with InputNode() as inp, ray_asyncdag.compile(stage(actor.count).bind(inp)) as graph:
        compare("stream; against Ray", "150x", (of(graph), 100_000), (plain(actor), 500))
        measure_many(graph)
    with InputNode() as inp:
        graph = ray_asyncdag.compile(second.echo.bind(stage(actor.count).bind(inp)))
    with graph:
        name = "stream through a second actor; against Ray"
        compare(name, "200x", (of(graph), 100_000), (plain_through, 300))
    with InputNode() as inp, ray_asyncdag.compile(stage(awaiting.count).bind(inp)) as graph:
        name = "stream, async generator; against Ray"
        compare(name, "150x", (of(graph), 100_000), (plain(awaiting), 300))
    with InputNode() as inp, ray_asyncdag.compile(stage(actor.count).bind(inp, LARGE)) as graph:
        compare(
            "stream of 2 MB items; against Ray", "", (of(graph), 300), (plain(actor, LARGE), 50)
        )
    fast = direct(actor)
    ours = (lambda count: sum(1 for _ in fast.count.remote(count))), 100_000
    compare("direct stream; against Ray", "150x", ours, (plain(actor), 500))


def measure_many(graph: Any) -> None:
    async def read(count: int) -> int:
        return sum([1 async for _ in graph.stream(count)])

    async def read_many(count: int) -> int:
        with graph.stream(10**9):
            readers = [read(count // (STREAMS - 1)) for _ in range(STREAMS - 1)]
            return sum(await asyncio.gather(*readers))

    rivals = (lambda n: asyncio.run(read_many(n))), (lambda n: asyncio.run(read(n)))
    times = seconds_each(300 * (STREAMS - 1), *rivals)
    report(f"{STREAMS:,} streams, one unread; against one stream", *times, "0.5x")


def measure_monarch(actor: Any) -> None:
    from monarch.actor import Actor, endpoint, this_host

    class Echo(Actor):
        @endpoint
        def echo(self, value: Any) -> Any:
            return value

    processes = this_host().spawn_procs(per_host={"cpus": 1})
    call = processes.spawn("echo", Echo).echo.call_one

    def singly(count: int) -> int:
        return sum(call(SMALL).get() == SMALL for _ in range(count))

    def burst(count: int) -> int:
        return sum(each.get() == SMALL for each in [call(SMALL) for _ in range(count)])

    fast = direct(actor)
    compare("direct call, ray.get; against Monarch", "", (by_get(fast), 10_000), (singly, 200))
    compare(f"{BURST} direct calls; against Monarch", "", (in_bursts(fast), 10_000), (burst, BURST))
    processes.stop().get()


def main(address: str) -> None:
    ray.init(address, log_to_driver=False, logging_level="error")
    actors = [Plain.remote(), Plain.remote(), Awaiting.remote()]
    ray.get([actor.echo.remote(0) for actor in actors])
    time.sleep(timing.SETTLE_SECONDS)
    measure_calls(actors[0], actors[2])
    measure_streams(*actors)
    measure_first_call(actors[1])
    if importlib.util.find_spec("monarch"):
        measure_monarch(actors[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
