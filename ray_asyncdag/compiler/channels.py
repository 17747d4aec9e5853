"""Chooses the channel for each tensor edge and collective, and the groups that they run in."""

from dataclasses import dataclass, field

from ray_asyncdag.compiler.plan import DRIVER, Plan
from ray_asyncdag.compiler.tensor_plan import (
    ORDERED_ONLY,
    Channel,
    Collective,
    Group,
    Leg,
    Location,
    TensorHint,
)


@dataclass(frozen=True)
class GivenCommunicator:
    # In rank order. None for an actor that is not in the graph.
    processes: tuple[int | None, ...]
    is_on_cpu: bool
    # Ray's own CPUCommunicator can only allreduce, and never notices a death, so gloo stands in.
    is_rays_cpu_communicator: bool


@dataclass(frozen=True)
class ChannelFacts:
    """The options, and the facts about the cluster, that the choice depends on."""

    locations: dict[int, Location] = field(default_factory=dict)
    uses_gloo: bool = False
    communicators: tuple[GivenCommunicator, ...] = ()
    default_communicator: int | None = None
    may_create_groups: bool = True
    has_registered_class: bool = False
    overlaps: bool = False
    # Pairs of GPUs between which a trial transfer has failed, and why.
    failed_ipc: dict[tuple[str | None, str | None], str] = field(default_factory=dict)


@dataclass(frozen=True)
class Choice:
    channel: Channel
    reason: str
    communicator: int | None = None


