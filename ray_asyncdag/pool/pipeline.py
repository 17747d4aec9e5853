"""The requests that a pool's `map` has submitted ahead."""

from collections import deque
from typing import Any

from ray_asyncdag._native import is_turn_over
from ray_asyncdag.api.mapping import Pipeline
from ray_asyncdag.pool.tending import TendedRequest, Tending

# Finished results that are kept in order while an earlier one is still running.
_MOST_HELD_BACK = 1024


class PoolPipeline(Pipeline):
    def __init__(self, tending: Tending, is_ordered: bool) -> None:
        self._tending, self._dispatcher, self._is_ordered = tending, tending.dispatcher, is_ordered
        # In the order in which they are to be taken. Without one, only those that have finished.
        self._requests: deque[TendedRequest] = deque()
        self._running: list[TendedRequest] = []
        self._sleeper = tending.sleeper()

    def __bool__(self) -> bool:
        return bool(self._requests or self._running)

    def has_room(self) -> bool:
        capacity = (len(self._dispatcher.replicas) or 1) * self._dispatcher.requests_for_each
        if len(self._running) >= capacity:
            return False
        # Results that wait for an earlier one must not fill a replica's memory.
        return len(self._requests) < capacity or (
            len(self._requests) < capacity + _MOST_HELD_BACK
            and all(each.has_spare_memory() for each in self._dispatcher.all_replicas)
        )

    def add(self, item: Any) -> None:
        self._tending.submit(request := TendedRequest(self._tending, (item,), {}), False)
        self._running.append(request)
        if self._is_ordered:
            self._requests.append(request)

    def has_result(self) -> bool:
        return self._requests[0].done() if self._requests else False

    def take(self) -> Any:
        request = self._requests.popleft()
        if self._running and self._running[0] is request:
            del self._running[0]
        value, error = request.outcome()
        if error is not None:
            raise error
        return value

    def _has_any_finished(self) -> bool:
        self._tending.tend()
        if finished := [request for request in self._running if request.done()]:
            over = set(finished)
            self._running = [request for request in self._running if request not in over]
            if not self._is_ordered:
                self._requests += finished
        return bool(finished)

    def _progress(self) -> list[int]:
        self._sleeper = self._tending.sleeper(self._sleeper)
        return self._sleeper.progress()

    def wait(self) -> None:
        seen = self._progress()
        if not self._has_any_finished():
            self._sleeper.sleep(seen, self._dispatcher.seconds_until_due())

    async def wait_async(self) -> None:
        seen = self._progress()
        if not self._has_any_finished() and (is_turn_over() or not self._sleeper.linger(seen)):
            await self._tending.until_any_call_ends()

    def close(self) -> None:
        self._sleeper.close()
        for request in self._running:
            request.cancel_execution()
