"""A pool's requests, and the calls that carry them to a replica."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag.api.graph import CompiledDAG
from ray_asyncdag.base.futures import Future
from ray_asyncdag.driver.live.result import Result

_IMMUTABLE = {type(None), bool, int, float, str, bytes}

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(slots=True, eq=False)
class Request:
    # Or a Captured that holds them.
    arguments: Any
    future: Any
    # Whether it belongs to a `map` whose caller has results still to read.
    is_ahead: Callable[[], bool] = bool
    arrival: float = field(default_factory=time.monotonic)
    has_started: bool = False
    goes_alone: bool = False
    retries: int = 0

    def capture(self) -> None:
        """For a request that may be sent after the caller has gone on to change its arguments."""
        args, kwargs = self.arguments
        if kwargs or len(args) > 1:
            self.arguments = _native.capture(self.arguments)
        elif args and type(args[0]) not in _IMMUTABLE:
            self.arguments = (_native.capture(args[0]),), {}


@dataclass(eq=False)
class Replica:
    given: Any
    graph: CompiledDAG
    # A graph that the pool compiled takes all the arguments as one value.
    is_ours: bool
    calls: set["Call"] = field(default_factory=set)
    finished: int = 0
    last_used: int = 0
    is_drained: Future[None] = field(default_factory=Future)

    def is_ready(self) -> bool:
        """False while it restarts, or others fill its graph. Sending to an ended one shows that."""
        return bool(self.graph.live.driver.room or self.graph.is_teardown)

    def has_spare_memory(self) -> bool:
        memory = self.graph.live.session.memory
        return (
            memory is None
            or 2 * memory.leased_bytes < memory.limit - memory.committed_by_other_graphs
        )

    def dismiss(self) -> None:
        if self.is_ours:
            self.graph.teardown()


class Call:
    """One execution on one replica."""

    __slots__ = ("batch", "is_watched", "replica", "result")

    replica: Replica

    def __init__(self, batch: list[Request]) -> None:
        self.batch = batch
        self.result: Result | None = None
        self.is_watched = False

    def arguments(self, is_batch: bool) -> Arguments:
        given = self.batch[0].arguments
        if is_batch:
            given = ([request.arguments[0][0] for request in self.batch],), {}
        if self.replica.is_ours:
            return (given,), {}
        return given.decode() if isinstance(given, _native.Captured) else given  # type: ignore[no-any-return]

    def start(self, execution: _native.Execution) -> None:
        graph = self.replica.graph
        self.result = Result(graph, execution, graph.live.whole_result)

    def outcome(self, is_batch: bool) -> tuple[list[Any], Exception | None]:
        """A result for each request, or the error of them all."""
        assert self.result is not None
        try:
            value = self.result.value()
            return _rows(value, len(self.batch)) if is_batch else [value], None
        except Exception as error:
            return [], error


def _rows(result: Any, count: int) -> list[Any]:
    """By position: `[]` takes a label for pandas, and a column for an Arrow table."""
    is_indexed = hasattr(result, "__getitem__") and not isinstance(result, str | bytes | Mapping)
    if not is_indexed or len(result) != count:
        raise ValueError(
            f"A replica was given a batch of {count} requests, and must return a list of "
            f"{count} results, not this {type(result).__name__}."
        )
    if hasattr(type(result), "num_columns") and hasattr(result, "to_pylist"):
        return list(result.to_pylist())
    rows = getattr(result, "iloc", result)
    return [rows[position] for position in range(count)]
