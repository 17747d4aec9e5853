"""What a step returns in place of a result, when its method has yet to run."""

import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ThreadLimit:
    """A threaded actor's `max_concurrency`, which all its graphs share."""

    count: int
    slots: threading.Semaphore


@dataclass(slots=True)
class ThreadedCall:
    """Has another thread run a threaded actor's method, in an unordered graph."""

    work: Callable[[], Any]
    limit: ThreadLimit


@dataclass(slots=True)
class Items:
    """A generator that has not started. A plain actor's program runs it by itself."""

    generator: Any
    is_handed_over: bool
    limit: ThreadLimit | None = None


def as_generator(items: Iterable[Any]) -> Generator[Any, None, None]:
    """A decorator may have put another kind of iterator in the generator's place."""
    return items if isinstance(items, Generator) else (item for item in items)


async def as_async_generator(items: Generator[Any, None, None]) -> AsyncGenerator[Any, None]:
    try:
        for item in items:
            yield item
    finally:
        items.close()
