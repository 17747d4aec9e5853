"""Finds every node of a graph, and refuses the kinds that cannot be compiled."""

from ray.dag import (
    ClassMethodNode,
    ClassNode,
    DAGNode,
    FunctionNode,
    InputAttributeNode,
    InputNode,
    MultiOutputNode,
)

from ray_asyncdag._ray import nodes as ray_nodes
from ray_asyncdag.errors import MultipleInputsError

MOST_NODES = 200_000


def discover(dag: DAGNode) -> list[DAGNode]:
    """Nodes that the output does not depend on belong to the graph too."""
    if not isinstance(dag, DAGNode):
        raise TypeError(
            f"Expected a node made by `actor.method.bind(...)`, not {type(dag).__name__}. "
            "For several outputs, wrap the nodes in MultiOutputNode([...])."
        )
    nodes, seen = [dag], {dag}
    for node in nodes:
        for neighbour in (*ray_nodes.upstream(node), *ray_nodes.downstream(node)):
            if neighbour not in seen:
                seen.add(neighbour)
                nodes.append(neighbour)
        if len(nodes) > MOST_NODES:
            raise ValueError(
                f"The graph has more than {MOST_NODES:,} nodes, which is the limit. "
                "Do more work in each method, or split the graph."
            )
    _mark_output(dag, nodes)
    for node in nodes:
        _check_kind(node)
    _check_input(nodes)
    return nodes


def _mark_output(dag: DAGNode, nodes: list[DAGNode]) -> None:
    if any(node is not dag and ray_nodes.is_compiled_output(node) for node in nodes):
        raise ValueError(
            "The DAG was compiled more than once: another of its nodes is already the output of "
            "a compiled graph. Build a second graph from a new InputNode."
        )
    ray_nodes.mark_compiled_output(dag)


def _check_kind(node: DAGNode) -> None:
    if isinstance(node, FunctionNode):
        raise NotImplementedError(
            "Compiled graphs run only actor method nodes. Move the remote function into an actor."
        )
    is_method = isinstance(node, ClassMethodNode)
    if isinstance(node, ClassNode) or (is_method and ray_nodes.actor_of(node) is None):
        raise ValueError(
            "Compiled graphs can only bind methods to an actor that is already created. "
            "Use Actor.remote() in place of Actor.bind()."
        )
    if not (
        is_method
        or isinstance(
            node, InputNode | InputAttributeNode | MultiOutputNode | ray_nodes.IterateNode
        )
    ):
        raise ValueError(f"Compiled graphs cannot run a node of type {type(node).__name__}.")


def _check_input(nodes: list[DAGNode]) -> None:
    count = sum(isinstance(node, InputNode) for node in nodes)
    if count == 0:
        raise ValueError(
            "No InputNode found in the DAG. Build it inside `with InputNode() as inp:` "
            "and pass `inp` to a method."
        )
    if count > 1:
        raise MultipleInputsError(
            f"The DAG has {count} InputNodes, but may have only one. "
            "For several inputs, use inp[0], inp[1] or inp.name."
        )
