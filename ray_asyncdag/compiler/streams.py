"""Finds the nodes whose values are streams, and refuses streams that could not flow."""

import graphlib
from collections import Counter, defaultdict
from dataclasses import replace

from ray.dag import ClassMethodNode, DAGNode

from ray_asyncdag._ray import nodes as ray_nodes
from ray_asyncdag._ray.nodes import IterateNode
from ray_asyncdag.compiler.plan import Plan, Result, Step

# For each node that is a stream, the call in which that stream begins.
Origins = dict[DAGNode, DAGNode]


def find_origins(dag: DAGNode, nodes: list[DAGNode]) -> Origins:
    calls = (n for n in nodes if isinstance(n, ClassMethodNode) and n.is_class_method_call)
    generators = set(filter(ray_nodes.is_generator_call, calls))
    origins: Origins = {}
    sources = {node: ray_nodes.upstream(node) for node in nodes} if generators else {}
    for node in graphlib.TopologicalSorter(sources).static_order():
        if isinstance(node, ClassMethodNode):
            origin = _origin_of_items(node, origins)
            if origin := node if node in generators else origin:
                origins[node] = origin
    for node in nodes:
        if isinstance(node, IterateNode):
            _check_iterate(node, origins, is_output=node is dag)
    return origins


def _origin_of_items(call: ClassMethodNode, origins: Origins) -> DAGNode | None:
    sources = ray_nodes.upstream(call)
    streams = list(dict.fromkeys(origins[source] for source in sources if source in origins))
    if streams and ray_nodes.is_choice(call) and call.get_args()[0] not in origins:
        # The whole stream is one branch's.
        branches: tuple[object, ...] = call.get_args()[1:]
        has_one_origin = all(isinstance(each, DAGNode) and each in origins for each in branches)
        return streams[0] if has_one_origin and len(streams) == 1 else call
    name = "when" if ray_nodes.is_choice(call) else call.get_method_name()
    if len(streams) > 1:
        raise ValueError(
            f"`{name}` is bound to two different streams, whose items do not pair up. Bind "
            "iterate(stream) for each of them, and read them in an async method."
        )
    if streams and any(isinstance(source, IterateNode) for source in sources):
        raise ValueError(
            f"`{name}` is bound to iterate(...), and to a stream that would call it for each item. "
            "Use iterate for all its streams, or for none."
        )
    return streams[0] if streams else None


def _check_iterate(node: IterateNode, origins: Origins, is_output: bool) -> None:
    if node.get_args()[0] not in origins:
        raise ValueError(
            "iterate() was given a node that is no stream. Streams come from generator methods."
        )
    users = ray_nodes.downstream(node)
    if is_output or any(
        not isinstance(u, ClassMethodNode) or ray_nodes.is_choice(u) for u in users
    ):
        raise ValueError("iterate(...) can only be an argument of a method. Use the stream itself.")


def check_flow(plan: Plan) -> Plan:
    """A stream moves only as fast as its slowest reader, so a reader must not wait for its end."""
    streaming = [step for step in plan.steps if step.streaming]
    if not streaming:
        return plan
    group_of = _groups(streaming)
    # For each step, the groups that have to end before it can, and for each group before it moves.
    needs: list[set[int]] = []
    waits: dict[int, set[int]] = defaultdict(set)
    for step in plan.steps:
        _check_stage(plan, step)
        values = [v for v in step.reads() if isinstance(v, Result)]
        awaited = set[int]().union(*(needs[v.step] for v in values if v not in step.stream_inputs))
        own = [group_of[step.id]] if step.streaming else []
        needs.append(awaited.union(own, *(needs[value.step] for value in values)))
        if step.stream_inputs:
            waits[group_of[step.id]] |= awaited
    try:
        graphlib.TopologicalSorter(waits).prepare()
    except graphlib.CycleError as cycle:
        raise ValueError(
            f"The graph would deadlock: a reader of the stream of {plan.name_of(cycle.args[1][0])} "
            "also needs a value that is known only once that stream has ended. Do both in one "
            "method that takes iterate(stream), or bind the generator twice."
        ) from None

    readers = Counter(source for step in streaming for source in _sources(step))
    readers.update({value.step for value in plan.outputs if isinstance(value, Result)})
    can_block = {
        group_of[step.id]
        for step in streaming
        if readers[step.id] > 1 or (step.stage and step.stage.in_flight)
    }

    def finished(step: Step) -> Step:
        if not step.streaming or not step.streaming.iterates or len(step.stream_inputs) == 1:
            return step
        reads_ahead = group_of[step.id] in can_block
        return replace(step, streaming=replace(step.streaming, reads_ahead=reads_ahead))

    return replace(plan, steps=tuple(map(finished, plan.steps)))


def _sources(step: Step) -> list[int]:
    return [value.step for value in step.stream_inputs if isinstance(value, Result)]


def _groups(steps: list[Step]) -> dict[int, int]:
    """Steps that streams connect hold each other back. Each group is named after its first step."""
    neighbours: dict[int, list[int]] = defaultdict(list)
    for step in steps:
        for source in _sources(step):
            neighbours[source].append(step.id)
            neighbours[step.id].append(source)
    group_of: dict[int, int] = {}
    for step in steps:
        pending = [step.id]
        while pending:
            if (each := pending.pop()) not in group_of:
                group_of[each] = step.id
                pending += neighbours[each]
    return group_of


def _check_stage(plan: Plan, step: Step) -> None:
    stage, streaming, name = step.stage, step.streaming, plan.name_of(step.id)
    if stage is None or streaming is None or not (streaming.generates or streaming.iterates):
        return
    if stage.batch_size:
        raise ValueError(
            f"{name} is a generator or iterates over a stream, so it cannot take batches. Leave "
            "max_batch_size out, or give it to a stage that runs for each item."
        )
    if stage.in_flight and streaming.inputs:
        raise ValueError(
            f"{name} holds a stream open while it runs, so with max_in_flight executions could "
            "wait for each other. Give that limit to the stage in which the stream begins."
        )
