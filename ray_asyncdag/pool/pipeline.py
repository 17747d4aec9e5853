"""The requests that a pool's `map` has submitted ahead."""

import asyncio
import queue
from typing import Any

from ray_asyncdag.api.mapping import Pipeline
from ray_asyncdag.base.background import Notifier
from ray_asyncdag.pool.dispatcher import Dispatcher
from ray_asyncdag.pool.requests import Request

# Finished results that are kept in order while an earlier one is still running.
_MOST_HELD_BACK = 1024
# Items that wait in the pool, so that replicas need not wait for the thread that feeds them.
_READ_AHEAD = 16
# An item that waits is copied once more, which for a larger one costs more than that wait.
_LARGEST_READ_AHEAD = 256 << 10


class Item:
    """As much of a Future as the dispatcher uses, at a tenth of the cost."""

    __slots__ = ("_pipeline", "error", "position", "value")

    def __init__(self, pipeline: "PoolPipeline", position: int) -> None:
        self._pipeline, self.position = pipeline, position
        self.value: Any = None
        self.error: BaseException | None = None

    def cancel(self) -> bool:
        """A `map` that is under way runs to its end, or until its caller stops."""
        return False

    def cancelled(self) -> bool:
        return self._pipeline.is_abandoned

    def set_running_or_notify_cancel(self) -> bool:
        return not self._pipeline.is_abandoned

    def set_result(self, result: Any) -> None:
        self.value = result
        self._pipeline.report(self)

    def set_exception(self, exception: BaseException | None) -> None:
        self.error = exception
        self._pipeline.report(self)


class PoolPipeline(Pipeline):
    def __init__(self, dispatcher: Dispatcher, is_ordered: bool) -> None:
        self.is_abandoned = False
        self._dispatcher, self._is_ordered = dispatcher, is_ordered
        self._fed = self._finished = self._collected = self._taken = 0
        self._news: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._notifier = Notifier()
        self._has_news: asyncio.Event | None = None
        # By the place in which they are to be taken.
        self._held_back: dict[int, Item] = {}

    def report(self, item: Item) -> None:
        """Any thread may call this."""
        self._finished += 1
        self._news.put(item)
        self._notifier.notify()

    def __bool__(self) -> bool:
        return self._taken < self._fed

    def has_room(self) -> bool:
        ahead = _READ_AHEAD if self._dispatcher.last_call_bytes <= _LARGEST_READ_AHEAD else 0
        has_room = self._fed - self._collected < self._dispatcher.capacity + ahead
        return has_room and len(self._held_back) < _MOST_HELD_BACK

    def add(self, item: Any) -> None:
        request = Request(((item,), {}), Item(self, self._fed), self._has_unread)
        self._dispatcher.submit(request, counts_as_backlog=False)
        self._fed += 1

    def _has_unread(self) -> bool:
        return self._finished > self._taken and not self.is_abandoned

    def has_result(self) -> bool:
        while not self._news.empty():
            self.wait()
        return self._taken in self._held_back

    def take(self) -> Any:
        item = self._held_back.pop(self._taken)
        self._taken += 1
        if item.error is not None:
            raise item.error
        return item.value

    def wait(self) -> None:
        item = self._news.get()
        self._held_back[item.position if self._is_ordered else self._collected] = item
        self._collected += 1

    async def wait_async(self) -> None:
        self._has_news = self._has_news or self._notifier.subscribe()
        self._has_news.clear()
        if self._news.empty():
            await self._has_news.wait()

    def close(self) -> None:
        self.is_abandoned = True
