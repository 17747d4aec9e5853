"""CPU tensors over gloo, in process groups of our own that torch.distributed does not list."""

import contextlib
import datetime
import functools
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ray_asyncdag.transport.devices.packing import as_bytes
from ray_asyncdag.transport.devices.transport import Transport, Wait, no_wait

# A timed-out wait closes the connection, and a slow method must not do that.
_NO_TIMEOUT = datetime.timedelta(days=3650)
_DATA_TAG, _UNUSED_TAG = 0, 1
_MOST_UNFINISHED = 4


class Rendezvous:
    """Rank 0's store, through which the ranks learn each other's addresses."""

    def __init__(self, address: str) -> None:
        # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, 0), family=family)
        self.offer = address, listener.getsockname()[1]
        self.store = dist.TCPStore(
            *self.offer, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )


class GlooTransport(Transport):
    def __init__(self, store_address: tuple[str, int], rank: int, size: int) -> None:
        self.device = torch.device("cpu")
        self._rank, self._size = rank, size
        self._group: Any = dist.ProcessGroupGloo(
            dist.TCPStore(*store_address), rank, size, _NO_TIMEOUT
        )
        self._unfinished: deque[list[Any]] = deque()

    def send(self, tensors: Sequence[torch.Tensor], readers: Sequence[int]) -> Wait:
        works = self._start(tensors, self._group.send, readers[0], self._rank)
        # Dropping a send's handle cancels it, and nobody else keeps that of a copy.
        self._unfinished.append(works)
        if len(self._unfinished) > _MOST_UNFINISHED and (oldest := self._unfinished.popleft()):
            _finish(oldest)
        return functools.partial(_finish, works)

    def receive(self, tensors: Sequence[torch.Tensor], writer: int) -> Wait:
        return functools.partial(_finish, self._start(tensors, self._group.recv, writer, writer))

    def _start(
        self, tensors: Sequence[torch.Tensor], to_peer: Callable[..., Any], peer: int, writer: int
    ) -> list[Any]:
        works = []
        for tensor in tensors:
            if self._size == 2:
                works.append(to_peer([tensor], peer, _DATA_TAG))
            else:
                works.append(self._group.broadcast(as_bytes(tensor), writer))
        return works

    def all_reduce(self, tensor: torch.Tensor, op: str) -> Wait:
        self._group.allreduce([tensor], getattr(dist.ReduceOp, "SUM" if op == "AVG" else op)).wait()
        if op == "AVG":
            # Gloo has no average of integers; NCCL's rounds towards zero.
            tensor.div_(self._size, rounding_mode=None if tensor.is_floating_point() else "trunc")
        return no_wait

    def all_gather(self, result: torch.Tensor, tensor: torch.Tensor) -> Wait:
        parts = list(as_bytes(result).chunk(self._size))
        self._group.allgather([parts], [as_bytes(tensor)]).wait()
        return no_wait

    def reduce_scatter(self, result: torch.Tensor, tensor: torch.Tensor, op: str) -> Wait:
        self.all_reduce(tensor, op)
        result.copy_(tensor.chunk(self._size)[self._rank])
        return no_wait

    def abort(self) -> None:
        group, self._group = self._group, None
        # Gloo's own abort does not wake a blocked transfer, but a timed-out wait closes the pair.
        for peer in range(self._size):
            if group is not None and peer != self._rank:
                with contextlib.suppress(RuntimeError):
                    work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                    work.wait(datetime.timedelta(milliseconds=1))
        self._unfinished.clear()


def _finish(works: list[Any]) -> None:
    """It may be called again, although a second wait on a handle would never end."""
    while works:
        works.pop(0).wait()
