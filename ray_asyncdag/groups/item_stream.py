"""The bookkeeping of a pool's `map` and `amap`: what to submit next, and what may be yielded."""

from collections.abc import Callable, Iterator
from typing import Any

from ray_asyncdag.groups.dispatcher import Dispatcher
from ray_asyncdag.groups.requests import Request

END = object()
# Finished results that are kept in order while an earlier one is still running.
_MOST_HELD_BACK = 1024
# Items that wait in the pool, so that replicas need not wait for the thread that feeds them.
_READ_AHEAD = 16
# An item that waits is copied once more, which for a larger one costs more than that wait.
_LARGEST_READ_AHEAD = 256 << 10


class Item:
    """As much of a Future as the dispatcher uses, at a tenth of the cost."""

    __slots__ = ("_stream", "error", "position", "value")

    def __init__(self, stream: "ItemStream", position: int) -> None:
        self._stream, self.position = stream, position
        self.value: Any = None
        self.error: BaseException | None = None

    def cancel(self) -> bool:
        """A `map` that is under way runs to its end, or until its caller stops."""
        return False

    def cancelled(self) -> bool:
        return self._stream.is_abandoned

    def set_running_or_notify_cancel(self) -> bool:
        return not self._stream.is_abandoned

    def set_result(self, result: Any) -> None:
        self.value = result
        self._stream.report(self)

    def set_exception(self, exception: BaseException | None) -> None:
        self.error = exception
        self._stream.report(self)


class ItemStream:
    def __init__(
        self, dispatcher: Dispatcher, is_ordered: bool, report: Callable[[Item], object]
    ) -> None:
        """Any thread may call `report` with a finished item, which must then be given to `take`."""
        self._report = report
        self.is_abandoned = False
        self._dispatcher = dispatcher
        self._is_ordered = is_ordered
        self._fed = self._yielded = self._unfinished = self._finished = 0
        self._held_back: dict[int, Item] = {}
        self._has_more = True
        self._source_error: Exception | None = None

    def report(self, item: Item) -> None:
        self._finished += 1
        self._report(item)

    def _has_unread(self) -> bool:
        return self._finished > self._yielded and not self.is_abandoned

    def wants_item(self) -> bool:
        is_small = self._dispatcher.last_call_bytes <= _LARGEST_READ_AHEAD
        has_room = self._unfinished < self._dispatcher.capacity + _READ_AHEAD * is_small
        return self._has_more and has_room and len(self._held_back) < _MOST_HELD_BACK

    def feed(self, next_item: Callable[[], Any]) -> None:
        try:
            self._has_more = (item := next_item()) is not END
            if self._has_more:
                self._dispatcher.submit(
                    Request(((item,), {}), Item(self, self._fed), self._has_unread), False
                )
                self._fed += 1
                self._unfinished += 1
        except Exception as error:
            # The items before it have been sent, so their results come first.
            self._has_more, self._source_error = False, error

    def is_over(self) -> bool:
        if self._has_more or self._unfinished:
            return False
        if self._source_error is not None:
            raise self._source_error
        return True

    def take(self, finished: Item) -> Iterator[Any]:
        self._unfinished -= 1
        self._held_back[finished.position if self._is_ordered else self._yielded] = finished
        while (item := self._held_back.pop(self._yielded, None)) is not None:
            self._yielded += 1
            if item.error is not None:
                raise item.error
            yield item.value

    def __enter__(self) -> "ItemStream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_abandoned = True
