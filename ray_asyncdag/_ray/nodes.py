"""Reads Ray's DAG nodes.

An InputNode answers any unknown attribute with a new selector, so state is read through vars().
"""

from typing import Any, TypeVar

from ray.dag import ClassMethodNode, DAGNode

from ray_asyncdag._ray import private

_Node = TypeVar("_Node", bound=DAGNode)

_OUTPUT_MARK = "is_cgraph_output_node"
_TRANSPORT_MARK = "ray_asyncdag_transport"
_with_rays_transport = DAGNode.with_tensor_transport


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


def with_tensor_transport(node: _Node, transport: Any = "auto", *args: Any, **kwargs: Any) -> _Node:
    """Like the node's own method, and it also takes the transport "ipc"."""
    is_ours = isinstance(transport, str) and transport == "ipc"
    _with_rays_transport(node, "auto" if is_ours else transport, *args, **kwargs)
    if is_ours:
        setattr(private(node, "_type_hint"), _TRANSPORT_MARK, transport)
    return node


def tensor_hint(node: DAGNode) -> dict[str, Any] | None:
    """What `with_tensor_transport` was given, with a Communicator under "communicator"."""
    hint = private(node, "_type_hint")
    kind = type(hint).__name__
    if kind not in ("AutoTransportType", "TorchTensorType"):
        return None
    is_auto = kind == "AutoTransportType"
    # Ray keeps "shm" under the name "auto", and a CPU communicator's edges use shared memory.
    is_accelerated = not is_auto and hint.transport == "accelerator"
    named = "accelerator" if is_accelerated else "shm"
    return {
        "transport": getattr(hint, _TRANSPORT_MARK, "auto" if is_auto else named),
        "communicator": None if is_auto else hint.get_custom_communicator(),
        "device": hint.device.value.replace("gpu", "cuda"),
        "static_shape": bool(private(hint, "_static_shape")),
        "direct_return": bool(private(hint, "_direct_return")),
    }


def collective_of(node: DAGNode) -> Any:
    """The operation that all ranks' nodes share, or None for any other node."""
    return vars(node).get("_collective_op")


def describe_collective(operation: Any) -> tuple[Any, str, list[Any], Any]:
    """Its kind, the name of its ReduceOp, its actors in rank order, and its Communicator."""
    op = private(operation, "_op")
    kind = type(op).__name__.removesuffix("Op").lower()
    reduction = "" if kind == "allgather" else op.reduceOp.name
    return kind, reduction, operation.actor_handles, operation.type_hint.get_custom_communicator()
