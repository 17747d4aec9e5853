"""What the `submit` of a graph or a pool returns."""

import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import Any, Protocol

from ray_asyncdag.base import callbacks
from ray_asyncdag.base.futures import Future
from ray_asyncdag.driver.live.result import Outcome


class Source(Protocol):
    """A Result, or a pool's request, which may have no execution yet."""

    def done(self) -> bool: ...
    def wait(self, timeout: float | None, /) -> bool: ...
    def outcome(self) -> Outcome: ...
    def call_when_done(self, callback: Callable[[Any], object], /) -> None: ...
    def has_started(self) -> bool: ...
    def cancel_execution(self) -> bool: ...
    def is_cancelled(self) -> bool: ...


class SubmittedFuture(Future[Any]):
    """It answers from its source, so that no second thread is on the path of `result()`.

    The standard future underneath is needed only for callbacks, and for `concurrent.futures.wait`
    and `as_completed`. Those two drop duplicates first, so being hashed announces them.
    """

    _is_watched = _is_cancelled = False

    def __init__(self, source: Source, unfinished_callbacks: set[object] | None = None) -> None:
        super().__init__()
        # None once it has been read, so that the future no longer keeps the graph open.
        self.source: Source | None = source
        # Threads that read it at the same time all take the first.
        self._outcomes: list[Outcome] = []
        self._unfinished_callbacks = unfinished_callbacks

    def done(self) -> bool:
        return (source := self.source) is None or source.done()

    def running(self) -> bool:
        return (source := self.source) is not None and source.has_started() and not source.done()

    def cancel(self) -> bool:
        """This works in an unordered graph, and in a pool until the request has been sent."""
        if (source := self.source) is not None:
            source.cancel_execution()
        return self.cancelled()

    def cancelled(self) -> bool:
        return self._is_cancelled if (source := self.source) is None else source.is_cancelled()

    def result(self, timeout: float | None = None) -> Any:
        value, error = self._wait(timeout)
        if error is not None:
            raise error
        return value

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return self._wait(timeout)[1]

    def add_done_callback(self, fn: Callable[["concurrent.futures.Future[Any]"], object]) -> None:
        # It is left to the watcher, so that callbacks that each submit again do not recurse.
        self._watch()
        unfinished = self._unfinished_callbacks
        super().add_done_callback(lambda done: callbacks.run(fn, done, unfinished=unfinished))

    def __hash__(self) -> int:
        if self.done() and not self._is_watched:
            self._read()
        self._watch()
        return object.__hash__(self)

    def __repr__(self) -> str:
        return f"<Future at {id(self):#x} state={'finished' if self.done() else 'running'}>"

    def _wait(self, timeout: float | None) -> Outcome:
        if (source := self.source) is not None and not source.wait(timeout and max(timeout, 0)):
            raise concurrent.futures.TimeoutError
        if self._is_watched:
            super().exception()
        outcome = self._read()
        if self._is_cancelled:
            raise concurrent.futures.CancelledError
        return outcome

    def _read(self) -> Outcome:
        if (source := self.source) is not None:
            self._is_cancelled = source.is_cancelled()
            self._outcomes.append(source.outcome())
            self.source = None
        return self._outcomes[0]

    def _watch(self) -> None:
        if self._is_watched:
            return
        if (source := self.source) is None:
            self._settle()
        else:
            source.call_when_done(lambda _: self._settle())
        self._is_watched = True

    def _settle(self) -> None:
        value, error = self._read()
        if self.cancelled():
            if not super().cancelled() and super().cancel():
                self.set_running_or_notify_cancel()
            return
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.set_result(value) if error is None else self.set_exception(error)
