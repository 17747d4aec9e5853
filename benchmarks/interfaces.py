"""Each way to call a graph or a set of actors, and the nearest thing that Ray offers for it.

Every function takes the value to send, and returns the results of one round.
"""

import asyncio
import concurrent.futures
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import ray

ITEMS, COROUTINES, THREADS = 64, 300, 8
# Ray raises at 10.
_RAYS_WINDOW = 8


def look(result: Any) -> int:
    """Ray stalls if results with arrays are held, so rounds of many keep only their length."""
    return len(result)


def execute(graph: Any, value: Any) -> list[int]:
    return [look(ray.get(graph.execute(value)))]


async def execute_async(graph: Any, value: Any) -> list[int]:
    return [look(await (await graph.execute_async(value)))]


def submit(graph: Any, value: Any) -> list[int]:
    return [look(graph.submit(value).result())]


def mapped(target: Any, value: Any) -> list[int]:
    return list(map(look, target.map([value] * ITEMS)))


async def amapped(target: Any, value: Any) -> list[int]:
    return [look(result) async for result in target.amap([value] * ITEMS)]


def mapped_by_hand(graph: Any, value: Any) -> list[int]:
    refs = deque(graph.execute(value) for _ in range(_RAYS_WINDOW))
    results = []
    while refs:
        results.append(look(ray.get(refs.popleft())))
        if len(results) + len(refs) < ITEMS:
            refs.append(graph.execute(value))
    return results


async def amapped_by_hand(graph: Any, value: Any) -> list[int]:
    futures = deque([await graph.execute_async(value) for _ in range(_RAYS_WINDOW)])
    results = []
    while futures:
        results.append(look(await futures.popleft()))
        if len(results) + len(futures) < ITEMS:
            futures.append(await graph.execute_async(value))
    return results


async def from_coroutines(graph: Any, value: Any) -> list[int]:
    rounds = await asyncio.gather(*(execute_async(graph, value) for _ in range(COROUTINES)))
    return [result for (result,) in rounds]


async def from_coroutines_in_turn(graph: Any, value: Any) -> list[int]:
    """Ray's futures must be awaited one at a time."""
    room, reading = asyncio.Semaphore(_RAYS_WINDOW), asyncio.Lock()

    async def call() -> int:
        async with room:
            future = await graph.execute_async(value)
            async with reading:
                return look(await future)

    return await asyncio.gather(*(call() for _ in range(COROUTINES)))


def _on_threads(call: Callable[[], list[int]]) -> list[int]:
    def run(_: int) -> list[int]:
        return [call()[0] for _ in range(ITEMS // 2)]

    with concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
        return [result for results in threads.map(run, range(THREADS)) for result in results]


def from_threads(graph: Any, value: Any) -> list[int]:
    return _on_threads(lambda: execute(graph, value))


def from_threads_in_turn(graph: Any, value: Any) -> list[int]:
    """Ray's graph is not thread-safe."""
    lock = threading.Lock()

    def call() -> list[int]:
        with lock:
            return execute(graph, value)

    return _on_threads(call)


def echo_on(actor: Any, value: Any) -> Any:
    return actor.echo.remote(value)


async def submit_async(pool: Any, value: Any) -> list[int]:
    return [look(await pool.submit_async(value))]


def submit_to_actor_pool(pool: ray.util.ActorPool, value: Any) -> list[int]:
    pool.submit(echo_on, value)
    return [look(pool.get_next())]


def mapped_on_actor_pool(pool: ray.util.ActorPool, value: Any) -> list[int]:
    return list(map(look, pool.map(echo_on, [value] * ITEMS)))


async def plain_call_async(actors: list[Any], value: Any) -> list[int]:
    return [look(await echo_on(actors[0], value))]


async def plain_calls_async(actors: list[Any], value: Any) -> list[int]:
    refs = [echo_on(actors[i % len(actors)], value) for i in range(ITEMS)]
    return [look(await ref) for ref in refs]


def scheduled(scheduler: Any, value: Any) -> list[int]:
    return [look(ray.get(scheduler.submit(value)))]
