"""A pool's state: its replicas, its backlog and the calls that are under way.

Whoever submits or waits moves it on, under the lock. Ctrl-C may cut that short at any line, so
every change is made in an order that the next `tend` can finish or undo.
"""

import itertools
from collections import deque
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag.base.batches import PLAIN_ACTORS_CALLS, Balancing
from ray_asyncdag.base.locks import Lock
from ray_asyncdag.errors import BacklogFullError, NoReplicaError
from ray_asyncdag.observe.stats import PoolStats, latency_fields
from ray_asyncdag.pool.requests import Call, Replica, Request

# Nothing tells the pool when a replica has restarted, or has room in its graph again.
_READY_CHECK_SECONDS = 0.005


class Dispatcher:
    def __init__(self, balancing: Balancing, max_backlog: int | None) -> None:
        self.lock = Lock()
        self.backlog = _native.Balancer(balancing.batch_size or 1, balancing.batch_wait_nanoseconds)
        self.replicas: dict[int, Replica] = {}
        # These also include the replicas that get no more requests, but still have some.
        self.all_replicas: list[Replica] = []
        # The callbacks of the requests that have any, and those of them that have finished.
        self.listened: dict[Request, list[Callable[[Any], object]]] = {}
        self.to_tell: deque[Request] = deque()
        self.is_closed = False
        self._in_flight = balancing.in_flight
        self._batch_size, self._retries = balancing.batch_size, balancing.retries
        self._max_backlog = max_backlog
        self.requests_for_each = (self._in_flight or PLAIN_ACTORS_CALLS) * (self._batch_size or 1)
        self._numbers = itertools.count()
        self._requests = self._errors = self._rejected = self._retried = self._lost = 0
        self._latencies = _native.Latencies()

    def add(self, replica: Replica) -> None:
        with self.lock:
            if self.is_closed:
                raise ValueError("The pool is closed.")
            if any(known.given == replica.given for known in self.replicas.values()):
                raise ValueError("That replica is in the pool already.")
            if self._batch_size and replica.streams:
                raise ValueError(
                    "Replicas that stream cannot take batches. Leave max_batch_size out."
                )
            replica.number = next(self._numbers)
            # A stream that nobody reads must not keep others from its replica.
            default = replica.live.session.window if replica.streams else PLAIN_ACTORS_CALLS
            replica.most_calls = self._in_flight or default
            self.all_replicas = [*self.all_replicas, replica]
            self.backlog.add(replica.number, replica.most_calls)
            self.replicas[replica.number] = replica

    def take_out(self, given: Any) -> Replica:
        with self.lock:
            for replica in self.replicas.values():
                if replica.given == given:
                    return self.replicas.pop(replica.number)
        raise ValueError("That replica is not in the pool. It may have died.")

    def forget_replicas(self) -> None:
        self.replicas, self.all_replicas = {}, []

    def is_busy(self) -> bool:
        with self.lock:
            return bool(
                self.backlog or self.listened or any(each.calls for each in self.all_replicas)
            )

    def submit(self, request: Request, counts_as_backlog: bool) -> None:
        args, kwargs = request.arguments
        if self._batch_size and (len(args) != 1 or kwargs):
            raise TypeError("With max_batch_size, a request must be exactly one positional value.")
        with self.lock:
            self._requests += 1
            # Tending only frees places, so it can wait if there is a good one already.
            if self._send_now(request, must_be_idle=counts_as_backlog):
                return
            self.tend()
            self._check_open()
            if not self.replicas:
                self._errors += 1
                raise _no_replica()
            if self._send_now(request, must_be_idle=False):
                return
        try:
            request.capture()
        except Exception as error:
            with self.lock:
                self.fail(request, error)
            return
        request.retries_left = self._retries
        with self.lock:
            self._check_open()
            if counts_as_backlog and self._max_backlog is not None:
                self._check_backlog(self._max_backlog)
            self.backlog.push(request)
            self._dispatch()

    def _check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("This pool is closed. Make a new one.")

    def _send_now(self, request: Request, must_be_idle: bool) -> bool:
        """The arguments are not captured, so nothing may be left to send them later."""
        if self._batch_size or self._retries or self.backlog or self.is_closed:
            return False
        number = self.backlog.least_busy(self._is_ready)
        if number is None or (must_be_idle and self.replicas[number].calls):
            return False
        if (call := self._send(self.replicas[number], [request])).result is not None:
            return True
        if request.error is None:
            self._release(call)
        return not request.is_waiting()

    def _is_ready(self, number: int) -> bool:
        """Not while it restarts, or others fill its graph."""
        return number in self.replicas and self.replicas[number].live.driver.room > 0

    def _check_backlog(self, limit: int) -> None:
        # Requests that wait only for their batch to fill are no sign of overload.
        ready = [each for number, each in self.replicas.items() if self._is_ready(number)]
        free = sum(replica.most_calls - len(replica.calls) for replica in ready)
        room = limit + free * (self._batch_size or 1)
        if len(self.backlog) >= room:
            self.backlog.keep_only(Request.is_waiting)
        if len(self.backlog) >= room:
            self._rejected += 1
            raise BacklogFullError(
                f"All replicas are busy and {limit} requests are waiting, which is max_backlog. "
                "Try again later, or add replicas."
            )

    def tend(self) -> None:
        """Call with the lock. Frees the places of finished calls, and fills them."""
        for replica in self.all_replicas:
            for call in replica.calls:
                if (result := call.result) is not None:
                    if result.execution.is_done(result.output):
                        self._release(call)
                elif not call.waits_for_memory and not call.take_answer():
                    # Ctrl-C came before its submit.
                    self._release(call)
            if replica.number not in self.replicas or replica.is_gone():
                self._let_go(replica)
        if self.backlog:
            self._dispatch()

    def seconds_until_due(self) -> float:
        """After this long, `tend` may have work although no call has finished."""
        due = self.backlog.seconds_until_due() if self.backlog else 0
        return min(due, _READY_CHECK_SECONDS) if due > 0 else _READY_CHECK_SECONDS

    def _let_go(self, replica: Replica) -> None:
        self._lost += self.replicas.pop(replica.number, None) is not None
        self.backlog.remove(replica.number)
        if not replica.calls:
            self.all_replicas = [each for each in self.all_replicas if each is not replica]

    def _dispatch(self) -> None:
        backlog = self.backlog
        while backlog:
            number = backlog.least_busy(self._is_ready)
            if number is None and self.replicas:
                return
            peeked = backlog.peek_batch(Request.is_waiting)
            if number is None:
                for request in peeked:
                    self.fail(request, _no_replica())
            elif peeked:
                if not (self.is_closed or backlog.seconds_until_due() <= 0):
                    return
                # A repair after Ctrl-C may have queued a request twice.
                batch = peeked[:1] if peeked[0].goes_alone else list(dict.fromkeys(peeked))
                call = self._send(self.replicas[number], batch)
                if call.answers == [0]:
                    self._release(call)
                    return
                call.waits_for_memory = call.result is None and bool(call.answers)

    def _send(self, replica: Replica, batch: list[Request]) -> Call:
        call = Call(replica, batch, self._batch_size is not None)
        replica.calls = [*replica.calls, call]
        self.backlog.set_calls(replica.number, len(replica.calls))
        for request in batch:
            request.call = call
        try:
            call.submit()
        except Exception as error:
            self.refuse(call, error)
        else:
            self.start(call)
        return call

    def start(self, call: Call) -> None:
        if call.take_answer():
            for request in call.batch:
                request.was_sent = True
                request.tell_of_change()

    def refuse(self, call: Call, error: Exception) -> None:
        """None of its requests has run, so they can be sent again whatever the limit on retries."""
        if call.replica.graph.is_teardown:
            self._retried += len(call.batch)
        elif len(call.batch) == 1:
            self.fail(call.batch[0], error)
        else:
            # Each goes by itself, so that only the one that is at fault fails.
            for request in call.batch:
                request.goes_alone = True
        self._release(call)

    def fail(self, request: Request, error: BaseException) -> None:
        if request in self.listened:
            self.to_tell.append(request)
        request.error = error
        self._errors += not request.is_cancelled()
        request.tell_of_change()

    def _release(self, call: Call) -> None:
        """Requests that did not run, or are to run again, go back to the front of the backlog."""
        replica, has_run = call.replica, call.result is not None
        for request in reversed(call.batch):
            if request.call is not call:
                continue
            if (has_run and not request.retries_left) or request.done():
                replica.finished += 1
                self._latencies.add(request.began, monotonic_ns())
                self._errors += call.result is not None and call.result.execution.has_failed
                if request in self.listened:
                    self.to_tell.append(request)
                continue
            if request.is_captured:
                self.backlog.push_again(request)
            self._retried += has_run
            request.call, request.retries_left = None, request.retries_left - has_run
        others = replica.calls.copy()
        if call in others:
            others.remove(call)
        self.backlog.set_calls(replica.number, len(others))
        replica.calls, call.batch = others, []

    def stats(self, name: str) -> PoolStats:
        with self.lock:
            replicas = self.replicas.values()
            return PoolStats(
                name=name,
                requests=self._requests,
                errors=self._errors,
                rejected=self._rejected,
                **latency_fields(self._latencies.summary()),
                backlog=len({*filter(Request.is_waiting, self.backlog.waiting())}),
                retried=self._retried,
                lost_replicas=self._lost,
                in_flight=tuple(sum(len(call.batch) for call in each.calls) for each in replicas),
                finished=tuple(replica.finished for replica in replicas),
            )


def _no_replica() -> NoReplicaError:
    return NoReplicaError("Every replica of the pool has died or was removed. Add one with add().")
