"""What an actor is sent when it joins a session: its part of the Plan, and how to connect."""

from dataclasses import dataclass
from typing import Any

from ray_asyncdag.base.identity import Identity
from ray_asyncdag.compiler.plan import Constant, Edge, Step
from ray_asyncdag.compiler.tensor_plan import Group, Leg
from ray_asyncdag.protocol.topology import Spec
from ray_asyncdag.transport import network, shared_memory


@dataclass(frozen=True)
class TensorGroupPlan:
    groups: list[Group]
    # For each group, the distinct transfers that it carries; and the groups with collectives.
    legs: dict[int, list[Leg]]
    reducing: set[int]
    overlaps: bool
    restarts: bool
    communicators: dict[int, Any]
    # The arguments of `register_accelerator_context`, and the handles that its class is given.
    registered: Any
    handles: dict[int, Any]


@dataclass(frozen=True)
class StreamRings:
    """For one step: each stream's ring and the way back for its credit, and its readers' credit."""

    inputs: list[tuple[int, Spec]]
    credits: list[int]
    receipt: Spec | None = None


@dataclass(frozen=True)
class ActorPlan:
    process: int
    name: str
    steps: list[Step]
    incoming: list[Edge]
    outgoing: list[Edge]
    # The rings of `incoming`, and the specs of `outgoing`.
    inboxes: list[int]
    outboxes: list[Spec]
    # By step. `incoming` has no streams.
    streams: dict[int, StreamRings]
    # Empty for a replica.
    alarm: list[Spec]
    is_ordered: bool
    bells: list[int]
    constants: dict[Constant, object]
    tensors: TensorGroupPlan | None


@dataclass(frozen=True)
class JoinRequest:
    session_id: str
    identity: Identity
    address: shared_memory.Address
    shape: Spec
    first_execution: int
    stops_on_error: bool
    compiling_process: int | None
    # For an actor on another host than the driver's: where to call it, and under which name.
    call_back: tuple[network.Endpoint, int, network.Settings] | None
