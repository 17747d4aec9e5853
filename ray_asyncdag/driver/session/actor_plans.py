"""Cuts a Plan into the parts that its actors are sent."""

from collections import defaultdict
from dataclasses import replace

from ray_asyncdag._ray import compiled_graph
from ray_asyncdag.compiler.plan import Bindings, Constant, Edge, Plan, Receipt, Step
from ray_asyncdag.compiler.stages import Replica
from ray_asyncdag.compiler.tensor_plan import Channel, Group, Leg, Reduce, Transmit
from ray_asyncdag.driver.options import Options
from ray_asyncdag.protocol.actor_plan import ActorPlan, StreamRings, TensorGroupPlan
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
        if not isinstance(edge.value, Receipt):
            outgoing[edge.writer].append(edge)
        for reader in () if edge.reading_steps else edge.readers:
            incoming[reader].append(edge)
    return {
        process: ActorPlan(
            process=process,
            name=plan.names[process],
            steps=steps,
            incoming=incoming[process],
            outgoing=outgoing[process],
            tensors=tensors.get(process),
            inboxes=[edge.id for edge in incoming[process]],
            is_ordered=plan.is_ordered,
            outboxes=[topology.outbox(edge) for edge in outgoing[process]],
            streams={step.id: _stream_rings(step, topology) for step in steps if step.streaming},
            alarm=[topology.alarm(process)],
            bells=topology.bells_of(process),
            constants=_constants(steps, bindings),
        )
        for process, steps in plan.steps_by_process().items()
        if process not in plan.routers
    }


def _stream_rings(step: Step, topology: Topology) -> StreamRings:
    inputs = [(topology.edge_of[v].id, topology.credit_from(step, v)) for v in step.stream_inputs]
    return StreamRings(inputs, topology.credits_for(step), topology.receipt_from(step))


def replica_plan(
    step: Step, bindings: Bindings, topology: Topology, slot: int, replica: Replica, is_near: bool
) -> ActorPlan:
    """A replica's edges are those of its stage, on rings of its own to and from the router."""
    router, edges = step.process, topology.outputs[step.process]
    inputs, outputs = topology.rings_of(router, slot)
    reader = router if is_near else topology.gateway
    ring_of = dict(zip(step.reads(), inputs, strict=False))
    streams = [
        (ring_of.pop(value), dict(ring=ring, readers=[reader]))
        for value, ring in zip(step.stream_inputs, outputs[len(edges) :], strict=True)
    ]
    return ActorPlan(
        process=slot,
        name=replica.name,
        steps=[replace(step, method=replica.method)],
        incoming=[topology.edge_of[value] for value in ring_of],
        outgoing=edges,
        inboxes=[*ring_of.values()],
        outboxes=[
            dict(topology.outbox(edge), ring=ring, readers=[reader])
            for edge, ring in zip(edges, outputs, strict=False)
        ],
        streams={step.id: StreamRings(streams, [*inputs[len(step.reads()) :]])},
        alarm=[],
        is_ordered=False,
        bells=[reader, slot],
        constants=_constants([step], bindings),
        tensors=None,
    )


def _constants(steps: list[Step], bindings: Bindings) -> dict[Constant, object]:
    values = (value for step in steps for value in step.passed_values())
    return {each: bindings.constants[each.index] for each in values if isinstance(each, Constant)}
