"""Times every interface, many kinds of value and odd shapes of graph, beside Ray's nearest match.

A suite gives its cases for one engine at a time. Each runs in a process of its own.
"""

import asyncio
import contextlib
import functools
import inspect
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
import ray
from ray.dag import DAGNode, InputNode, MultiOutputNode

import ray_asyncdag
from benchmarks import interfaces, payloads, timing
from benchmarks.engines import OURS, UNPICKLING, chain, compile_on, fan

# A name, a function for one round, which may be async, and what each of its results must be.
Cases = Iterator[tuple[str, Callable[[], Any], Any]]

_LARGEST_BYTES = 25_000_000


class Stage:
    def echo(self, value: Any) -> Any:
        return value

    def compute(self, value: Any) -> Any:
        return sum(range(20_000)) and value

    def keep_busy(self, is_busy: bool) -> None:
        self._is_busy = is_busy
        if is_busy:
            threading.Thread(target=self._spin, daemon=True).start()

    def _spin(self) -> None:
        while self._is_busy:
            pass


def _start(count: int) -> list[Any]:
    actors = [ray.remote(num_cpus=0)(Stage).remote() for _ in range(count)]
    ray.get([actor.echo.remote(0) for actor in actors])
    time.sleep(timing.SETTLE_SECONDS)
    return actors


