"""A user's `Communicator` as a transport. It is called as Ray calls it, one tensor at a time."""

from collections.abc import Sequence
from typing import Any

import torch

from ray_asyncdag._ray.compiled_graph import ReduceOp
from ray_asyncdag.transport.devices.transport import Transport, Wait, no_wait


class CommunicatorTransport(Transport):
    takes_packed_bytes = False
    sends_in_place = False

    def __init__(self, communicator: Any, device: torch.device) -> None:
        self.device = device
        self._communicator = communicator

    def send(self, tensors: Sequence[torch.Tensor], readers: Sequence[int]) -> Wait:
        for tensor in tensors:
            for reader in readers:
                self._communicator.send(tensor, reader)
        return no_wait

    def receive(self, tensors: Sequence[torch.Tensor], writer: int) -> Wait:
        for tensor in tensors:
            shape, dtype = tuple(tensor.shape), tensor.dtype
            received = self._communicator.recv(shape, dtype, writer, lambda *_, t=tensor: t)
            if received is not tensor:
                tensor.copy_(received)
        return no_wait

    def all_reduce(self, tensor: torch.Tensor, op: str) -> Wait:
        result = torch.empty_like(tensor)
        self._communicator.allreduce(tensor, result, ReduceOp[op])
        return lambda: tensor.copy_(result)

    def all_gather(self, result: torch.Tensor, tensor: torch.Tensor) -> Wait:
        self._communicator.allgather(tensor.clone(), result)
        return no_wait

    def reduce_scatter(self, result: torch.Tensor, tensor: torch.Tensor, op: str) -> Wait:
        self._communicator.reducescatter(tensor, result, ReduceOp[op])
        return no_wait

    def abort(self) -> None:
        self._communicator.destroy()
