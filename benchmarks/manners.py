"""Measures what a graph costs its neighbours: timers, waiting, idling and compiling."""

import asyncio
import os
import statistics
import sys
import time
from typing import Any

import ray

from benchmarks import timing
from benchmarks.engines import chain, compile_on

TIMER_SECONDS = 0.002
SLOW_METHOD_SECONDS = 0.05
IDLE_SECONDS = 5


@ray.remote(num_cpus=0)
class Stage:
    def pid(self) -> int:
        return os.getpid()

    def run(self, seconds: float) -> float:
        if seconds:
            time.sleep(seconds)
        return seconds


async def timer_lateness_ms(graph: Any) -> float:
    lateness: list[float] = []

    async def tight_loop() -> None:
        while len(lateness) < 400:
            assert await (await graph.execute_async(0)) == 0

    task = asyncio.create_task(tight_loop())
    while not task.done():
        began = time.perf_counter()
        await asyncio.sleep(TIMER_SECONDS)
        lateness.append(time.perf_counter() - began - TIMER_SECONDS)
    await task
    return timing.percentile(lateness, 0.95) * 1e3


async def percent_of_a_core(work: Any, cpu_seconds: Any) -> float:
    began, before = time.perf_counter(), cpu_seconds()
    await work
    return (cpu_seconds() - before) / (time.perf_counter() - began) * 100


async def wait_for_slow_method(graph: Any, is_async: bool) -> None:
    for _ in range(30):
        if is_async:
            await (await graph.execute_async(SLOW_METHOD_SECONDS))
        else:
            ray.get(graph.execute(SLOW_METHOD_SECONDS))


async def run_engine(engine: str) -> None:
    def report(check: str, value: float, limit: float) -> None:
        timing.report(engine=engine, check=check, value=value, limit=limit)

    async def idle_percent() -> float:
        await asyncio.sleep(timing.SETTLE_SECONDS)
        return await percent_of_a_core(
            asyncio.sleep(IDLE_SECONDS), lambda: timing.cpu_seconds(pids)
        )

    actors = [Stage.remote() for _ in range(3)]
    pids = [os.getpid(), *ray.get([actor.pid.remote() for actor in actors])]
    await asyncio.sleep(timing.SETTLE_SECONDS)
    without_graph = await idle_percent()

    compile_ms = []
    for _ in range(4):
        began = time.perf_counter()
        graph = compile_on(engine, chain(actors, "run"), is_async=False)
        assert ray.get(graph.execute(0), timeout=60) == 0
        compile_ms.append((time.perf_counter() - began) * 1e3)
        if len(compile_ms) == 4:
            report("idle chain of 3, % of a core added", await idle_percent() - without_graph, 1)
        graph.teardown()
    report("compile and first result, first graph, ms", compile_ms[0], 100)
    report("compile and first result, later graphs, ms", statistics.median(compile_ms[1:]), 100)

    for is_async, name in ((False, "ray.get"), (True, "await")):
        graph = compile_on(engine, chain(actors[:1], "run"), is_async)
        share = await percent_of_a_core(wait_for_slow_method(graph, is_async), time.process_time)
        report(f"{name} of a 50 ms method, % of a core in the driver", share, 10)
        if is_async:
            report(
                "2 ms timer beside a tight loop, ms late (p95)", await timer_lateness_ms(graph), 2
            )
        graph.teardown()


async def main(address: str, _seconds: str, *engines: str) -> None:
    ray.init(address, log_to_driver=False, logging_level="error")
    for engine in engines:
        await run_engine(engine)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
