"""The protocol of a collective: ranks first vote by message, then all enter or all fail."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ray_asyncdag.codec.tensors import is_cupy_class
from ray_asyncdag.transport.devices import packing
from ray_asyncdag.transport.devices.edges import from_cupy, to_cupy
from ray_asyncdag.transport.devices.packing import Description
from ray_asyncdag.transport.devices.transport import Transport

Ballot = tuple[Description, ...]

# What both NCCL and gloo can reduce, so that a graph tested on one runs on the other.
_REDUCIBLE = {
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_BOOL_OPS = {"SUM": "MAX", "MAX": "MAX", "PRODUCT": "MIN", "MIN": "MIN"}


class Prepared(NamedTuple):
    """Everything that a rank has allocated for one collective."""

    source: torch.Tensor
    target: torch.Tensor
    op: str
    results: list[Any]


def vote(
    kind: str, op: str, rank: int, ranks: int, device: torch.device, values: Sequence[Any]
) -> tuple[Ballot, Prepared]:
    """Checks and copies this rank's inputs, which the collective leaves unchanged."""
    inputs = [from_cupy(v) if is_cupy_class(type(v)) else v for v in values]
    inputs = [_on_device(kind, device, tensor) for tensor in inputs]
    first = inputs[0]
    if len(inputs) > 1:
        source, results = _joined(kind, inputs)
        target = source
    else:
        source, target = _source_and_target(kind, rank, ranks, first)
        results = [target]
    if kind != "allgather" and first.dtype not in _REDUCIBLE:
        source, _ = _reducible(source, op)
        target, op = _reducible(target, op)
    if is_cupy_class(type(values[0])):
        results = [to_cupy(result) for result in results]
    return packing.describe(inputs), Prepared(source, target, op, results)


def _on_device(kind: str, device: torch.device, tensor: Any) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
        raise ValueError(f"{kind} expects a dense torch tensor, not {type(tensor).__name__}.")
    if tensor.device == device:
        return tensor
    if tensor.device.type != device.type:
        raise ValueError(f"{kind} runs on {device}, but got a tensor on {tensor.device}.")
    return tensor.to(device)


def _joined(kind: str, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    if len(dtypes := {tensor.dtype for tensor in inputs}) > 1:
        raise ValueError(f"{kind} expects all input tensors to have the same dtype, not {dtypes}.")
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in inputs])
    parts = flat.split([tensor.numel() for tensor in inputs])
    return flat, [part.view(tensor.shape) for part, tensor in zip(parts, inputs, strict=True)]


def _source_and_target(
    kind: str, rank: int, ranks: int, tensor: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    if kind == "allreduce":
        return (source := packing.contiguous_copy(tensor)), source
    if not tensor.shape:
        raise ValueError(f"{kind} works along dimension 0, which a scalar tensor does not have.")
    rows, *rest = tensor.shape
    if kind == "allgather":
        target = tensor.new_empty(size=(rows * ranks, *rest))
        return target.narrow(0, rank * rows, rows).copy_(tensor.detach()), target
    if rows % ranks:
        raise ValueError(
            f"reducescatter expects the first dimension, {rows}, to be divisible by "
            f"the world size {ranks}."
        )
    return packing.contiguous_copy(tensor), tensor.new_empty(size=(rows // ranks, *rest))


def _reducible(tensor: torch.Tensor, op: str) -> tuple[torch.Tensor, str]:
    if tensor.dtype is torch.bool and op in _BOOL_OPS:
        return tensor.view(torch.uint8), _BOOL_OPS[op]
    if tensor.is_complex() and op in ("SUM", "AVG"):
        tensor = torch.view_as_real(tensor)
    if tensor.dtype not in _REDUCIBLE:
        raise ValueError(f"There is no {op} reduction of {tensor.dtype}. Convert the tensor first.")
    return tensor, op


def check_ballots(kind: str, ballots: Sequence[Ballot]) -> None:
    for rank, ballot in enumerate(ballots):
        if ballot != ballots[0]:
            raise ValueError(
                f"All ranks of {kind} need the same shapes and dtypes, but rank 0 has "
                f"{ballots[0]} and rank {rank} has {ballot}."
            )


def run(kind: str, transport: Transport, prepared: Prepared) -> None:
    source, target = prepared.source, prepared.target
    if source.numel() == 0:
        return
    if kind == "allreduce":
        transport.all_reduce(source, prepared.op)()
    elif kind == "allgather":
        transport.all_gather(target, source)()
    else:
        transport.reduce_scatter(target, source, prepared.op)()
