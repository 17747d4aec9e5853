"""GPU memory that two processes share, and the counters that order their streams' use of it.

The memory comes straight from the driver: a handle covers a whole allocation, and torch's tensors
are slices of larger ones. The counters lie in shared CPU memory. Interprocess events would do the
same, but a stream that waits for the event of a process that has died can never be freed.
"""

import contextlib
import ctypes
import mmap
from typing import Any

from cuda.bindings import driver

from ray_asyncdag.gpu.cuda_driver import checked, on_gpu, pin, unpin

# Each end counts the slots that it has finished with, on a cache line of its own.
_COUNTER_BYTES = 128
_AT_LEAST = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ.value
_WITH_PEER_ACCESS = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
# The driver compares counters cyclically, so they may wrap.
_WRAP = 1 << 32

# The address, the offset in the slots, and the size of a copy.
Piece = tuple[int, int, int]


class CudaSlots:
    def __init__(self, gpu: int, counters_file: int, size: int, handle: bytes | None) -> None:
        """The writer has no handle, and allocates the memory."""
        self._gpu, self._is_writer = gpu, handle is None
        own, peers = (0, _COUNTER_BYTES) if self._is_writer else (_COUNTER_BYTES, 0)
        self._page = mmap.mmap(counters_file, mmap.PAGESIZE)
        self._peers_on_cpu = ctypes.c_uint32.from_buffer(self._page, peers)
        self._own_on_cpu = ctypes.c_uint32.from_buffer(self._page, own)
        page = ctypes.addressof(self._peers_on_cpu) - peers
        with on_gpu(gpu), contextlib.ExitStack() as undo:
            pin(page, mmap.PAGESIZE)
            undo.callback(unpin, page)
            counters = int(checked(driver.cuMemHostGetDevicePointer(page, 0)))
            self._own, self._peers = counters + own, counters + peers
            if handle is None:
                memory = checked(driver.cuMemAlloc(size))
                undo.callback(driver.cuMemFree, memory)
                exported = checked(driver.cuIpcGetMemHandle(memory))
                handle = ctypes.string_at(exported.getPtr(), driver.CU_IPC_HANDLE_SIZE)
            else:
                memory = checked(driver.cuIpcOpenMemHandle(_imported(handle), _WITH_PEER_ACCESS))
                undo.callback(driver.cuIpcCloseMemHandle, memory)
            self.handle, self._memory, self._undo = handle, int(memory), undo.pop_all()

    def queue(self, pieces: list[Piece], after: int, number: int, stream: int) -> None:
        """Copies once the peer has counted to `after`, and then counts to `number`."""
        with on_gpu(self._gpu):
            checked(driver.cuStreamWaitValue32(stream, self._peers, after % _WRAP, _AT_LEAST))
            for address, offset, size in pieces:
                slot = self._memory + offset
                target, source = (slot, address) if self._is_writer else (address, slot)
                checked(driver.cuMemcpyAsync(target, source, size, stream))
            checked(driver.cuStreamWriteValue32(stream, self._own, number % _WRAP, 0))

    def has_counted_to(self, number: int) -> bool:
        """Whether this end's stream has got that far. It does not call CUDA, which could block."""
        return self._own_on_cpu.value == number % _WRAP

    def count_for_peer(self, number: int) -> None:
        self._peers_on_cpu.value = number % _WRAP

    def close(self) -> None:
        with on_gpu(self._gpu):
            self._undo.close()


def _imported(handle: bytes) -> Any:
    imported = driver.CUipcMemHandle()
    ctypes.memmove(imported.getPtr(), handle, driver.CU_IPC_HANDLE_SIZE)
    return imported
