"""How logs, metrics and traces refer to a graph and its executions."""

import uuid
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Identity:
    """The user's name for a graph may be shared. Its id never is."""

    name: str | None
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __str__(self) -> str:
        return self.name or self.id


@dataclass(frozen=True)
class ExecutionId:
    """What `current_execution()` returns. Its `str` is short enough for every line of a log."""

    graph_id: str
    graph_name: str | None
    # A batch has one for each of its executions. A ref shows the same number as `index`.
    indexes: tuple[int, ...]

    def __str__(self) -> str:
        indexes = ",".join(map(str, self.indexes))
        return f"{self.graph_name or 'graph'}-{self.graph_id[:8]}:{indexes}"
