"""The protocol of a collective: ranks first vote on the host, then all enter or all fail."""

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ray_asyncdag.channels.devices import packing
from ray_asyncdag.channels.devices.edges import is_cupy_array
from ray_asyncdag.channels.devices.packing import Description
from ray_asyncdag.channels.devices.transport import Transport

Ballot = tuple[Description, ...]

# What both NCCL and gloo can reduce, so that a graph tested on one runs on the other.
_REDUCIBLE = {
    *(torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_BOOL_OPS = {"SUM": "MAX", "MAX": "MAX", "PRODUCT": "MIN", "MIN": "MIN"}


@dataclass(frozen=True)
class Prepared:
    """Everything that a rank has allocated for one collective."""

    source: torch.Tensor
    target: torch.Tensor
    op: str
    results: list[Any]


def vote(
    kind: str, op: str, ranks: int, device: torch.device, values: Sequence[Any]
) -> tuple[Ballot, Prepared]:
    """Checks and copies this rank's inputs, which the collective leaves unchanged."""
    inputs = [torch.from_dlpack(v.copy()) if is_cupy_array(v) else v for v in values]
    _check_inputs(kind, ranks, device, inputs)
    first = inputs[0]
    if len(inputs) > 1:
        source = target = torch.cat([tensor.detach().reshape(-1) for tensor in inputs]).to(device)
        parts = source.split([tensor.numel() for tensor in inputs])
        results = [part.view(tensor.shape) for part, tensor in zip(parts, inputs, strict=True)]
    else:
        source = target = packing.contiguous_copy(first).to(device)
        if kind != "allreduce":
            rows = len(first) * ranks if kind == "allgather" else len(first) // ranks
            target = source.new_empty((rows, *first.shape[1:]))
        results = [target]
    if kind != "allgather":
        source, _ = _reducible(source, op)
        target, op = _reducible(target, op)
    if is_cupy_array(values[0]):
        results = [importlib.import_module("cupy").from_dlpack(result) for result in results]
    return packing.describe(inputs), Prepared(source, target, op, results)


def _check_inputs(kind: str, ranks: int, device: torch.device, inputs: list[Any]) -> None:
    for tensor in inputs:
        if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.strided:
            raise ValueError(f"{kind} expects a dense torch tensor, not {type(tensor).__name__}.")
        if tensor.device.type != device.type:
            raise ValueError(f"{kind} runs on {device}, but got a tensor on {tensor.device}.")
    if len(dtypes := {tensor.dtype for tensor in inputs}) > 1:
        raise ValueError(f"{kind} expects all input tensors to have the same dtype, not {dtypes}.")
    if kind != "allreduce" and inputs[0].dim() == 0:
        raise ValueError(f"{kind} works along dimension 0, which a scalar tensor does not have.")
    if kind == "reducescatter" and len(inputs[0]) % ranks:
        raise ValueError(
            f"reducescatter expects the first dimension, {len(inputs[0])}, to be divisible by "
            f"the world size {ranks}."
        )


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
        transport.all_reduce(torch.atleast_1d(source), prepared.op)()
    elif kind == "allgather":
        transport.all_gather(target, source)()
    else:
        transport.reduce_scatter(target, source, prepared.op)()
