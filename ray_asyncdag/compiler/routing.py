"""Chooses the channel for each tensor edge and collective, and the groups that they run in."""

from dataclasses import dataclass, field

from ray_asyncdag.compiler.plan import DRIVER, Plan
from ray_asyncdag.compiler.tensor_plan import Channel, Collective, Group, Leg, Site, TensorHint


@dataclass(frozen=True)
class GivenCommunicator:
    # In rank order. None for an actor that is not in the graph.
    seats: tuple[int | None, ...]
    is_on_cpu: bool
    # Ray's own CPUCommunicator can only allreduce, and never notices a death, so gloo stands in.
    is_rays_cpu_communicator: bool


@dataclass(frozen=True)
class Setting:
    """The options, and the facts about the cluster, that routing depends on."""

    sites: dict[int, Site] = field(default_factory=dict)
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


class Router:
    def __init__(self, plan: Plan, setting: Setting) -> None:
        self._plan = plan
        self._setting = setting
        self._groups: dict[object, Group] = {}

    @property
    def groups(self) -> tuple[Group, ...]:
        return tuple(self._groups.values())

    def choose(self, hint: TensorHint, writer: int, readers: list[int]) -> Choice:
        """`readers` are either the driver alone, or actors."""
        if DRIVER in (writer, *readers):
            return Choice(Channel.HOST, "the driver is one end")
        if hint.transport == "shm":
            return Choice(Channel.HOST, "shared memory was asked for")
        if hint.transport == "ipc":
            return self._ipc([writer, *readers])
        if hint.transport == "auto":
            return self._choose_best(hint, writer, readers)
        choice = self._accelerated(hint.communicator, [writer, *readers], "NCCL was asked for")
        number = choice.communicator
        if number is not None and self._setting.communicators[number].is_on_cpu:
            return Choice(Channel.HOST, "a CPU communicator's edges use shared memory")
        return choice

    def _choose_best(self, hint: TensorHint, writer: int, readers: list[int]) -> Choice:
        setting, seats = self._setting, [writer, *readers]
        sites = [setting.sites[seat] for seat in seats]
        if hint.device == "cpu":
            return Choice(Channel.HOST, "the tensors are to land on the CPU")
        if setting.uses_gloo or any(site.gpu is None for site in sites):
            return Choice(Channel.HOST, "one end uses no GPU")
        gpus = {site.gpu for site in sites}
        has_own_way = setting.default_communicator is not None or setting.has_registered_class
        if len(gpus) > 1 and (has_own_way or not setting.may_create_groups):
            return self._accelerated(None, seats, "the ends have different GPUs")
        # Between GPUs, NCCL knows which paths are safe. Across host bridges, a copy can hang.
        if len(gpus) == 1:
            if problem := self._why_not_ipc(sites):
                return Choice(Channel.HOST, problem)
            return Choice(Channel.IPC, "the ends share one GPU")
        if len(gpus) < len(sites):
            return Choice(Channel.HOST, "some ends share a GPU, and some do not")
        if problem := next((site.nccl_problem for site in sites if site.nccl_problem), None):
            return Choice(Channel.HOST, f"one end cannot use NCCL: {problem}")
        return Choice(Channel.NCCL, "the ends have different GPUs")

    def _ipc(self, seats: list[int]) -> Choice:
        if self._setting.uses_gloo:
            return Choice(Channel.GLOO, 'tensor_backend is "gloo"')
        if problem := self._why_not_ipc([self._setting.sites[seat] for seat in seats]):
            raise ValueError(
                f"{self._names(seats)} cannot use CUDA IPC: {problem}. It needs GPUs on one host "
                'that reach each other, and cuda-bindings. Use transport="auto" instead.'
            )
        return Choice(Channel.IPC, "CUDA IPC was asked for")

    def _why_not_ipc(self, sites: list[Site]) -> str | None:
        if any(site.gpu is None for site in sites):
            return "one end uses no GPU"
        if len({site.host for site in sites}) > 1:
            return "the ends are on different hosts"
        for site in sites[1:]:
            if cause := self._setting.failed_ipc.get((sites[0].gpu, site.gpu)):
                return f"a trial over CUDA IPC failed: {cause}"
        return next((site.ipc_problem for site in sites if site.ipc_problem), None)

    def _accelerated(self, communicator: int | None, seats: list[int], reason: str) -> Choice:
        setting = self._setting
        number = setting.default_communicator if communicator is None else communicator
        if number is not None:
            given = setting.communicators[number]
            if None in given.seats or not set(seats) <= set(given.seats):
                raise ValueError(
                    f"The communicator does not fit {self._names(seats)}: it must include all "
                    "of the actors that use it, and all of its actors must be in the graph."
                )
            channel = Channel.GLOO if given.is_rays_cpu_communicator else Channel.COMMUNICATOR
            return Choice(channel, "it was given a communicator", number)
        if not setting.may_create_groups:
            raise ValueError(
                f"The tensors between {self._names(seats)} have no custom communicator, and "
                '_default_communicator is None. Name one, or pass _default_communicator="create".'
            )
        if setting.uses_gloo:
            return Choice(Channel.GLOO, 'tensor_backend is "gloo"')
        if setting.has_registered_class:
            return Choice(Channel.REGISTERED, reason)
        for seat in seats:
            site = setting.sites[seat]
            if problem := "it has no GPU" if site.gpu is None else site.nccl_problem:
                raise ValueError(
                    f"{self._names([seat])} cannot use NCCL: {problem}. Give each actor num_gpus "
                    'and a CUDA build of torch 2.7 or later, or compile with tensor_backend="gloo" '
                    "to run this graph on the CPU."
                )
        return Choice(Channel.NCCL, reason)

    def choose_for_collective(self, collective: Collective) -> tuple[Choice, Group]:
        seats = collective.seats
        choice = self._accelerated(collective.communicator, list(seats), "it is a collective")
        if choice.communicator is not None:
            members = self._setting.communicators[choice.communicator].seats
            if len(members) != len(seats):
                raise ValueError(
                    "The communicator must have the same set of actors as the collective: "
                    f"{self._names(list(seats))}."
                )
        return choice, self._group(choice, seats)

    def legs(self, choice: Choice, writer: int, readers: list[int], peers: list[int]) -> list[Leg]:
        """`peers` are all actors with a point-to-point edge: a registered class gets one group."""
        if choice.channel is Channel.IPC:
            return [Leg(self._group(choice, (writer, reader)).id, 0, (1,)) for reader in readers]
        members = peers if choice.channel is Channel.REGISTERED else sorted([writer, *readers])
        group = self._group(choice, tuple(members))
        return [Leg(group.id, group.seats.index(writer), tuple(map(group.seats.index, readers)))]

    def _group(self, choice: Choice, seats: tuple[int, ...]) -> Group:
        if choice.communicator is not None:
            given = self._setting.communicators[choice.communicator].seats
            seats = tuple(seat for seat in given if seat is not None)
        key = choice.channel, seats, choice.communicator
        return self._groups.setdefault(key, Group(len(self._groups), *key))

    def _names(self, seats: list[int]) -> str:
        return ", ".join(self._plan.seat_names[seat] for seat in seats)
