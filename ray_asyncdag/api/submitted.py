"""What `submit` returns."""

import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import Any

from ray_asyncdag.base.futures import UsersFuture
from ray_asyncdag.driver.live.result import Outcome, Result


class SubmittedFuture(UsersFuture):
    """It answers from its Result, so that no second thread is on the path of `result()`.

    The standard future underneath is needed only for callbacks, and for `concurrent.futures.wait`
    and `as_completed`. Those two drop duplicates first, so being hashed announces them.
    """

    def __init__(self, source: Result) -> None:
        super().__init__()
        # None once it has been read, so that the future no longer keeps the graph open.
        self.source: Result | None = source
        # Threads that read it at the same time all take the first.
        self._outcomes: list[Outcome] = []
        self._is_watched = False

    def done(self) -> bool:
        return (source := self.source) is None or source.done()

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        return False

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
        super().add_done_callback(fn)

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
        return self._read()

    def _read(self) -> Outcome:
        if (source := self.source) is not None:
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
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.set_result(value) if error is None else self.set_exception(error)
