"""Finds the nodes that feed only one branch of a `when`, and so run only if that is chosen."""

import graphlib

from ray.dag import ClassMethodNode, DAGNode

from ray_asyncdag._ray import compiled_graph
from ray_asyncdag._ray import nodes as ray_nodes
from ray_asyncdag.compiler.streams import Origins

# A condition's node, and the truth that it must have.
Guard = tuple[DAGNode, bool]


def find_guards(dag: DAGNode, nodes: list[DAGNode], origins: Origins) -> dict[DAGNode, list[Guard]]:
    """Each node gets only those that it does not inherit, since a skip travels along the edges."""
    if not any(map(ray_nodes.is_choice, nodes)):
        return {}
    guards: dict[DAGNode, set[Guard]] = {}
    users = {node: ray_nodes.downstream(node) for node in nodes}
    for node in graphlib.TopologicalSorter(users).static_order():
        uses = [
            guards[user] | _guards_of_use(user, node)
            for user in users[node]
            if user is dag or users[user] or not _is_result_of_a_call(user)
        ]
        # All ranks of a collective must run, whichever of them is needed.
        is_always_run = node is dag or not uses or compiled_graph.collective_of(node) is not None
        guards[node] = set() if is_always_run else set.intersection(*uses)
        # A condition that is a stream can skip only the items that pair up with its own.
        guards[node] = {g for g in guards[node] if origins.get(g[0]) in (None, origins.get(node))}

    position = {node: index for index, node in enumerate(nodes)}
    own = {}
    for node in nodes:
        sources = node.get_args()[:1] if ray_nodes.is_choice(node) else ray_nodes.upstream(node)
        # One result of a call is skipped only if the whole call is.
        calls = [x.class_method_call or x for x in sources if isinstance(x, ClassMethodNode)]
        inherited = [guards[call] for call in calls]
        new = guards[node].difference(*inherited) if isinstance(node, ClassMethodNode) else ()
        own[node] = sorted(new, key=lambda guard: (position[guard[0]], guard[1]))
    return own


def find_conditions(nodes: list[DAGNode]) -> set[DAGNode]:
    """The nodes whose truth is needed. That of a `when` is the truth of its branch."""
    pending = [node.get_args()[0] for node in nodes if ray_nodes.is_choice(node)]
    found: set[DAGNode] = set()
    while pending:
        if isinstance(node := pending.pop(), DAGNode) and node not in found:
            found.add(node)
            pending += node.get_args()[1:] if ray_nodes.is_choice(node) else ()
    return found


def _is_result_of_a_call(node: DAGNode) -> bool:
    return isinstance(node, ClassMethodNode) and node.is_class_method_output


def _guards_of_use(user: DAGNode, node: DAGNode) -> set[Guard]:
    if not ray_nodes.is_choice(user):
        return set()
    arguments: tuple[DAGNode, ...] = user.get_args()
    condition, then, otherwise = arguments
    is_in_one_branch = condition is not node and (then is node) != (otherwise is node)
    return {(condition, then is node)} if is_in_one_branch else set()
