"""What a direct call returns: a ref to its execution, or to one that has yet to be submitted."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, NoReturn

from ray.exceptions import GetTimeoutError

from ray_asyncdag._native import NO_VALUE, Execution
from ray_asyncdag._ray import compiled_graph
from ray_asyncdag.api.output import Output
from ray_asyncdag.api.submitted import SubmittedFuture
from ray_asyncdag.api.waiting import StandIn
from ray_asyncdag.base import callbacks
from ray_asyncdag.base.deadline import Deadline
from ray_asyncdag.base.futures import Future
from ray_asyncdag.compiler.plan import ANY_METHOD
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.driver.live.result import CANCELLED
from ray_asyncdag.errors import fresh_copy


@dataclass
class Borrower:
    """Stands for a result's owner. Like an ObjectRef, a result does not keep its actor alive."""

    live: LiveGraph


class DirectRef(Output, compiled_graph.CompiledDAGRef):
    """Like an ObjectRef, for the process that made the call."""

    output = 0

    def __init__(self, owner: Borrower, execution: Execution, method: str) -> None:
        self.owner, self.execution, self.method = owner, execution, method

    def get(self, timeout: float | None = None) -> Any:
        if (value := self.execution.get(0, timeout)) is not NO_VALUE:
            return value
        return self.value(is_for_plain_get=True) if self.done() else _time_out(self.method, timeout)

    def __await__(self) -> Generator[Any, None, Any]:
        if (value := self.execution.take_within_turn(0)) is not NO_VALUE:
            return value
        yield from self.until_done()
        return self.value()

    def future(self) -> "concurrent.futures.Future[Any]":
        return SubmittedFuture(self)

    def cancel(self) -> bool:
        return self.cancel_execution()

    def failure(self) -> Any:
        if isinstance(failure := super().failure(), tuple):
            return failure[0].replace(ANY_METHOD, self.method), *failure[1:]
        return failure

    def __repr__(self) -> str:
        return f"DirectRef({self.method}, {self.execution.index})"

    __str__ = __repr__

    def __reduce__(self) -> NoReturn:
        _refuse_to_send()


class Later:
    """The DirectRef that a queued call will have. With retries, it is that of the last try."""

    def __init__(self, method: str) -> None:
        self.method = method
        self.ref: Future[DirectRef] = Future()
        self.ref.set_running_or_notify_cancel()
        # The try that is under way.
        self.attempt: DirectRef | None = None

    def settle(self, outcome: DirectRef | BaseException) -> bool:
        """False if it has settled already."""
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            is_error = isinstance(outcome, BaseException)
            (self.ref.set_exception if is_error else self.ref.set_result)(outcome)  # type: ignore[arg-type]
            return True
        return False

    def wait(self, timeout: float | None = None) -> DirectRef:
        try:
            error = self.ref.exception(timeout)
        except concurrent.futures.TimeoutError:
            _time_out(self.method, timeout)
        if error is not None:
            raise fresh_copy(error)
        return self.ref.result()

    async def wait_async(self) -> DirectRef:
        if not self.ref.done():
            waiting = asyncio.wrap_future(self.ref)
            waiting.add_done_callback(lambda done: done.exception())
            await asyncio.wait([waiting])
        return self.wait()

    def cancel(self) -> bool:
        was_queued = self.settle(CANCELLED)
        return bool((attempt := self.attempt) and attempt.cancel()) or was_queued

    def close(self) -> None:
        self.settle(CANCELLED)
        if (attempt := self.attempt) is not None:
            attempt.execution.close(CANCELLED)


class LaterRef(StandIn, compiled_graph.CompiledDAGRef):
    """For a call that waits in the caller, and for each result of one that has several."""

    __del__ = staticmethod(tuple)

    def __init__(self, later: Later, pick: Callable[[Any], Any] = lambda value: value) -> None:
        self._later, self._pick = later, pick
        self._settled: Future[Any] | None = None

    def done(self) -> bool:
        ref = self._later.ref
        return ref.done() and (ref.exception() is not None or ref.result().done())

    def get(self, timeout: float | None = None) -> Any:
        deadline = Deadline(None if timeout == -1 else timeout)
        return self._pick(self._later.wait(deadline.left()).get(deadline.left()))

    def __await__(self) -> Generator[Any, None, Any]:
        ref = yield from self._later.wait_async().__await__()
        return self._pick((yield from ref.__await__()))

    def cancel(self) -> bool:
        return self._later.cancel()

    def call_when_done(self, callback: Callable[[Any], object]) -> None:
        def follow(ref: "concurrent.futures.Future[DirectRef]") -> None:
            callback(self) if ref.exception() else ref.result().call_when_done(callback)

        self._later.ref.add_done_callback(follow)

    def awaited(self) -> "DirectRef | Future[Any]":
        if (ref := self._later.ref).done() and ref.exception() is None:
            return ref.result()
        if (settled := self._settled) is None:
            settled = self._settled = Future()
            self.call_when_done(lambda _: settled.set_result(None))
        return settled

    def future(self) -> "concurrent.futures.Future[Any]":
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def settle(_: object) -> None:
            try:
                future.set_result(self.get())
            except Exception as error:
                future.set_exception(error)

        self.call_when_done(lambda _: callbacks.run(settle, _))
        return future

    def __repr__(self) -> str:
        return f"DirectRef({self._later.method})"

    __str__ = __repr__

    def __reduce__(self) -> NoReturn:
        _refuse_to_send()


def _time_out(method: str, timeout: float | None) -> NoReturn:
    raise GetTimeoutError(f"The direct call of {method} was not ready within {timeout} s.")


def _refuse_to_send() -> NoReturn:
    raise TypeError(
        "The ref of a direct call can only be a whole argument of another direct call. Anywhere "
        "else, get its value first."
    )
