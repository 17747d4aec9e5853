"""Our own tensor hints and collective nodes, built on Ray's plain method nodes."""

import dataclasses
from typing import Any

from ray_asyncdag._ray import private
from ray_asyncdag._ray.compiled_graph.own import ReduceOp

_TRANSPORTS = {"auto": "auto", "nccl": "accelerator", "accelerator": "accelerator", "shm": "shm"}


def with_tensor_transport[NodeT](
    node: NodeT,
    transport: Any = "auto",
    device: str = "default",
    _static_shape: bool = False,
    _direct_return: bool = False,
) -> NodeT:
    if device not in ("default", "cpu", "gpu", "cuda"):
        raise ValueError(f'device must be "default", "cpu", "gpu" or "cuda", not {device!r}.')
    communicator = transport if hasattr(transport, "get_transport_name") else None
    if communicator is not None:
        transport = "nccl" if communicator.get_transport_name() == "accelerator" else "shm"
    if not isinstance(transport, str) or transport not in _TRANSPORTS:
        raise ValueError(
            f"transport must be a Communicator or one of {[*_TRANSPORTS, 'ipc']}, "
            f"not {transport!r}."
        )
    if device == "cpu" and _TRANSPORTS[transport] == "accelerator":
        raise ValueError('NCCL cannot bring tensors to device="cpu". Use transport="auto".')
    vars(node)["_type_hint"] = {
        "transport": _TRANSPORTS[transport],
        "communicator": communicator,
        "device": device.replace("gpu", "cuda"),
        "static_shape": _static_shape,
        "direct_return": _direct_return,
    }
    return node


@dataclasses.dataclass(eq=False)
class Operation:
    """What the nodes of all ranks of one collective share."""

    kind: str
    reduction: str
    actors: list[Any]
    communicator: Any


class _Collective:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def _bind(self, inputs: list[Any], reduction: str, transport: Any) -> list[Any]:
        is_nested = bool(inputs) and isinstance(inputs[0], list)
        if is_nested and self._kind != "allreduce":
            raise ValueError(f"{self._kind} takes one node for each rank, and not lists of them.")
        rows = inputs if is_nested else [inputs]
        actors, *others = ([_actor_of(node) for node in row] for row in rows)
        if not actors or len(set(actors)) < len(actors) or any(row != actors for row in others):
            raise ValueError(
                f"{self._kind} needs one node from each of its actors. With several lists, the "
                "actors must come in the same order in each."
            )
        communicator = transport if hasattr(transport, "get_transport_name") else None
        if communicator is not None and set(communicator.get_actor_handles()) != set(actors):
            raise ValueError(f"The communicator must have the same actors as the {self._kind}.")
        operation = Operation(self._kind, reduction, actors, communicator)
        ranks = zip(actors, zip(*rows, strict=True), strict=True)
        return [_nodes_of_rank(operation, actor, nodes) for actor, nodes in ranks]


class _Gathering(_Collective):
    def bind(self, input_nodes: list[Any], transport: Any = None) -> list[Any]:
        return self._bind(input_nodes, "", transport)


class _Reducing(_Collective):
    def bind(
        self, input_nodes: list[Any], op: Any = ReduceOp.SUM, transport: Any = None
    ) -> list[Any]:
        if type(op).__name__ != "ReduceOp":
            raise ValueError(f"op must be a ReduceOp, such as ReduceOp.SUM, not {op!r}.")
        return self._bind(input_nodes, op.name, transport)


def _actor_of(node: Any) -> Any:
    if (find := getattr(type(node), "_get_actor_handle", None)) is None or find(node) is None:
        raise ValueError(f"A collective takes nodes of actors' methods, not {type(node).__name__}.")
    return find(node)


def _nodes_of_rank(operation: Operation, actor: Any, inputs: tuple[Any, ...]) -> Any:
    from ray.dag import class_node

    place = {
        class_node.PARENT_CLASS_NODE_KEY: actor,
        class_node.BIND_INDEX_KEY: private(actor, "_ray_dag_bind_index"),
    }
    actor._ray_dag_bind_index += 1
    make: Any = class_node.ClassMethodNode
    call = make(operation.kind, inputs, {}, {}, place)
    call._collective_op = operation
    if len(inputs) == 1:
        return call
    place = {**place, class_node.IS_CLASS_METHOD_OUTPUT_KEY: True}
    return [make(f"result_{index}", (call, index), {}, {}, place) for index in range(len(inputs))]


allgather = _Gathering("allgather")
allreduce, reducescatter = _Reducing("allreduce"), _Reducing("reducescatter")
