"""Our own versions of the names that go with Ray's Compiled Graph."""

import dataclasses
import enum
import functools
import os
from typing import Any

from ray.exceptions import RaySystemError


class CompiledDAGRef:
    """`ray.get` takes its instances, and calls their `get`."""


class CompiledDAGFuture:
    pass


class RayChannelError(RaySystemError):
    """A graph cannot carry a value."""


class RayChannelTimeoutError(RayChannelError, TimeoutError):
    """A wait for a result, or for room, has timed out."""


class RayCgraphCapacityExceeded(RaySystemError):
    """A graph has as many unread results as its options allow."""


class ReduceOp(enum.Enum):
    SUM, PRODUCT, MAX, MIN, AVG = range(5)


def _setting(name: str, default: Any) -> Any:
    def read() -> Any:
        if (text := os.environ.get(f"RAY_CGRAPH_{name}")) is None:
            return default
        return text.lower() in ("1", "true") if default is False else type(default)(text)

    return dataclasses.field(default_factory=read)


@dataclasses.dataclass
class DAGContext:
    """Defaults for all graphs. Each field starts out as its `RAY_CGRAPH_` variable."""

    submit_timeout: int = _setting("submit_timeout", 10)
    get_timeout: int = _setting("get_timeout", 10)
    teardown_timeout: int = _setting("teardown_timeout", 30)
    read_iteration_timeout: float = _setting("read_iteration_timeout_s", 0.1)
    buffer_size_bytes: int = _setting("buffer_size_bytes", 1_000_000)
    max_inflight_executions: int = _setting("max_inflight_executions", 10)
    max_buffered_results: int = _setting("max_buffered_results", 1000)
    overlap_gpu_communication: bool = _setting("overlap_gpu_communication", False)

    @staticmethod
    @functools.cache
    def get_current() -> "DAGContext":
        return DAGContext()


class Communicator:
    """The base of a user's tensor transport. docs/tensors.md lists the methods that it needs."""

    def get_actor_handles(self) -> list[Any]:
        raise NotImplementedError

    def get_world_size(self) -> int:
        return len(self.get_actor_handles())


class CPUCommunicator(Communicator):
    """Only names the ranks of a group, whose tensors then travel over gloo."""

    def __init__(self, world_size: int, actor_handles: list[Any]) -> None:
        self._world_size, self._handles = world_size, actor_handles

    def get_actor_handles(self) -> list[Any]:
        return self._handles

    def get_world_size(self) -> int:
        return self._world_size

    def get_rank(self, actor: Any) -> int:
        return self._handles.index(actor)

    def get_transport_name(self) -> str:
        return "cpu"


# The arguments of the latest call of register_accelerator_context.
registered: tuple[str, type] | None = None


def register_accelerator_context(torch_module_name: str, communicator_cls: type) -> None:
    global registered
    registered = torch_module_name, communicator_cls
