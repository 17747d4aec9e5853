"""Reads Ray's DAG nodes.

An InputNode answers any unknown attribute with a new selector, so state is read through vars().
"""

from typing import Any

from ray.dag import ClassMethodNode, DAGNode
from ray.dag import InputNode as InputNode
from ray.dag import MultiOutputNode as MultiOutputNode

from ray_asyncdag._ray import private

_OUTPUT_MARK = "is_cgraph_output_node"


def upstream(node: DAGNode) -> list[DAGNode]:
    nodes: list[DAGNode] = private(node, "_upstream_nodes")
    return nodes


def downstream(node: DAGNode) -> list[DAGNode]:
    nodes: list[DAGNode] = private(node, "_downstream_nodes")
    return nodes


def actor_of(node: DAGNode) -> Any:
    """The handle that the method was bound on, or None after `Actor.bind()`."""
    return private(node, "_get_actor_handle")()


def keywords(node: ClassMethodNode) -> dict[str, Any]:
    """Without the one that Ray's tracing adds, which only its own wrapper takes."""
    return {name: value for name, value in node.get_kwargs().items() if name != "_ray_trace_ctx"}


def is_attribute(selector: DAGNode) -> bool:
    """Whether it was written as `inp.key`, not `inp["key"]`."""
    return bool(private(selector, "_accessor_method") == "__getattr__")


def bind_index(node: ClassMethodNode) -> int:
    """Counts from zero for each handle object, even for two handles of one actor."""
    return int(private(node, "_get_bind_index")())


def is_compiled_output(node: DAGNode) -> bool:
    return bool(vars(node).get(_OUTPUT_MARK))


def mark_compiled_output(node: DAGNode) -> None:
    vars(node)[_OUTPUT_MARK] = True
