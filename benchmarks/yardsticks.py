"""Times a scenario's floors and peers, none of which uses Ray."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from benchmarks import bare_ring, peers, timing
from benchmarks.payloads import is_same
from benchmarks.scenarios import GATHERED_RING, MEMCPY, PIPE, RING, ZMQ, Scenario


@contextlib.contextmanager
def _copying(payload: Any, copies: int) -> Iterator[peers.RoundTrip]:
    """Each copy reads what the last one wrote, between warm buffers and on one core."""
    targets = [np.empty_like(payload) for _ in range(copies)]

    def copy(value: Any) -> list[Any]:
        for target in targets:
            np.copyto(target, value)
            value = target
        return [value]

    yield copy


async def _gathered(results: list[Any]) -> list[Any]:
    """The least that `asyncio.gather` can cost: its futures are already done."""
    loop = asyncio.get_running_loop()
    futures = [loop.create_future() for _ in results]
    for future, result in zip(futures, results, strict=True):
        future.set_result(result)
    return await asyncio.gather(*futures)


async def measure(name: str, scenario: Scenario, payload: Any, seconds: float) -> None:
    if name == MEMCPY:
        payload = np.asarray(payload)
    ring = functools.partial(
        bare_ring.running, scenario.shape, scenario.size, scenario.busy_neighbours > 0
    )
    opened = {
        RING: ring,
        GATHERED_RING: ring,
        MEMCPY: functools.partial(_copying, payload, scenario.copies),
        ZMQ: peers.over_zmq,
        PIPE: peers.over_pipe,
    }[name]()
    with opened as round_trip:

        async def rounds(times: list[float], until: float) -> None:
            is_gathered = name == GATHERED_RING
            while True:
                began = perf_counter()
                results = round_trip(payload)
                if is_gathered:
                    results = await _gathered(results)
                times.append((ended := perf_counter()) - began)
                # Comparing arrays would push them out of the cache.
                if ended > until or isinstance(payload, bytes):
                    assert is_same(results[-1], payload), "wrong result"
                if ended > until:
                    return
                del results

        await rounds([], 0)
        with timing.busy_neighbours(scenario.busy_neighbours):
            timing.report(engine=name, **await timing.measure(rounds, seconds, []))
