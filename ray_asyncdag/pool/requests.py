"""A pool's requests, its replicas, and the calls that carry the former to the latter."""

import concurrent.futures
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import ActorDiedError

from ray_asyncdag import _native
from ray_asyncdag._ray import actors
from ray_asyncdag.api.graph import CompiledDAG
from ray_asyncdag.base import tracing
from ray_asyncdag.base.batches import rows_of
from ray_asyncdag.driver.live.lifecycle import State
from ray_asyncdag.driver.live.result import Outcome, Result
from ray_asyncdag.errors import GraphClosedError

_RUNNING = State.RUNNING
_IMMUTABLE = {type(None), bool, int, float, str, bytes}

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Request:
    # The call that it is a part of. It has none while it waits in the backlog.
    call: "Call | None" = None
    # Set if it has ended without a call.
    error: BaseException | None = None
    is_captured = was_sent = goes_alone = False
    retries_left, kind = 0, _native.PLAIN
    # Called when it gets a call or an error, which may be more than once.
    on_change: Callable[[], None] | None = None
    # Its args and kwargs, or a Captured that holds them.
    arguments: Any
    began: int
    trace: tracing.Carrier = None

    def capture(self) -> None:
        """For a request that may be sent after the caller has gone on to change its arguments."""
        args, kwargs = self.arguments
        if kwargs or len(args) > 1:
            self.arguments = _native.capture(self.arguments)
        elif args and type(args[0]) not in _IMMUTABLE:
            self.arguments = (_native.capture(args[0]),), {}
        self.trace, self.is_captured = tracing.current(), True

    def is_waiting(self) -> bool:
        return self.call is None and self.error is None

    def is_cancelled(self) -> bool:
        return isinstance(self.error, concurrent.futures.CancelledError)

    def done(self) -> bool:
        if (call := self.call) is None or (result := call.result) is None:
            return self.error is not None
        is_done = result.execution.is_done(result.output)
        return is_done and not (self.retries_left and call.was_lost())

    def outcome(self) -> Outcome:
        if self.error is not None:
            return None, self.error
        assert self.call is not None
        return self.call.outcome_of(self)

    def tell_of_change(self) -> None:
        if self.on_change is not None:
            self.on_change()


@dataclass(eq=False)
class Replica:
    given: Any
    graph: CompiledDAG
    # A graph that the pool compiled takes all the arguments as one value.
    is_ours: bool
    number: int = 0
    most_calls: int = 0
    calls: list["Call"] = field(default_factory=list)
    finished: int = 0

    def __post_init__(self) -> None:
        self.live = self.graph.live
        plan = self.live.session.plan
        self.streams = any(plan.origin_of(value) is not None for value in plan.outputs)

    def is_gone(self) -> bool:
        """Ray may know that an actor is dead for good a moment before its graph has given up."""
        if (life := self.live.life).state is _RUNNING:
            return False
        return life.cause is not None or (self.is_ours and actors.is_dead(self.given))

    def has_spare_memory(self) -> bool:
        memory = self.live.session.memory
        return (
            memory is None
            or 2 * memory.leased_bytes < memory.limit - memory.committed_by_other_graphs
        )

    def dismiss(self) -> None:
        if self.is_ours:
            self.graph.teardown()


class Call:
    """One execution on one replica. Its value is decoded by whoever first asks for it."""

    result: Result | None = None
    waits_for_memory = is_watched = False

    def __init__(self, replica: Replica, batch: list[Request], is_batch: bool) -> None:
        self.replica, self._is_batch, self.kind = replica, is_batch, batch[0].kind
        # Emptied once the call is over, since its requests refer to it.
        self.batch = batch
        if is_batch:
            self._ids = list(map(id, batch))
            self._outcomes: dict[int, Outcome] = {}
        # What the driver answered to the submit: an execution, or a number if it had no room.
        self.answers: list[Any] = []

    def arguments(self) -> Arguments:
        given = self.batch[0].arguments
        if self._is_batch:
            given = ([request.arguments[0][0] for request in self.batch],), {}
        if self.replica.is_ours:
            return (given,), {}
        return given.decode() if isinstance(given, _native.Captured) else given  # type: ignore[no-any-return]

    def in_its_traces(self) -> AbstractContextManager[None]:
        if not self.batch[0].is_captured:
            return tracing.sending(tracing.current())
        return tracing.sending([request.trace for request in self.batch])

    def submit(self) -> None:
        if self.replica.live.options.trace:
            with self.in_its_traces():
                return self._submit()
        return self._submit()

    def _submit(self) -> None:
        args, kwargs = self.arguments()
        # No Python runs between the submit and the list, so Ctrl-C cannot lose an execution.
        self.answers.extend(map(self.replica.live.driver.submit, (args,), (kwargs,), (self.kind,)))

    def take_answer(self) -> bool:
        """Whether it is running."""
        if self.answers and not isinstance(execution := self.answers[-1], int):
            self.result = Result(self.replica.graph, execution, self.replica.live.whole_result)
        return self.result is not None

    def was_lost(self) -> bool:
        """For one that is done: whether its replica ended, as opposed to its method failing."""
        assert self.result is not None
        failure = self.result.execution.failure(self.result.output)
        return isinstance(failure, ActorDiedError | GraphClosedError)

    def outcome_of(self, request: Request) -> Outcome:
        assert self.result is not None
        if not self._is_batch:
            return self.result.outcome()
        if id(request) not in self._outcomes:
            for each, outcome in zip(self._ids, self._read_batch(self.result), strict=True):
                self._outcomes.setdefault(each, outcome)
        return self._outcomes[id(request)]

    def _read_batch(self, result: Result) -> list[Outcome]:
        try:
            rows = rows_of("A replica", result.value(), len(self._ids))
        except Exception as error:
            return [(None, error)] * len(self._ids)
        return [(None, row) if isinstance(row, Exception) else (row, None) for row in rows]
