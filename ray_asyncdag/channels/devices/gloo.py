"""CPU tensors over gloo, in process groups of our own that torch.distributed does not list."""

import contextlib
import datetime
import socket
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ray_asyncdag.channels.devices.transport import Transport, Wait

# A timed-out wait closes the connection, and a slow method must not do that.
_NO_TIMEOUT = datetime.timedelta(days=3650)
_DATA_TAG, _UNUSED_TAG = 0, 1
_MOST_UNFINISHED = 4


class Meeting:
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
        self._unfinished: deque[Wait] = deque()

    def _started(self, works: list[Any], then: Callable[[], object] | None = None) -> Wait:
        def wait() -> None:
            while works:
                works.pop(0).wait()
            if then is not None:
                then()

        return wait

    def send(self, tensors: Sequence[torch.Tensor], readers: Sequence[int]) -> Wait:
        if self._size == 2:
            wait = self._started([self._group.send([t], readers[0], _DATA_TAG) for t in tensors])
        else:
            wait = self._broadcast(tensors, self._rank)
        # Dropping a send's handle cancels it, and nobody else keeps that of a copy.
        self._unfinished.append(wait)
        if len(self._unfinished) > _MOST_UNFINISHED:
            self._unfinished.popleft()()
        return wait

    def receive(self, tensors: Sequence[torch.Tensor], writer: int) -> Wait:
        if self._size == 2:
            return self._started([self._group.recv([t], writer, _DATA_TAG) for t in tensors])
        return self._broadcast(tensors, writer)

    def _broadcast(self, tensors: Sequence[torch.Tensor], root: int) -> Wait:
        return self._started([self._group.broadcast(_as_bytes(tensor), root) for tensor in tensors])

    def all_reduce(self, tensor: torch.Tensor, op: str) -> Wait:
        work = self._group.allreduce([tensor], getattr(dist.ReduceOp, "SUM" if op == "AVG" else op))
        if op != "AVG":
            return self._started([work])
        # Gloo has no average of integers; NCCL's rounds towards zero.
        rounding = None if tensor.is_floating_point() else "trunc"
        return self._started([work], lambda: tensor.div_(self._size, rounding_mode=rounding))

    def all_gather(self, result: torch.Tensor, tensor: torch.Tensor) -> Wait:
        parts = list(_as_bytes(result).chunk(self._size))
        return self._started([self._group.allgather([parts], [_as_bytes(tensor)])])

    def reduce_scatter(self, result: torch.Tensor, tensor: torch.Tensor, op: str) -> Wait:
        self.all_reduce(tensor, op)()
        return self._started([], lambda: result.copy_(tensor.chunk(self._size)[self._rank]))

    def abort(self) -> None:
        group, self._group = self._group, None
        # Gloo's own abort does not wake a blocked transfer, but a timed-out wait closes the pair.
        for peer in range(self._size):
            if group is not None and peer != self._rank:
                with contextlib.suppress(RuntimeError):
                    work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                    work.wait(datetime.timedelta(milliseconds=1))
        self._unfinished.clear()


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
