"""The parts of a Plan that move tensors: what was asked for, what was chosen, and the steps."""

import enum
from dataclasses import dataclass
from typing import Literal

ORDERED_ONLY = (
    "It needs one order for all actors. Compile that part as an ordered graph of its own, and "
    "replicate that graph with ReplicaPool."
)


class Channel(enum.StrEnum):
    MESSAGE = "host memory"
    NCCL = "NCCL"
    IPC = "CUDA IPC"
    GLOO = "gloo"
    COMMUNICATOR = "the given communicator"
    REGISTERED = "the registered communicator class"


@dataclass(frozen=True)
class TensorHint:
    """The arguments of `with_tensor_transport`. A communicator is a number in the Bindings."""

    transport: Literal["auto", "accelerator", "ipc", "shm"]
    communicator: int | None = None
    device: Literal["default", "cpu", "cuda"] = "default"
    static_shape: bool = False
    direct_return: bool = False


@dataclass(frozen=True)
class Location:
    """What the compiler needs to know of an actor's process."""

    host: str
    gpu: str | None = None
    # Why NCCL or CUDA IPC cannot be used there, or None if it can.
    nccl_problem: str | None = None
    ipc_problem: str | None = None
    # How many calls the actor runs at once, or None for a plain actor.
    concurrency: int | None = None


@dataclass(frozen=True)
class Group:
    """Actors joined by one transport, in rank order. Rank 0 is the writer for CUDA IPC."""

    id: int
    channel: Channel
    processes: tuple[int, ...]
    communicator: int | None = None


@dataclass(frozen=True)
class Route:
    """How the tensors of one value reach some of its readers, and why."""

    source: str
    readers: tuple[int, ...]
    channel: Channel
    reason: str


@dataclass(frozen=True)
class Leg:
    """One writer's transfer to one or more readers, as ranks of a group."""

    group: int
    writer: int
    readers: tuple[int, ...]


@dataclass(frozen=True)
class Collective:
    id: int
    kind: Literal["allreduce", "allgather", "reducescatter"]
    op: str
    processes: tuple[int, ...]
    communicator: int | None


@dataclass(frozen=True)
class Announce:
    """value -> the tensors' descriptions, the rest of the value, and the buffers to transmit."""

    group: int
    hint: TensorHint


@dataclass(frozen=True)
class Ready:
    """descriptions -> None, which tells the other ends that this one is about to take part."""


@dataclass(frozen=True)
class Transmit:
    """buffers, each Ready -> None, or a correction if a call may have changed them in transit."""

    transfer: int
    legs: tuple[Leg, ...]


@dataclass(frozen=True)
class Receive:
    """descriptions, each Ready -> tensors, perhaps still on their way."""

    transfer: int
    leg: Leg


@dataclass(frozen=True)
class Assemble:
    """The rest of the value, the tensors, and their correction -> the value, for one step."""

    # Otherwise it copies the tensors, which a later step of the actor will get too.
    is_last: bool


@dataclass(frozen=True)
class Vote:
    """tensors -> a ballot for the other ranks, and the buffers for the collective."""

    group: int
    rank: int
    collective: Collective


@dataclass(frozen=True)
class Reduce:
    """buffers and every rank's ballot -> the collective's result."""

    transfer: int
    group: int
    collective: Collective


# A Collective stands in a step only until it is lowered to a Vote and a Reduce.
Action = Collective | Announce | Ready | Transmit | Receive | Assemble | Vote | Reduce
