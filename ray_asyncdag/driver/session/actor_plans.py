"""Cuts a Plan into the parts that its actors are sent."""

from collections import defaultdict

from ray_asyncdag._ray import compiled_graph
from ray_asyncdag.compiler.plan import Bindings, Constant, Edge, Plan
from ray_asyncdag.compiler.tensor_plan import Channel, Group, Leg, Reduce, Transmit
from ray_asyncdag.driver.options import Options
from ray_asyncdag.protocol.actor_plan import ActorPlan, TensorGroupPlan
from ray_asyncdag.protocol.topology import Topology


def _tensor_group_plans(
    plan: Plan, bindings: Bindings, options: Options
) -> dict[int, TensorGroupPlan]:
    legs: dict[int, dict[Leg, None]] = defaultdict(dict)
    for step in plan.steps:
        for leg in step.action.legs if isinstance(step.action, Transmit) else ():
            legs[leg.group][leg] = None
    reducing = {step.action.group for step in plan.steps if isinstance(step.action, Reduce)}
    groups: dict[int, list[Group]] = defaultdict(list)
    for group in plan.groups:
        for process in group.processes:
            groups[process].append(group)
    return {
        process: TensorGroupPlan(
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
            registered=compiled_graph.registered_context(),
            handles={
                peer: bindings.actors[peer]
                for group in own
                if group.channel is Channel.REGISTERED
                for peer in group.processes
            },
        )
        for process, own in groups.items()
    }


def actor_plans(
    plan: Plan, bindings: Bindings, topology: Topology, options: Options
) -> dict[int, ActorPlan]:
    tensors = _tensor_group_plans(plan, bindings, options)
    incoming: dict[int, list[Edge]] = defaultdict(list)
    outgoing: dict[int, list[Edge]] = defaultdict(list)
    for edge in plan.edges:
        outgoing[edge.writer].append(edge)
        for reader in edge.readers:
            incoming[reader].append(edge)
    return {
        process: ActorPlan(
            process=process,
            name=plan.names[process],
            steps=steps,
            incoming=incoming[process],
            outgoing=outgoing[process],
            tensors=tensors.get(process),
            outboxes=[topology.outbox(edge) for edge in outgoing[process]],
            alarm=topology.alarm(process),
            bells=topology.bells_of(process),
            constants={
                value: bindings.constants[value.index]
                for step in steps
                for value in step.passed_values()
                if isinstance(value, Constant)
            },
        )
        for process, steps in plan.steps_by_process().items()
    }
