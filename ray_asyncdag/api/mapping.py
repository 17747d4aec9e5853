"""`map` and `amap`, for a graph or a pool: keeps a pipeline full, and yields its results."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sized
from typing import Any, Protocol

from ray_asyncdag._native import is_turn_over, start_turn

_END = object()


class Pipeline(Protocol):
    """It is true while it holds an item whose result has not been taken."""

    has_more: bool = True
    # An error of the source, or of a submit. The results of the items before it come first.
    error: Exception | None = None

    def feed(self, next_item: Callable[[], Any]) -> None:
        try:
            if (item := next_item()) is _END:
                self.has_more = False
            else:
                self.add(item)
        except Exception as error:
            self.has_more, self.error = False, error

    def __bool__(self) -> bool: ...
    def has_room(self) -> bool: ...
    def has_result(self) -> bool: ...
    def add(self, item: Any) -> None:
        """Never blocks."""

    def take(self) -> Any:
        """Gives the next result's value, or raises its error."""

    def wait(self) -> None:
        """Returns when there may be a result, or room."""

    async def wait_async(self) -> None: ...
    def close(self) -> None: ...


def map_items(pipeline: Pipeline, items: Iterable[Any], progress: bool) -> Iterator[Any]:
    next_item = functools.partial(next, iter(items), _END)
    with _running(pipeline, items, progress) as count:
        while pipeline.has_more or pipeline:
            if pipeline.has_result():
                yield pipeline.take()
                count()
            elif pipeline.has_more and pipeline.has_room():
                pipeline.feed(next_item)
            else:
                pipeline.wait()


async def map_items_async(
    pipeline: Pipeline, items: Iterable[Any] | AsyncIterable[Any], progress: bool
) -> AsyncIterator[Any]:
    source = _Source(items)
    with _running(pipeline, items, progress) as count, contextlib.closing(source):
        while pipeline.has_more or pipeline:
            if pipeline.has_result():
                if is_turn_over():
                    await asyncio.sleep(0)
                    start_turn()
                yield pipeline.take()
                count()
            elif not (pipeline.has_more and pipeline.has_room()):
                await pipeline.wait_async()
            elif not source.is_async or await source.is_ready_before(pipeline):
                pipeline.feed(source.take)


@contextlib.contextmanager
def _running(pipeline: Pipeline, items: object, progress: bool) -> Iterator[Callable[[], object]]:
    """Gives the function that counts a result."""
    with contextlib.closing(pipeline):
        if progress:
            from tqdm.auto import tqdm

            with tqdm(total=len(items) if isinstance(items, Sized) else None) as bar:
                yield bar.update
        else:
            yield lambda: None
    if pipeline.error is not None:
        raise pipeline.error


class _Source:
    """Items from either kind of iterable. A slow async one must not hold back finished results."""

    def __init__(self, items: Iterable[Any] | AsyncIterable[Any]) -> None:
        self.is_async = isinstance(items, AsyncIterable)
        self._items: Any = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        self._next: asyncio.Future[Any] | None = None

    async def is_ready_before(self, pipeline: Pipeline) -> bool:
        if self._next is None:
            self._next = asyncio.ensure_future(anext(self._items, _END))
            await asyncio.sleep(0)
        if self._next.done():
            return True
        if not pipeline:
            await asyncio.wait([self._next])
        else:
            result = asyncio.ensure_future(pipeline.wait_async())
            try:
                await asyncio.wait([self._next, result], return_when=asyncio.FIRST_COMPLETED)
            finally:
                result.cancel()
        return self._next.done()

    def take(self) -> Any:
        if self._next is None:
            return next(self._items, _END)
        ready, self._next = self._next, None
        return ready.result()

    def close(self) -> None:
        if self._next is not None:
            self._next.cancel()
