"""Puts a graph's method calls in one order that respects data and bind order."""

import graphlib
import heapq
import itertools
from collections import defaultdict

from ray.dag import ClassMethodNode, DAGNode

from ray_asyncdag._ray import nodes as ray_nodes
from ray_asyncdag.compiler.branches import Guard


def schedule(
    nodes: list[DAGNode], guards: dict[DAGNode, list[Guard]], is_ordered: bool
) -> list[ClassMethodNode]:
    calls = {n for n in nodes if isinstance(n, ClassMethodNode) and n.is_class_method_call}
    sorter = graphlib.TopologicalSorter({node: ray_nodes.upstream(node) for node in nodes})
    for node, own in guards.items():
        sorter.add(node, *(condition for condition, _ in own))

    # Bind indexes compare only within one handle object: a copy of a handle counts from zero.
    by_handle: dict[int, list[ClassMethodNode]] = defaultdict(list)
    for node in nodes:
        if isinstance(node, ClassMethodNode) and node in calls:
            by_handle[id(ray_nodes.actor_of(node))].append(node)
    rank: dict[DAGNode, int] = {}
    for bound in by_handle.values():
        bound.sort(key=ray_nodes.bind_index)
        rank.update((call, position) for position, call in enumerate(bound))
        for earlier, later in itertools.pairwise(bound if is_ordered else ()):
            sorter.add(later, earlier)

    try:
        sorter.prepare()
    except graphlib.CycleError:
        raise ValueError(
            "The graph would deadlock: a method depends on one that was bound after it on the "
            "same actor. Bind each actor's methods in the order in which they should run, "
            "and a condition before its branches."
        ) from None

    order: list[ClassMethodNode] = []
    ready: list[tuple[int, int, DAGNode]] = []
    arrival = itertools.count()
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, (rank.get(node, -1), next(arrival), node))
        *_, node = heapq.heappop(ready)
        sorter.done(node)
        if isinstance(node, ClassMethodNode) and node in calls:
            order.append(node)
    return order
