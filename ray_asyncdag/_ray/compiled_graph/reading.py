"""Reads tensor hints, collectives and communicators, whether Ray made them or we did."""

import functools
import sys
from typing import Any

from ray_asyncdag._ray import private
from ray_asyncdag._ray.compiled_graph import names, own, own_nodes

_TRANSPORT_MARK = "ray_asyncdag_transport"


def registered_context() -> tuple[str, type] | None:
    """The torch module name and class given to `register_accelerator_context` in this process."""
    module = sys.modules.get(names.HOMES["register_accelerator_context"][0])
    context = getattr(module, "_global_custom_context", None)
    return (context.module_name, context.communicator_cls) if context else own.registered


def is_rays_cpu_communicator(communicator: Any) -> bool:
    return type(communicator) is names.find("CPUCommunicator")


@functools.cache
def rays_method() -> Any:
    """Call it once before `install()` puts ours in its place."""
    from ray.dag import DAGNode

    return getattr(DAGNode, "with_tensor_transport", own_nodes.with_tensor_transport)


def with_tensor_transport[NodeT](
    node: NodeT, transport: Any = "auto", *args: Any, **kwargs: Any
) -> NodeT:
    """Like the node's own method, and it also takes the transport "ipc"."""
    is_ours = isinstance(transport, str) and transport == "ipc"
    rays_method()(node, "auto" if is_ours else transport, *args, **kwargs)
    if is_ours and isinstance(hint := vars(node)["_type_hint"], dict):
        hint["transport"] = transport
    elif is_ours:
        setattr(hint, _TRANSPORT_MARK, transport)
    return node


def tensor_hint(node: Any) -> dict[str, Any] | None:
    """What `with_tensor_transport` was given, with a Communicator under "communicator"."""
    hint: Any = vars(node).get("_type_hint")
    if isinstance(hint, dict):
        return dict(hint)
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


def collective_of(node: Any) -> Any:
    """The operation that all ranks' nodes share, or None for any other node."""
    return vars(node).get("_collective_op")


def describe_collective(operation: Any) -> tuple[Any, str, list[Any], Any]:
    """Its kind, the name of its ReduceOp, its actors in rank order, and its Communicator."""
    if isinstance(operation, own_nodes.Operation):
        return operation.kind, operation.reduction, operation.actors, operation.communicator
    op = private(operation, "_op")
    kind = type(op).__name__.removesuffix("Op").lower()
    reduction = "" if kind == "allgather" else op.reduceOp.name
    return kind, reduction, operation.actor_handles, operation.type_hint.get_custom_communicator()
