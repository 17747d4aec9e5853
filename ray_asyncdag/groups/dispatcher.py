"""A pool's state: its replicas and its backlog.

There is no thread of its own. Whoever changes the state, a submitter or a finished request's
callback, then sends what can be sent, with the lock released.
"""

import copy
import functools
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ray_asyncdag.errors import BacklogFullError, GraphClosedError, NoReplicaError

_IMMUTABLE = {type(None), bool, int, float, str, bytes}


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


@dataclass(slots=True)
class Request:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    future: Any
    arrival: float = field(default_factory=time.monotonic)
    has_started: bool = False
    retries: int = 0

    def capture(self) -> None:
        """For a request that may be sent after the caller has gone on to change its arguments."""
        if self.kwargs or not _IMMUTABLE.issuperset(map(type, self.args)):
            self.args, self.kwargs = copy.deepcopy((self.args, self.kwargs))


@dataclass(eq=False)
class Replica:
    given: Any
    graph: Any
    is_ours: bool
    calls: int = 0
    in_flight: int = 0
    finished: int = 0
    last_used: int = 0


class Dispatcher:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._lock = threading.RLock()
        self._is_quieter = threading.Condition(self._lock)
        self._waiters = 0
        self._replicas: list[Replica] = []
        self._backlog: deque[Request] = deque()
        self._sent = self._retried = self._lost = self._calls = 0
        self._timer: threading.Timer | None = None
        self._is_closed = False

    @property
    def capacity(self) -> int:
        return max(len(self._replicas), 1) * self._limits.in_flight * (self._limits.batch_size or 1)

    def add(self, replica: Replica) -> None:
        with self._lock:
            is_known = any(known.given == replica.given for known in self._replicas)
            if is_accepted := not (is_known or self._is_closed):
                self._replicas.append(replica)
        if not is_accepted:
            _dismiss(replica)
            raise ValueError(
                "That replica is in the pool already." if is_known else "The pool is closed."
            )
        self._dispatch()

    def remove(self, given: Any) -> None:
        with self._lock:
            replica = next((known for known in self._replicas if known.given == given), None)
            if replica is None:
                raise ValueError("That replica is not in the pool. It may have died.")
            self._replicas.remove(replica)
        self._dispatch()
        self._wait_until(lambda: replica.calls == 0)
        _dismiss(replica)

    def submit(self, request: Request, counts_as_backlog: bool) -> None:
        limits = self._limits
        if limits.batch_size and (len(request.args) != 1 or request.kwargs):
            raise TypeError("With max_batch_size, a request must be exactly one positional value.")
        with self._lock:
            self._check_open()
            replica = (
                None if self._backlog or limits.batch_size or limits.retries else self._least_busy()
            )
            if replica is not None:
                request.future.set_running_or_notify_cancel()
                request.has_started = True
                self._reserve(replica, 1)
        if replica is not None:
            self._send(replica, [request], is_captured=False)
        else:
            request.capture()
            with self._lock:
                self._check_open()
                if counts_as_backlog and limits.backlog is not None:
                    self._check_backlog(limits.backlog)
                self._backlog.append(request)
        self._dispatch()

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("This pool is closed. Make a new one.")
        if not self._replicas:
            raise _no_replica()

    def _check_backlog(self, limit: int) -> None:
        # Requests that wait only for their batch to fill are no sign of overload.
        free = sum(self._limits.in_flight - replica.calls for replica in self._replicas)
        room = limit + free * (self._limits.batch_size or 1)
        if len(self._backlog) >= room:
            for cancelled in [request for request in self._backlog if request.future.cancelled()]:
                cancelled.future.set_running_or_notify_cancel()
                self._backlog.remove(cancelled)
        if len(self._backlog) >= room:
            raise BacklogFullError(
                f"All replicas are busy and {limit} requests are waiting, which is max_backlog. "
                "Try again later, or add replicas."
            )

    def _least_busy(self) -> Replica | None:
        best = None
        for replica in self._replicas:
            if replica.calls < self._limits.in_flight and (
                best is None or (replica.calls, replica.last_used) < (best.calls, best.last_used)
            ):
                best = replica
        return best

    def _reserve(self, replica: Replica, requests: int) -> None:
        self._sent += 1
        self._calls += 1
        replica.calls += 1
        replica.in_flight += requests
        replica.last_used = self._sent

    def _dispatch(self) -> None:
        while self._backlog:
            with self._lock:
                replica = self._least_busy()
                if replica is None and self._replicas:
                    return
                batch = self._next_batch(is_urgent=replica is None)
                if replica is not None and batch:
                    self._reserve(replica, len(batch))
                elif self._waiters:
                    self._is_quieter.notify_all()
            if not batch:
                return
            if replica is None:
                for request in batch:
                    request.future.set_exception(_no_replica())
            else:
                self._send(replica, batch, is_captured=True)

    def _next_batch(self, is_urgent: bool) -> list[Request]:
        size = self._limits.batch_size or 1
        if 0 < len(self._backlog) < size and not (is_urgent or self._is_closed):
            wait = self._backlog[0].arrival + self._limits.batch_wait - time.monotonic()
            if wait > 0:
                self._dispatch_in(wait)
                return []
        batch: list[Request] = []
        while self._backlog and len(batch) < size:
            request = self._backlog.popleft()
            if request.has_started or request.future.set_running_or_notify_cancel():
                request.has_started = True
                batch.append(request)
        return batch

    def _dispatch_in(self, seconds: float) -> None:
        def fire() -> None:
            self._timer = None
            self._dispatch()

        if self._timer is None:
            self._timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), fire)
            self._timer.daemon = True
            self._timer.start()

    def _send(self, replica: Replica, batch: list[Request], is_captured: bool) -> None:
        args, kwargs = batch[0].args, batch[0].kwargs
        if self._limits.batch_size:
            args, kwargs = ([request.args[0] for request in batch],), {}
        on_done = functools.partial(self._on_done, replica, batch)
        try:
            if replica.is_ours:
                replica.graph.submit_with_callback(on_done, (args, kwargs))
            else:
                replica.graph.submit_with_callback(on_done, *args, **kwargs)
        except BaseException as error:
            # It never ran, so another replica can take it whatever the limit on retries.
            is_gone = isinstance(error, GraphClosedError)
            if is_gone and not is_captured:
                batch[0].capture()
            self._finish(replica, batch, again=batch if is_gone else [])
            for request in () if is_gone else batch:
                request.future.set_exception(error)
            self._note_settled()
            if not isinstance(error, Exception):
                raise

    def _on_done(
        self, replica: Replica, batch: list[Request], value: Any, error: Exception | None
    ) -> None:
        results: Any = None
        if error is None:
            try:
                results = self._split(value, len(batch))
            except Exception as caught:
                error = caught
        again = []
        if results is None and replica.graph.is_teardown and not hasattr(error, "cause"):
            again = [request for request in batch if request.retries < self._limits.retries]
            for request in again:
                request.retries += 1
        self._finish(replica, batch, again)
        self._dispatch()
        for index, request in enumerate(batch):
            if results is not None:
                request.future.set_result(results[index])
            elif not any(request is retried for retried in again):
                request.future.set_exception(error)
        self._note_settled()

    def _note_settled(self) -> None:
        with self._lock:
            self._calls -= 1
            if self._waiters:
                self._is_quieter.notify_all()

    def _split(self, result: Any, count: int) -> Any:
        if not self._limits.batch_size:
            return [result]
        if (
            isinstance(result, str | bytes | dict)
            or not hasattr(result, "__getitem__")
            or len(result) != count
        ):
            raise ValueError(
                f"A replica was given a batch of {count} requests, and must return a list of "
                f"{count} results, not this {type(result).__name__}."
            )
        return result

    def _finish(self, replica: Replica, batch: list[Request], again: list[Request]) -> None:
        with self._lock:
            replica.calls -= 1
            replica.in_flight -= len(batch)
            replica.finished += len(batch) - len(again)
            self._retried += len(again)
            self._backlog.extendleft(reversed(again))
            if replica.graph.is_teardown and replica in self._replicas:
                self._replicas.remove(replica)
                self._lost += 1

    def _wait_until(self, holds: Any) -> None:
        with self._lock:
            self._waiters += 1
            try:
                self._is_quieter.wait_for(holds)
            finally:
                self._waiters -= 1

    def stats(self) -> PoolStats:
        with self._lock:
            return PoolStats(
                backlog=sum(not request.future.cancelled() for request in self._backlog),
                retried=self._retried,
                lost_replicas=self._lost,
                in_flight=tuple(replica.in_flight for replica in self._replicas),
                finished=tuple(replica.finished for replica in self._replicas),
            )

    def close(self, cancel_waiting: bool) -> None:
        with self._lock:
            self._is_closed = True
            waiting = [request for request in self._backlog if not request.has_started]
        for request in waiting if cancel_waiting else ():
            request.future.cancel()
        self._dispatch()
        self._wait_until(lambda: not self._backlog and not self._calls)
        with self._lock:
            replicas, self._replicas = self._replicas, []
        if self._timer is not None:
            self._timer.cancel()
        for replica in replicas:
            _dismiss(replica)


def _dismiss(replica: Replica) -> None:
    if replica.is_ours:
        replica.graph.teardown()


def _no_replica() -> NoReplicaError:
    return NoReplicaError("Every replica of the pool has died or was removed. Add one with add().")
