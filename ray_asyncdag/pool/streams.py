"""A pool's request whose result is a stream."""

import concurrent.futures
import weakref
from typing import Any

from ray_asyncdag._native import STREAM
from ray_asyncdag.api.stream import Stream, check_streams
from ray_asyncdag.driver.live.result import CANCELLED, Result
from ray_asyncdag.pool.tending import TendedRequest, Tending


class _StreamRequest(TendedRequest):
    kind, is_closed = STREAM, False

    def _result(self) -> Result | None:
        return call.result if (call := self.call) else None

    def done(self) -> bool:
        # Another replica would repeat or contradict the items that have come.
        if (result := self._result()) and result.done() and result.execution.has_had_items:
            self.retries_left = 0
        return super().done()

    def has_news(self, result: Result) -> bool:
        return result.execution.has_item_or_end()

    def is_awaited(self) -> bool:
        result = self._result()
        return not (
            (result and self.has_news(result) and result.execution.has_had_items) or self.done()
        )

    def final_result(self) -> Result:
        if (result := self._result()) is None:
            assert self.error is not None
            raise self.error
        return result

    def tell_of_change(self) -> None:
        if self.is_closed and (result := self._result()):
            result.execution.close(CANCELLED)
        super().tell_of_change()

    def close(self) -> None:
        """It takes no lock, since the garbage collector may call it."""
        self.is_closed, self.retries_left = True, 0
        if self.is_waiting():
            self.error = concurrent.futures.CancelledError()
        self.tell_of_change()


class _Start:
    """Until its first item, a stream may still move to another replica."""

    def __init__(self, tending: Tending, request: _StreamRequest) -> None:
        self._tending, self._request, self.close = tending, request, request.close

    def wait(self) -> Result:
        self._tending.wait_until(lambda: not self._request.is_awaited())
        return self._request.final_result()

    async def wait_async(self) -> Result:
        await self._request.wait_async()
        return self._request.final_result()


def start_stream(tending: Tending, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Stream:
    for replica in tending.dispatcher.all_replicas:
        check_streams(replica.graph)
    tending.submit(request := _StreamRequest(tending, args, kwargs), True)
    stream = Stream(_Start(tending, request) if request.is_captured else request.final_result())
    # The pool holds the execution too, so dropping the stream would not end it.
    weakref.finalize(stream, request.close).atexit = False
    return stream
