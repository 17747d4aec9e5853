"""The user's side of a scenario. Each way of calling has its own loop, with nothing extra in it."""

import asyncio
from collections import deque
from time import perf_counter
from typing import Any

import ray

from benchmarks.payloads import is_same
from benchmarks.scenarios import Scenario

IN_FLIGHT = 8
# A pipelined round is too short to time alone, so each sample is the mean of this many.
PIPELINED_BATCH = 64
CHECK_EVERY = 256


class Caller:
    """The user's code. The payload alternates now and then, so that a stale result is caught."""

    def __init__(self, scenario: Scenario, graph: Any, payloads: list[Any]) -> None:
        self._graph, self._scenario = graph, scenario
        self._is_fan = scenario.shape == "fan"
        self._is_echo = scenario.method != "first"
        self._payloads = deque(payloads)

    def _check_and_change(self, result: Any) -> Any:
        expected = self._payloads[0] if self._is_echo else float(self._payloads[0][0])
        for value in result if self._is_fan else [result]:
            assert is_same(value, expected), "wrong result"
        self._payloads.rotate()
        return self._payloads[0]

    async def sync(self, times: list[float], until: float) -> None:
        graph, value = self._graph, self._payloads[0]
        while True:
            began = perf_counter()
            result = ray.get(graph.execute(value))
            times.append((ended := perf_counter()) - began)
            if ended > until or len(times) % CHECK_EVERY == 0:
                value = self._check_and_change(result)
            del result
            if ended > until:
                return

    async def awaited(self, times: list[float], until: float) -> None:
        graph, value, is_fan = self._graph, self._payloads[0], self._is_fan
        while True:
            began = perf_counter()
            if is_fan:
                result = await asyncio.gather(*await graph.execute_async(value))
            else:
                result = await (await graph.execute_async(value))
            times.append((ended := perf_counter()) - began)
            if ended > until or len(times) % CHECK_EVERY == 0:
                value = self._check_and_change(result)
            del result
            if ended > until:
                return

    async def added(self, times: list[float], until: float) -> None:
        """The round trip less the time in methods, of which in a fan-out the longest counts."""
        graph, is_fan, seconds = self._graph, self._is_fan, self._scenario.sleep_seconds
        is_sync, value = self._scenario.call == "sync", (seconds, 0.0)
        while True:
            began = perf_counter()
            if is_sync:
                result = ray.get(graph.execute(value))
            elif is_fan:
                result = await asyncio.gather(*await graph.execute_async(value))
            else:
                result = await (await graph.execute_async(value))
            ended = perf_counter()
            _, in_methods = max(result) if is_fan else result
            assert seconds * (1 if is_fan else self._scenario.size) <= in_methods < ended - began
            times.append(ended - began - in_methods)
            del result
            if ended > until:
                return

    async def pipelined(self, times: list[float], until: float) -> None:
        graph, value = self._graph, self._payloads[0]
        futures = deque([await graph.execute_async(value) for _ in range(IN_FLIGHT)])
        while True:
            began = perf_counter()
            for _ in range(PIPELINED_BATCH):
                assert await futures.popleft() == value, "wrong result"
                futures.append(await graph.execute_async(value))
            times.append(((ended := perf_counter()) - began) / PIPELINED_BATCH)
            if ended > until:
                break
        while futures:
            result = await futures.popleft()
        self._check_and_change(result)

    async def loaned(self, times: list[float], until: float) -> None:
        """Times all but filling the array. An engine that lends none has one that it reuses."""
        graph, payload = self._graph, self._payloads[0]
        own = payload * 0
        empty = getattr(graph, "empty", lambda *_: own)
        while True:
            began = perf_counter()
            value = empty(payload.shape, payload.dtype)
            took = perf_counter() - began
            value[:] = payload
            began = perf_counter()
            result = ray.get(graph.execute(value))
            del value
            times.append(took + (ended := perf_counter()) - began)
            if ended > until or len(times) % CHECK_EVERY == 0:
                payload = self._check_and_change(result)
            del result
            if ended > until:
                return
