"""GPU memory and events that two processes share, through CuPy's binding of the CUDA runtime.

The memory comes straight from cudaMalloc: a handle covers a whole allocation, and torch's tensors
are slices of larger ones.
"""

import threading
from typing import Any

import torch
from cupy.cuda import runtime

from ray_asyncdag.channels.devices.cuda_lane import CudaLane


class CudaSlots:
    def __init__(self, lane: CudaLane) -> None:
        self.device = lane.device
        self.queue, self.allocating, self.finish = lane.queue, lane.allocating, lane.finish
        self._address = 0
        self._events: list[int] = []
        self._is_owner = False
        # Keeps close() from freeing what another thread is just queueing work on.
        self._lock = threading.Lock()

    def create(self, size: int, events: int) -> object:
        flags = runtime.eventInterprocess | runtime.eventDisableTiming
        with torch.cuda.device(self.device):
            self._address, self._is_owner = runtime.malloc(size), True
            self._events = [runtime.eventCreateWithFlags(flags) for _ in range(events)]
            handles = [runtime.ipcGetEventHandle(event) for event in self._events]
            return runtime.ipcGetMemHandle(self._address), handles

    def open(self, handles: Any) -> None:
        memory, events = handles
        with torch.cuda.device(self.device):
            self._address = runtime.ipcOpenMemHandle(memory)
            self._events = [runtime.ipcOpenEventHandle(event) for event in events]

    def _base(self) -> int:
        if not self._address:
            raise RuntimeError("the CUDA IPC edge was closed")
        return self._address

    def copy_in(self, offset: int, address: int, size: int, stream: int) -> None:
        with self._lock:
            runtime.memcpyAsync(self._base() + offset, address, size, runtime.memcpyDefault, stream)

    def copy_out(self, address: int, offset: int, size: int, stream: int) -> None:
        with self._lock:
            runtime.memcpyAsync(address, self._base() + offset, size, runtime.memcpyDefault, stream)

    def record(self, event: int, stream: int) -> None:
        with self._lock:
            runtime.eventRecord(self._events[event], stream)

    def wait(self, event: int, stream: int) -> None:
        with self._lock:
            runtime.streamWaitEvent(stream, self._events[event], 0)

    def close(self) -> None:
        with self._lock, torch.cuda.device(self.device):
            address, self._address = self._address, 0
            while self._events:
                runtime.eventDestroy(self._events.pop())
            if address and self._is_owner:
                runtime.free(address)
            elif address:
                runtime.ipcCloseMemHandle(address)
