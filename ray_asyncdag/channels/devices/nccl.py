"""CUDA tensors over NCCL, through CuPy's binding."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from cupy.cuda import nccl

from ray_asyncdag.channels.devices import packing
from ray_asyncdag.channels.devices.cuda_lane import CudaLane
from ray_asyncdag.channels.devices.transport import Transport, Wait

_DTYPES = {
    torch.int8: nccl.NCCL_INT8,
    torch.uint8: nccl.NCCL_UINT8,
    torch.int32: nccl.NCCL_INT32,
    torch.int64: nccl.NCCL_INT64,
    torch.float16: nccl.NCCL_FLOAT16,
    torch.bfloat16: nccl.NCCL_BFLOAT16,
    torch.float32: nccl.NCCL_FLOAT32,
    torch.float64: nccl.NCCL_FLOAT64,
}
# CuPy 13 has no name for the last.
_OPS = {
    "SUM": nccl.NCCL_SUM,
    "PRODUCT": nccl.NCCL_PROD,
    "MAX": nccl.NCCL_MAX,
    "MIN": nccl.NCCL_MIN,
    "AVG": 4,
}
_BYTE = nccl.NCCL_UINT8
_ABORT_PATIENCE_SECONDS = 2


def new_id() -> Any:
    return nccl.get_unique_id()


@contextlib.contextmanager
def _as_one_group() -> Iterator[None]:
    nccl.groupStart()
    try:
        yield
    finally:
        nccl.groupEnd()


class Communicators:
    """All those of one lane. NCCL allows one thread at a time in them, and that includes abort."""

    def __init__(self, lane: CudaLane) -> None:
        self.lane = lane
        self._lock = threading.Lock()
        self._open: list[Any] = []

    def join(self, group_id: Any, rank: int, size: int) -> Any:
        with torch.cuda.device(self.lane.device):
            communicator = nccl.NcclCommunicator(size, group_id, rank)
        self._open.append(communicator)
        return communicator

    def call(self, function: Callable[..., object], *args: Any) -> None:
        with self._lock:
            self.lane.raise_if_closed()
            with torch.cuda.device(self.lane.device), _as_one_group():
                function(*args)

    def check(self, communicator: Any) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if communicator in self._open:
                    communicator.check_async_error()
            finally:
                self._lock.release()

    def abort(self) -> None:
        """All in one group: an abort waits for the whole GPU, and so for another's stuck kernel."""
        self.lane.close()
        # A thread that holds the lock this long is blocked on a dead peer, and only abort frees it.
        is_locked = self._lock.acquire(timeout=_ABORT_PATIENCE_SECONDS)
        try:
            doomed, self._open = self._open, []
            with torch.cuda.device(self.lane.device), _as_one_group():
                for communicator in doomed:
                    communicator.abort()
        finally:
            if is_locked:
                self._lock.release()


class NcclTransport(Transport):
    def __init__(self, communicators: Communicators, group_id: Any, rank: int, size: int) -> None:
        self._all, self._lane = communicators, communicators.lane
        self.device = self._lane.device
        self._rank, self._size = rank, size
        self._communicator = communicators.join(group_id, rank, size)

    def _queue(
        self,
        tensors: Sequence[torch.Tensor],
        call: Callable[[Any, int], object],
        reads: bool = True,
    ) -> Wait:
        start = functools.partial(self._all.call, call, self._communicator)
        return self._lane.queue(tensors, start, reads)

    def send(self, tensors: Sequence[torch.Tensor], readers: Sequence[int]) -> Wait:
        return self._transfer(tensors, self._rank, readers[0])

    def receive(self, tensors: Sequence[torch.Tensor], writer: int) -> Wait:
        return self._transfer(tensors, writer, writer)

    def _transfer(self, tensors: Sequence[torch.Tensor], writer: int, peer: int) -> Wait:
        def call(communicator: Any, stream: int) -> None:
            for tensor in tensors:
                address, size = tensor.data_ptr(), tensor.nbytes
                if self._size > 2:
                    communicator.broadcast(address, address, size, _BYTE, writer, stream)
                elif writer == self._rank:
                    communicator.send(address, size, _BYTE, peer, stream)
                else:
                    communicator.recv(address, size, _BYTE, peer, stream)

        return self._queue(tensors, call, reads=writer == self._rank)

    def all_reduce(self, tensor: torch.Tensor, op: str) -> Wait:
        arguments = (
            tensor.data_ptr(),
            tensor.data_ptr(),
            tensor.numel(),
            _DTYPES[tensor.dtype],
            _OPS[op],
        )
        return self._queue([tensor], lambda group, stream: group.allReduce(*arguments, stream))

    def all_gather(self, result: torch.Tensor, tensor: torch.Tensor) -> Wait:
        arguments = tensor.data_ptr(), result.data_ptr(), tensor.nbytes, _BYTE
        return self._queue(
            [result, tensor], lambda group, stream: group.allGather(*arguments, stream)
        )

    def reduce_scatter(self, result: torch.Tensor, tensor: torch.Tensor, op: str) -> Wait:
        arguments = (
            tensor.data_ptr(),
            result.data_ptr(),
            result.numel(),
            _DTYPES[tensor.dtype],
            _OPS[op],
        )
        return self._queue(
            [result, tensor], lambda group, stream: group.reduceScatter(*arguments, stream)
        )

    def allocate(self, layout: packing.Layout) -> packing.Allocation:
        return self._lane.allocate(layout)

    def check(self) -> None:
        self._all.check(self._communicator)

    def abort(self) -> None:
        self._all.abort()
