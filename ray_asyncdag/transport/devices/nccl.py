"""CUDA tensors over NCCL."""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Sequence

import torch

from ray_asyncdag.gpu import nccl_library as library
from ray_asyncdag.gpu.nccl_library import DTYPES, OPS
from ray_asyncdag.transport.devices import packing
from ray_asyncdag.transport.devices.transfer_stream import TransferStream
from ray_asyncdag.transport.devices.transport import Transport, Wait

_BYTE = DTYPES[torch.uint8]
# Queueing a transfer takes microseconds, and connecting takes up to seconds.
_EAGER_SECONDS = _POLL_SECONDS = 0.001

Handle = ctypes.c_void_p
# A group's id, this process's rank in it, and its size.
Place = tuple[bytes, int, int]


def new_id() -> bytes:
    library.call("ncclGetUniqueId", unique := library.UniqueId())
    return bytes(unique)


class Communicators:
    """All those of one stream. NCCL allows one thread at a time in them, even to abort."""

    def __init__(self, transfers: TransferStream) -> None:
        self.transfers = transfers
        self._lock = threading.Lock()
        self.handles: list[Handle] = []

    def join(self, places: Sequence[Place]) -> list["NcclTransport"]:
        """They form side by side, so a chain of them takes no longer than one."""
        handles = [Handle() for _ in places]

        def start() -> None:
            self.handles += handles
            for handle, (group_id, rank, size) in zip(handles, places, strict=True):
                unique, config = library.UniqueId.from_buffer_copy(group_id), library.non_blocking()
                library.call("ncclCommInitRankConfig", handle, size, unique, rank, config)

        self.call(handles, start)
        return [
            NcclTransport(self, handle, rank, size)
            for handle, (_, rank, size) in zip(handles, places, strict=True)
        ]

    def call(self, handles: Sequence[Handle], start: Callable[[], object]) -> None:
        """Makes the calls in `start` as one group, and returns once NCCL has taken them."""
        with self._lock, torch.cuda.device(self.transfers.device):
            self.transfers.raise_if_closed()
            with library.as_one_group():
                start()
            eager_until = time.monotonic() + _EAGER_SECONDS
            while any(map(_is_in_progress, handles)):
                if self.transfers.is_closed:
                    # Some versions keep unfinished work with the thread that began it.
                    self._abort_open()
                    self.transfers.raise_if_closed()
                os.sched_yield() if time.monotonic() < eager_until else time.sleep(_POLL_SECONDS)
            for handle in handles:
                # In those versions, the next call on a communicator lets go of that work.
                library.number_from("ncclCommCount", handle)

    def check(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                for handle in filter(None, self.handles):
                    _is_in_progress(handle)
            finally:
                self._lock.release()

    def abort(self) -> None:
        self.transfers.close()
        with self._lock, torch.cuda.device(self.transfers.device):
            self._abort_open()

    def _abort_open(self) -> None:
        """All in one group: an abort waits for the whole GPU, and so for another's stuck kernel."""
        doomed, self.handles = self.handles, []
        with library.as_one_group():
            for handle in filter(None, doomed):
                library.call("ncclCommAbort", handle)


def _is_in_progress(handle: Handle) -> bool:
    """Raises if the communicator has failed."""
    status = library.number_from("ncclCommGetAsyncError", handle)
    return library.checked(status) == library.IN_PROGRESS


class NcclTransport(Transport):
    def __init__(self, communicators: Communicators, handle: Handle, rank: int, size: int) -> None:
        self._all, self._transfers = communicators, communicators.transfers
        self.device = self._transfers.device
        self._handle, self._rank, self._size = handle, rank, size

    def _queue(
        self, tensors: Sequence[torch.Tensor], name: str, calls: list[tuple[int, ...]], reads: bool
    ) -> Wait:
        def start(stream: int) -> None:
            for arguments in calls:
                library.call(name, *arguments, self._handle, stream)

        def start_as_group(stream: int) -> None:
            self._all.call([self._handle], functools.partial(start, stream))

        return self._transfers.queue(tensors, start_as_group, reads)

    def send(self, tensors: Sequence[torch.Tensor], readers: Sequence[int]) -> Wait:
        return self._transfer(tensors, self._rank, readers[0])

    def receive(self, tensors: Sequence[torch.Tensor], writer: int) -> Wait:
        return self._transfer(tensors, writer, writer)

    def _transfer(self, tensors: Sequence[torch.Tensor], writer: int, peer: int) -> Wait:
        is_writer = writer == self._rank
        calls: list[tuple[int, ...]]
        if self._size > 2:
            name = "ncclBroadcast"
            calls = [(t.data_ptr(), t.data_ptr(), t.nbytes, _BYTE, writer) for t in tensors]
        else:
            name = "ncclSend" if is_writer else "ncclRecv"
            calls = [(t.data_ptr(), t.nbytes, _BYTE, peer) for t in tensors]
        return self._queue(tensors, name, calls, reads=is_writer)

    def all_reduce(self, tensor: torch.Tensor, op: str) -> Wait:
        return self._reduce("ncclAllReduce", tensor, tensor, op)

    def reduce_scatter(self, result: torch.Tensor, tensor: torch.Tensor, op: str) -> Wait:
        return self._reduce("ncclReduceScatter", result, tensor, op)

    def _reduce(self, name: str, result: torch.Tensor, tensor: torch.Tensor, op: str) -> Wait:
        call = tensor.data_ptr(), result.data_ptr(), result.numel(), DTYPES[tensor.dtype], OPS[op]
        return self._queue([result, tensor], name, [call], reads=True)

    def all_gather(self, result: torch.Tensor, tensor: torch.Tensor) -> Wait:
        call = tensor.data_ptr(), result.data_ptr(), tensor.nbytes, _BYTE
        return self._queue([result, tensor], "ncclAllGather", [call], reads=True)

    def allocate(self, layout: packing.Layout) -> packing.Allocation:
        return self._transfers.allocate(layout)

    def check(self) -> None:
        self._all.check()

    def abort(self) -> None:
        self._all.abort()