class Chooser:
    def __init__(self, plan: Plan, facts: ChannelFacts) -> None:
        self._plan = plan
        self._facts = facts
        self._groups: dict[object, Group] = {}

    @property
    def groups(self) -> tuple[Group, ...]:
        return tuple(self._groups.values())

    def choose(self, hint: TensorHint, writer: int, readers: list[int]) -> Choice:
        """`readers` are either the driver alone, or actors."""
        if DRIVER in (writer, *readers):
            return Choice(Channel.MESSAGE, "the driver is one end")
        if hint.transport == "shm":
            return Choice(Channel.MESSAGE, "shared memory was asked for")
        if not self._plan.is_ordered or not self._plan.routers.keys().isdisjoint(
            [writer, *readers]
        ):
            if hint.transport == "auto":
                return Choice(Channel.MESSAGE, "other channels need one order for all actors")
            raise ValueError(
                f"The tensors from {self._names([writer])} to {self._names(readers)} cannot use "
                f"a device transport in an unordered graph or through `when`. {ORDERED_ONLY} "
                'Or else use transport="auto".'
            )
        if hint.transport == "ipc":
            return self._ipc([writer, *readers])
        if hint.transport == "auto":
            return self._choose_best(hint, writer, readers)
        choice = self._accelerated(hint.communicator, [writer, *readers], "NCCL was asked for")
        number = choice.communicator
        if number is not None and self._facts.communicators[number].is_on_cpu:
            return Choice(Channel.MESSAGE, "a CPU communicator's edges use shared memory")
        return choice

    def _choose_best(self, hint: TensorHint, writer: int, readers: list[int]) -> Choice:
        facts, processes = self._facts, [writer, *readers]
        locations = [facts.locations[process] for process in processes]
        if hint.device == "cpu":
            return Choice(Channel.MESSAGE, "the tensors are to land on the CPU")
        if facts.uses_gloo or any(location.gpu is None for location in locations):
            return Choice(Channel.MESSAGE, "one end uses no GPU")
        gpus = {location.gpu for location in locations}
        has_own_way = facts.default_communicator is not None or facts.has_registered_class
        if len(gpus) > 1 and (has_own_way or not facts.may_create_groups):
            return self._accelerated(None, processes, "the ends have different GPUs")
        # Between GPUs, NCCL knows which paths are safe. Across PCI bridges, a copy can hang.
        if len(gpus) == 1:
            if problem := self._why_not_ipc(locations):
                return Choice(Channel.MESSAGE, problem)
            return Choice(Channel.IPC, "the ends share one GPU")
        if len(gpus) < len(locations):
            return Choice(Channel.MESSAGE, "some ends share a GPU, and some do not")
        if problem := next(
            (location.nccl_problem for location in locations if location.nccl_problem), None
        ):
            return Choice(Channel.MESSAGE, f"one end cannot use NCCL: {problem}")
        return Choice(Channel.NCCL, "the ends have different GPUs")

    def _ipc(self, processes: list[int]) -> Choice:
        if self._facts.uses_gloo:
            return Choice(Channel.GLOO, 'tensor_backend is "gloo"')
        if problem := self._why_not_ipc([self._facts.locations[process] for process in processes]):
            raise ValueError(
                f"{self._names(processes)} cannot use CUDA IPC: {problem}. It needs GPUs on one "
                'host that reach each other, and cuda-bindings. Use transport="auto" instead.'
            )
        return Choice(Channel.IPC, "CUDA IPC was asked for")

    def _why_not_ipc(self, locations: list[Location]) -> str | None:
        if any(location.gpu is None for location in locations):
            return "one end uses no GPU"
        if len({location.host for location in locations}) > 1:
            return "the ends are on different hosts"
        for location in locations[1:]:
            if cause := self._facts.failed_ipc.get((locations[0].gpu, location.gpu)):
                return f"a trial over CUDA IPC failed: {cause}"
        return next((location.ipc_problem for location in locations if location.ipc_problem), None)

    def _accelerated(self, communicator: int | None, processes: list[int], reason: str) -> Choice:
        facts = self._facts
        number = facts.default_communicator if communicator is None else communicator
        if number is not None:
            given = facts.communicators[number]
            if None in given.processes or not set(processes) <= set(given.processes):
                raise ValueError(
                    f"The communicator does not fit {self._names(processes)}: it must include all "
                    "of the actors that use it, and all of its actors must be in the graph."
                )
            channel = Channel.GLOO if given.is_rays_cpu_communicator else Channel.COMMUNICATOR
            return Choice(channel, "it was given a communicator", number)
        if not facts.may_create_groups:
            raise ValueError(
                f"The tensors between {self._names(processes)} have no custom communicator, and "
                '_default_communicator is None. Name one, or pass _default_communicator="create".'
            )
        if facts.uses_gloo:
            return Choice(Channel.GLOO, 'tensor_backend is "gloo"')
        if facts.has_registered_class:
            return Choice(Channel.REGISTERED, reason)
        for process in processes:
            location = facts.locations[process]
            if problem := "it has no GPU" if location.gpu is None else location.nccl_problem:
                raise ValueError(
                    f"{self._names([process])} cannot use NCCL: {problem}. Give each actor "
                    "num_gpus and a CUDA build of torch 2.7 or later, or compile with "
                    'tensor_backend="gloo" to run this graph on the CPU.'
                )
        return Choice(Channel.NCCL, reason)

    def choose_for_collective(self, collective: Collective) -> tuple[Choice, Group]:
        processes = collective.processes
        if not self._plan.is_ordered:
            names = self._names(list(processes))
            raise ValueError(
                f"The {collective.kind} of {names} is in an unordered graph. {ORDERED_ONLY}"
            )
        choice = self._accelerated(collective.communicator, list(processes), "it is a collective")
        if choice.communicator is not None:
            members = self._facts.communicators[choice.communicator].processes
            if len(members) != len(processes):
                raise ValueError(
                    "The communicator must have the same set of actors as the collective: "
                    f"{self._names(list(processes))}."
                )
        return choice, self._group(choice, processes)

    def legs(self, choice: Choice, writer: int, readers: list[int], peers: list[int]) -> list[Leg]:
        """`peers` are all actors with a point-to-point edge: a registered class gets one group."""
        if choice.channel is Channel.IPC:
            return [Leg(self._group(choice, (writer, reader)).id, 0, (1,)) for reader in readers]
        members = peers if choice.channel is Channel.REGISTERED else sorted([writer, *readers])
        group = self._group(choice, tuple(members))
        return [
            Leg(group.id, group.processes.index(writer), tuple(map(group.processes.index, readers)))
        ]

    def _group(self, choice: Choice, processes: tuple[int, ...]) -> Group:
        if choice.communicator is not None:
            given = self._facts.communicators[choice.communicator].processes
            processes = tuple(process for process in given if process is not None)
        key = choice.channel, processes, choice.communicator
        return self._groups.setdefault(key, Group(len(self._groups), *key))

    def _names(self, processes: list[int]) -> str:
        return ", ".join(self._plan.names[process] for process in processes)