def _warm_object_store(actors: list[Any]) -> None:
    """A process's first use of each page is slow, which would count against whoever goes first."""
    for actor in actors:
        ray.get([actor.echo.remote(np.ones(_LARGEST_BYTES // 8)) for _ in range(10)])


@contextlib.contextmanager
def _compiled(engine: str, dag: DAGNode, is_async: bool = False, size: int = 0) -> Iterator[Any]:
    graph = compile_on(engine, dag, is_async, size)
    yield graph
    graph.teardown()


def _small_and_large(name: str, call: Callable[[Any, Any], Any], target: Any) -> Cases:
    for size, value in ("small", payloads.chat(4)), ("large", payloads.arrays(8, 500_000)):
        yield f"{name}, {size}", functools.partial(call, target, value), len(value)


def values(engine: str) -> Cases:
    with _compiled(engine, chain(_start(1)), size=_LARGEST_BYTES) as graph:
        for name, (make, *sizes) in payloads.ASSORTED.items():
            for size in sizes:
                value = make(size)
                assert payloads.is_same(ray.get(graph.execute(value)), value), "wrong result"
                echo = functools.partial(interfaces.execute, graph, value)
                yield f"{name}: {size:,}", echo, len(value)


def _rebuilt_values() -> Cases:
    """A floor for values of many objects: an echo has to build them twice."""

    def rebuild(data: bytes, buffers: list[Any]) -> list[int]:
        return [sum(len(pickle.loads(data, buffers=buffers)) for _ in range(2)) // 2]

    for name, (make, _, size) in payloads.ASSORTED.items():
        value, buffers = make(size), []
        data = ray.cloudpickle.dumps(value, 5, buffers.append)
        yield f"{name}: {size:,}", functools.partial(rebuild, data, buffers), len(value)


def calls(engine: str) -> Cases:
    ways = {
        "execute": (interfaces.execute, interfaces.execute),
        "submit": (interfaces.submit, interfaces.execute),
        "map": (interfaces.mapped, interfaces.mapped_by_hand),
        "8 threads": (interfaces.from_threads, interfaces.from_threads_in_turn),
    }
    with _compiled(engine, chain(_start(1)), size=5_000_000) as graph:
        for name, pair in ways.items():
            yield from _small_and_large(name, pair[engine != OURS], graph)


def coroutines(engine: str) -> Cases:
    ways = {
        "execute_async": (interfaces.execute_async, interfaces.execute_async),
        "amap": (interfaces.amapped, interfaces.amapped_by_hand),
        "300 coroutines": (interfaces.from_coroutines, interfaces.from_coroutines_in_turn),
    }
    with _compiled(engine, chain(_start(1)), is_async=True, size=5_000_000) as graph:
        for name, pair in ways.items():
            yield from _small_and_large(name, pair[engine != OURS], graph)


def shapes(engine: str) -> Cases:
    def run() -> list[int]:
        result = ray.get(graph.execute("text"), timeout=60)
        return [len(result[-1] if isinstance(result, list) else result)]

    actors = _start(8)
    for name, dag in {
        "fan-out to 8 actors": fan(actors),
        "chain of 8 actors": chain(actors),
        "100 outputs of 2 actors": fan(actors[:2] * 50),
        "chain of 100 over 2 actors": chain(actors[:2] * 50),
    }.items():
        with _compiled(engine, dag) as graph:
            yield name, run, len("text")


def gil(engine: str) -> Cases:
    actors, here = _start(2), Stage()
    with _compiled(engine, chain(actors, "compute")) as graph:
        yield "2 methods that compute in Python", lambda: interfaces.execute(graph, "a"), 1
    with _compiled(engine, chain(actors[:1])) as graph:
        for place, keep_busy in {
            "actor": lambda is_busy: ray.get(actors[0].keep_busy.remote(is_busy)),
            "driver": here.keep_busy,
        }.items():
            keep_busy(True)
            yield f"a busy thread in the {place}", lambda: interfaces.execute(graph, "a"), 1
            keep_busy(False)


def pools(engine: str) -> Cases:
    _warm_object_store(actors := _start(2))
    if engine == OURS:
        with ray_asyncdag.ReplicaPool(actors, "echo") as pool:
            yield from _small_and_large("pool.submit", interfaces.submit, pool)
            yield from _small_and_large("pool.submit_async", interfaces.submit_async, pool)
            yield from _small_and_large("pool.map", interfaces.mapped, pool)
            yield from _small_and_large("pool.amap", interfaces.amapped, pool)
        with ray_asyncdag.RayActorScheduler(actors, interfaces.echo_on) as scheduler:
            time.sleep(timing.SETTLE_SECONDS)
            yield from _small_and_large("scheduler.submit", interfaces.scheduled, scheduler)
    else:
        rays = ray.util.ActorPool(actors)
        yield from _small_and_large("pool.submit", interfaces.submit_to_actor_pool, rays)
        yield from _small_and_large("pool.submit_async", interfaces.plain_call_async, actors)
        yield from _small_and_large("pool.map", interfaces.mapped_on_actor_pool, rays)
        yield from _small_and_large("pool.amap", interfaces.plain_calls_async, actors)
        yield from _small_and_large("scheduler.submit", interfaces.submit_to_actor_pool, rays)


def groups(engine: str) -> Cases:
    def on_each(group: Any, value: Any) -> list[int]:
        if engine == OURS:
            return group.execute(len, value)[:1]
        return ray.get([each.__ray_call__.remote(lambda _, v: len(v), value) for each in group])[:1]

    def through_graph(graph: Any, value: Any) -> list[int]:
        return [len(ray.get(graph.execute(value))[-1])]

    with ray_asyncdag.WorkerGroup(2, {}, Stage) as group:
        _warm_object_store(list(group))
        time.sleep(timing.SETTLE_SECONDS)
        yield from _small_and_large("group.execute", on_each, group)
        with InputNode() as inp:
            dag = MultiOutputNode(group.bind("echo", inp))
        with _compiled(engine, dag, size=5_000_000) as graph:
            yield from _small_and_large("group.bind", through_graph, graph)


def life(engine: str) -> Cases:
    """Rounds that time only a part of themselves return that time as a float."""

    def cycle(nodes: int, part: str) -> float:
        dag = chain(actors * (nodes // 2))
        began = perf_counter()
        graph = compile_on(engine, dag, False)
        assert ray.get(graph.execute(1), timeout=60) == 1, "wrong result"
        compiled = perf_counter()
        graph.teardown()
        return perf_counter() - compiled if part == "teardown" else compiled - began

    actors = _start(2)
    for nodes in (2, 10):
        for part in ("compile and first result", "teardown"):
            yield f"{part}, {nodes} nodes", functools.partial(cycle, nodes, part), None


SUITES = {
    suite.__name__: suite for suite in (values, calls, coroutines, shapes, gil, pools, groups, life)
}


async def _time(run: Callable[[], Any], expected: Any, times: list[float], until: float) -> None:
    """A round of many calls counts as one sample: their mean."""
    while True:
        began = perf_counter()
        results = run()
        if inspect.iscoroutine(results):
            results = await results
        ended = perf_counter()
        if isinstance(results, float):
            times.append(results)
        else:
            assert set(results) == {expected}, "wrong result"
            times.append((ended - began) / len(results))
        if ended > until:
            return


async def main(address: str, suite: str, seconds: str, *engines: str) -> None:
    ray.init(address, log_to_driver=False, logging_level="error")
    floor = {UNPICKLING: _rebuilt_values()} if suite == "values" else {}
    for engine, cases in (floor | {engine: SUITES[suite](engine) for engine in engines}).items():
        for case, run, expected in cases:
            rounds = functools.partial(_time, run, expected)
            figures = await timing.measure(rounds, float(seconds) / 2, [])
            timing.report(engine=engine, case=case, **figures)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
