"""The part of a Plan that one actor is sent."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray_asyncdag._ray import accelerators
from ray_asyncdag.compiler.plan import Bindings, Constant, Edge, Plan, Step
from ray_asyncdag.compiler.tensor_plan import Channel, Group, Leg, Reduce, Transmit
from ray_asyncdag.runtime.specs import OutboxSpec
from ray_asyncdag.runtime.topology import Topology

if TYPE_CHECKING:
    # It imports ray.dag, which would slow an actor's first compile.
    from ray_asyncdag.runtime.options import Options


@dataclass(frozen=True)
class TensorShare:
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
class Share:
    seat: int
    name: str
    steps: list[Step]
    incoming: list[Edge]
    outgoing: list[Edge]
    outboxes: list[OutboxSpec]
    alarm: OutboxSpec
    bells: list[int]
    constants: dict[Constant, object]
    tensors: TensorShare | None


def _tensor_shares(plan: Plan, bindings: Bindings, options: "Options") -> dict[int, TensorShare]:
    legs: dict[int, dict[Leg, None]] = defaultdict(dict)
    for step in plan.steps:
        for leg in step.action.legs if isinstance(step.action, Transmit) else ():
            legs[leg.group][leg] = None
    reducing = {step.action.group for step in plan.steps if isinstance(step.action, Reduce)}
    groups: dict[int, list[Group]] = defaultdict(list)
    for group in plan.groups:
        for seat in group.seats:
            groups[seat].append(group)
    return {
        seat: TensorShare(
            groups=own,
            legs={group.id: list(legs[group.id]) for group in own},
            reducing={group.id for group in own} & reducing,
            overlaps=options.overlap_gpu_communication,
            restarts=options.restart,
            communicators={
                group.communicator: bindings.communicators[group.communicator]
                for group in own
                if group.communicator is not None and group.channel is Channel.COMMUNICATOR
            },
            registered=accelerators.registered_context(),
            handles={
                peer: bindings.actors[peer]
                for group in own
                if group.channel is Channel.REGISTERED
                for peer in group.seats
            },
        )
        for seat, own in groups.items()
    }


def shares_of(
    plan: Plan, bindings: Bindings, topology: Topology, options: "Options"
) -> dict[int, Share]:
    tensors = _tensor_shares(plan, bindings, options)
    incoming: dict[int, list[Edge]] = defaultdict(list)
    outgoing: dict[int, list[Edge]] = defaultdict(list)
    for edge in plan.edges:
        outgoing[edge.writer].append(edge)
        for reader in edge.readers:
            incoming[reader].append(edge)
    return {
        seat: Share(
            seat=seat,
            name=plan.seat_names[seat],
            steps=steps,
            incoming=incoming[seat],
            outgoing=outgoing[seat],
            tensors=tensors.get(seat),
            outboxes=[topology.outbox(edge) for edge in outgoing[seat]],
            alarm=topology.alarm(seat),
            bells=topology.bells_of(seat),
            constants={
                value: bindings.constants[value.index]
                for step in steps
                for value in step.passed_values()
                if isinstance(value, Constant)
            },
        )
        for seat, steps in plan.steps_by_seat().items()
    }
