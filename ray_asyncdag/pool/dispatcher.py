"""A pool's state: its replicas and its backlog.

A caller sends only its own request, and only if a replica can take it at once. All the rest
happens on the watcher's thread, where no Ctrl-C can come between two steps.
"""

import asyncio
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ray.exceptions import ActorDiedError, RayTaskError

from ray_asyncdag.base import callbacks
from ray_asyncdag.base.background import Tasks, call_on, watcher
from ray_asyncdag.base.futures import Future
from ray_asyncdag.driver.live import submitting
from ray_asyncdag.errors import BacklogFullError, GraphClosedError, NoReplicaError
from ray_asyncdag.pool.requests import Call, Replica, Request

# Nothing tells the pool when a replica has restarted, or has room or memory again.
_READY_CHECK_SECONDS = 0.005

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Limits:
    in_flight: int
    backlog: int | None
    retries: int
    batch_size: int | None
    batch_wait: float


@dataclass(frozen=True)
class PoolStats:
    backlog: int
    retried: int
    lost_replicas: int
    # Counted in requests, for each replica that is in the pool now.
    in_flight: tuple[int, ...]
    finished: tuple[int, ...]


class Dispatcher:
    def __init__(self, limits: Limits) -> None:
        self.unfinished_callbacks: set[object] = set()
        self._limits, self._is_batched = limits, limits.batch_size is not None
        self._lock = threading.RLock()
        self._replicas: list[Replica] = []
        # Those that get no more requests, but still have some.
        self._leaving: list[Replica] = []
        self._backlog: deque[Request] = deque()
        self._callers_calls: deque[Call] = deque()
        self.last_call_bytes = 0
        self._sent = self._retried = self._lost = 0
        self._is_closed = self._is_due = False
        self._is_drained: Future[None] = Future()
        self._timer: asyncio.TimerHandle | None = None
        self._tasks = Tasks()
        is_over = self._is_over = asyncio.Event()
        self._loop = watcher.spawn(is_over.wait())
        weakref.finalize(self, call_on, self._loop, is_over.set).atexit = False

    @property
    def capacity(self) -> int:
        return max(len(self._replicas), 1) * self._limits.in_flight * (self._limits.batch_size or 1)

    def add(self, replica: Replica) -> None:
        def admit() -> None:
            if self._is_closed:
                raise ValueError("The pool is closed.")
            if any(known.given == replica.given for known in self._replicas):
                raise ValueError("That replica is in the pool already.")
            self._replicas.append(replica)

        try:
            self._change(admit)
        except ValueError:
            replica.dismiss()
            raise

    def remove(self, given: Any) -> None:
        def take_out() -> Replica:
            replica = next((known for known in self._replicas if known.given == given), None)
            if replica is None:
                raise ValueError("That replica is not in the pool. It may have died.")
            self._retire(replica)
            return replica

        replica = self._change(take_out)
        replica.is_drained.result()
        replica.dismiss()

    def close(self, cancel_waiting: bool) -> None:
        def stop_taking() -> list[Request]:
            self._is_closed = True
            return [request for request in self._backlog if not request.has_started]

        for request in self._change(stop_taking):
            if cancel_waiting:
                request.future.cancel()
        self._is_drained.result()
        callbacks.wait_for(self.unfinished_callbacks)
        for replica in self._replicas:
            replica.dismiss()
        self._replicas = []
        call_on(self._loop, self._is_over.set)

    def _retire(self, replica: Replica) -> None:
        others = [known for known in self._replicas if known is not replica]
        self._replicas, self._leaving = others, [*self._leaving, replica]

    def submit(self, request: Request, counts_as_backlog: bool) -> None:
        args, kwargs = request.arguments
        if self._is_batched and (len(args) != 1 or kwargs):
            raise TypeError("With max_batch_size, a request must be exactly one positional value.")
        call = Call([request])
        try:
            if not self._send_at_once(call):
                self._enqueue(request, counts_as_backlog)
            self._hand_over(call)
        except BaseException:
            # Ctrl-C may have come between any two steps.
            self._is_due = False
            self._hand_over(call)
            raise

    def _send_at_once(self, call: Call) -> bool:
        with self._lock:
            self._check_open()
            must_wait = self._backlog or self._is_batched or self._limits.retries
            if must_wait or (replica := self._least_busy(call.batch[0])) is None:
                return False
            self._reserve(call, replica)
        (request,) = call.batch
        try:
            outcome = replica.graph.live.driver.submit(*call.arguments(False), False)
        except Exception as error:
            request.future.set_exception(error)
            return True
        if isinstance(outcome, int):
            return False
        request.future.set_running_or_notify_cancel()
        call.start(outcome)
        return True

    def _enqueue(self, request: Request, counts_as_backlog: bool) -> None:
        try:
            request.capture()
        except Exception as error:
            request.future.set_exception(error)
            return
        with self._lock:
            self._check_open()
            if counts_as_backlog and self._limits.backlog is not None:
                self._check_backlog(self._limits.backlog)
            self._backlog.append(request)

    def _hand_over(self, call: Call) -> None:
        if hasattr(call, "replica"):
            self._callers_calls.append(call)
        if not self._is_due:
            self._is_due = True
            call_on(self._loop, self._tend)

    def _change(self, change: Callable[[], _Result]) -> _Result:
        """The watcher looks at the state afterwards, even if Ctrl-C has cut the change short."""
        try:
            with self._lock:
                result = change()
            call_on(self._loop, self._tend)
        except BaseException:
            call_on(self._loop, self._tend)
            raise
        return result

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("This pool is closed. Make a new one.")
        if not self._replicas:
            raise _no_replica()

    def _check_backlog(self, limit: int) -> None:
        # Requests that wait only for their batch to fill are no sign of overload.
        ready = filter(Replica.is_ready, self._replicas)
        free = sum(self._limits.in_flight - len(replica.calls) for replica in ready)
        room = limit + free * (self._limits.batch_size or 1)
        if len(self._backlog) >= room:
            for cancelled in [request for request in self._backlog if request.future.cancelled()]:
                self._backlog.remove(cancelled)
                cancelled.future.set_running_or_notify_cancel()
        if len(self._backlog) >= room:
            raise BacklogFullError(
                f"All replicas are busy and {limit} requests are waiting, which is max_backlog. "
                "Try again later, or add replicas."
            )

    def _least_busy(self, request: Request) -> Replica | None:
        # Results that a slow caller of `map` has not read yet must not fill a replica's memory.
        can_wait = not request.has_started and request.is_ahead()
        best, least = None, (self._limits.in_flight, 0)
        for replica in self._replicas:
            load = len(replica.calls), replica.last_used
            if load < least and replica.is_ready() and (not can_wait or replica.has_spare_memory()):
                best, least = replica, load
        return best

    def _reserve(self, call: Call, replica: Replica) -> None:
        self._sent += 1
        call.replica, replica.last_used = replica, self._sent
        replica.calls.add(call)

    def stats(self) -> PoolStats:
        with self._lock:
            return PoolStats(
                backlog=sum(not request.future.cancelled() for request in self._backlog),
                retried=self._retried,
                lost_replicas=self._lost,
                in_flight=tuple(sum(len(c.batch) for c in each.calls) for each in self._replicas),
                finished=tuple(replica.finished for replica in self._replicas),
            )

    # From here on, everything runs on the watcher's thread.

    def _tend(self) -> None:
        self._is_due = False
        while self._callers_calls:
            call = self._callers_calls.popleft()
            if call.result is None:
                self._release(call, again=[], finished=0)
            else:
                self._watch(call)
        self._dispatch()
        self._tell_who_waits()

    def _dispatch(self) -> None:
        while self._backlog:
            with self._lock:
                if not self._backlog:
                    return
                replica = self._least_busy(self._backlog[0])
                if replica is None and self._replicas:
                    if any(len(each.calls) < self._limits.in_flight for each in self._replicas):
                        self._tend_in(_READY_CHECK_SECONDS)
                    return
                call = Call(self._next_batch(is_urgent=replica is None))
                if not call.batch:
                    return
                if replica is not None:
                    self._reserve(call, replica)
            if replica is None:
                _fail(call.batch, _no_replica())
            elif not self._send(call):
                self._tend_in(_READY_CHECK_SECONDS)
                return

    def _next_batch(self, is_urgent: bool) -> list[Request]:
        backlog, size = self._backlog, self._limits.batch_size or 1
        if backlog and backlog[0].goes_alone:
            return [backlog.popleft()]
        if 0 < len(backlog) < size and not (is_urgent or self._is_closed):
            wait = backlog[0].arrival + self._limits.batch_wait - time.monotonic()
            if wait > 0:
                self._tend_in(wait)
                return []
        batch: list[Request] = []
        while backlog and len(batch) < size:
            request = backlog.popleft()
            if request.has_started or request.future.set_running_or_notify_cancel():
                request.has_started = True
                batch.append(request)
        return batch

    def _tend_in(self, seconds: float) -> None:
        when, timer = self._loop.time() + min(seconds, threading.TIMEOUT_MAX), self._timer
        if timer is None or when < timer.when():
            if timer is not None:
                timer.cancel()
            self._timer = self._loop.call_at(when, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self._tend()

    def _send(self, call: Call) -> bool:
        """False if the replica turned out not to be ready."""
        graph = call.replica.graph
        try:
            graph.live.life.raise_if_closed()
            arguments = call.arguments(self._is_batched)
            outcome = graph.live.driver.submit(*arguments, False)
        except Exception as error:
            self._on_refused(call, error)
            return True
        if not isinstance(outcome, int):
            call.start(outcome)
            self._watch(call)
        elif outcome:
            self._tasks.start(self._send_when_it_fits(call, *arguments))
        else:
            self._release(call, again=call.batch, finished=0)
        return bool(outcome)

    async def _send_when_it_fits(self, call: Call, args: Any, kwargs: Any) -> None:
        try:
            call.start(await submitting.submit_async(call.replica.graph.live, args, kwargs))
        except Exception as error:
            self._on_refused(call, error)
            self._tend()
        else:
            self._watch(call)

    def _on_refused(self, call: Call, error: Exception) -> None:
        """None of its requests has run, so they can be sent again whatever the limit on retries."""
        is_gone = call.replica.graph.is_teardown
        if is_gone or len(call.batch) > 1:
            # Each goes by itself, so that only the one that is at fault fails.
            for request in () if is_gone else call.batch:
                request.goes_alone = True
            self._retried += len(call.batch) if is_gone else 0
            self._release(call, again=call.batch, finished=0)
        else:
            self._release(call, again=[], finished=1)
            _fail(call.batch, error)

    def _watch(self, call: Call) -> None:
        if not call.is_watched:
            assert call.result is not None
            call.is_watched, self.last_call_bytes = True, call.result.execution.input_bytes
            call.result.call_when_done(lambda _: self._on_done(call))

    def _on_done(self, call: Call) -> None:
        results, error = call.outcome(self._is_batched)
        again = []
        has_ended = isinstance(error, ActorDiedError | GraphClosedError)
        if has_ended and not isinstance(error, RayTaskError):
            again = [request for request in call.batch if request.retries < self._limits.retries]
            for request in again:
                request.retries += 1
            self._retried += len(again)
        self._release(call, again, finished=len(call.batch) - len(again))
        self._dispatch()
        if error is None:
            for request, result in zip(call.batch, results, strict=True):
                request.future.set_result(result)
        else:
            _fail([request for request in call.batch if request not in again], error)
        self._tell_who_waits()

    def _release(self, call: Call, again: list[Request], finished: int) -> None:
        replica = call.replica
        with self._lock:
            replica.calls.discard(call)
            replica.finished += finished
            self._backlog.extendleft(reversed(again))
            if replica.graph.is_teardown and replica in self._replicas:
                self._retire(replica)
                self._lost += 1

    def _tell_who_waits(self) -> None:
        if not (self._leaving or self._is_closed):
            return
        with self._lock:
            drained = [replica.is_drained for replica in self._leaving if not replica.calls]
            self._leaving = [replica for replica in self._leaving if replica.calls]
            is_busy = self._backlog or self._leaving or any(each.calls for each in self._replicas)
            if self._is_closed and not is_busy:
                drained.append(self._is_drained)
        for future in drained:
            if not future.done():
                future.set_result(None)


def _fail(requests: list[Request], error: Exception) -> None:
    for request in requests:
        request.future.set_exception(error)


def _no_replica() -> NoReplicaError:
    return NoReplicaError("Every replica of the pool has died or was removed. Add one with add().")
