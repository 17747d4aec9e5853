"""CUDA tensors over NCCL, through CuPy's binding."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cupy.cuda import nccl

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


class NcclTransport(Transport):
    def __init__(self, lane: CudaLane, group_id: Any, rank: int, size: int) -> None:
        self.device = lane.device
        self._lane = lane
        self._rank, self._size = rank, size
        # NCCL allows one thread at a time in a communicator, and that includes abort.
        self._lock = threading.Lock()
        with torch.cuda.device(self.device):
            self._communicator: Any = nccl.NcclCommunicator(size, group_id, rank)

    def _queue(
        self,
        tensors: Sequence[torch.Tensor],
        call: Callable[[Any, int], object],
        reads: bool = True,
    ) -> Wait:
        def start(stream: int) -> None:
            with self._lock:
                if self._communicator is None:
                    raise RuntimeError("the NCCL communicator was aborted")
                nccl.groupStart()
                try:
                    call(self._communicator, stream)
                finally:
                    nccl.groupEnd()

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

    def allocating(self) -> contextlib.AbstractContextManager[object]:
        return self._lane.allocating()

    def check(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                if self._communicator is not None:
                    self._communicator.check_async_error()
            finally:
                self._lock.release()

    def finish(self, seconds: float) -> None:
        self._lane.finish(seconds)

    def abort(self) -> None:
        self._lane.is_closed.set()
        # A thread that holds the lock this long is blocked on a dead peer, and only abort frees it.
        is_locked = self._lock.acquire(timeout=_ABORT_PATIENCE_SECONDS)
        try:
            communicator, self._communicator = self._communicator, None
            if communicator is not None:
                communicator.abort()
        finally:
            if is_locked:
                self._lock.release()
