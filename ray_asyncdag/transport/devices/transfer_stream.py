"""The CUDA stream on which an actor queues all its transfers, so they keep their order on the GPU.

By default it is the compute stream, which orders everything with no synchronization at all. With
overlap it is one side stream. A transfer there may wait for a peer's CPU, which may be waiting for
a plain call to this actor, so it is the CPU that waits for it and never the compute stream.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

from ray_asyncdag.gpu import own_gpu
from ray_asyncdag.transport.devices import packing
from ray_asyncdag.transport.devices.transport import Wait, no_wait

# A CPU that runs far ahead of its GPU fills the driver's launch queue and blocks inside NCCL.
_MOST_UNFINISHED = 32
_POLL_SECONDS = 50e-6


class TransferStream:
    def __init__(self, device: torch.device, overlaps: bool, waits_on_cpu: bool) -> None:
        """With `waits_on_cpu`, no method can start on a tensor that an abort then cuts short."""
        self.device = device
        self._waits_on_cpu = waits_on_cpu or overlaps
        self.is_closed = False
        self._side = torch.cuda.Stream(device) if overlaps else None
        self.unfinished: deque[torch.cuda.Event] = deque()

    def allocate(self, layout: packing.Layout) -> packing.Allocation:
        if not self._side:
            return packing.allocate(layout, self.device)
        # Memory from the compute stream's pool may still be in use by kernels queued there.
        with torch.cuda.stream(self._side):
            return packing.allocate(layout, self.device)

    def queue(
        self, tensors: Sequence[torch.Tensor], start: Callable[[int], object], reads: bool
    ) -> Wait:
        """`start` gets the stream's address. `reads` says that compute produces the tensors."""
        if len(self.unfinished) >= _MOST_UNFINISHED:
            self._wait_on_cpu(self.unfinished[0])
            self.unfinished.popleft()
        compute = torch.cuda.current_stream(self.device)
        stream = self._side or compute
        if self._side:
            if reads:
                stream.wait_stream(compute)
            for tensor in tensors:
                tensor.record_stream(stream if reads else compute)
        try:
            start(stream.cuda_stream)
        finally:
            self.unfinished.append(done := stream.record_event())
        return functools.partial(self._wait_on_cpu, done) if self._waits_on_cpu else no_wait

    def _has_happened(self, event: torch.cuda.Event) -> bool:
        # Torch's query keeps the GIL, and may wait for a thread that is inside the driver.
        if cuda := own_gpu.driver_calls():
            with cuda.on_gpu(self.device.index):
                return bool(cuda.has_happened(event.cuda_event))
        with torch.cuda.device(self.device):
            return bool(event.query())

    def _wait_on_cpu(self, event: torch.cuda.Event) -> None:
        # Polled, because synchronize() would never return after a peer's death.
        while not self.is_closed and not self._has_happened(event):
            time.sleep(_POLL_SECONDS)
        # An abort makes a transfer look finished.
        self.raise_if_closed()

    def is_idle(self) -> bool:
        return not self.unfinished or self._has_happened(self.unfinished[-1])

    def wait_until_idle(self) -> None:
        if self.unfinished:
            self._wait_on_cpu(self.unfinished[-1])

    def check(self) -> None:
        """Raises if the GPU has faulted, since peers would wait for its transfers for ever."""
        if cuda := own_gpu.driver_calls():
            with cuda.on_gpu(self.device.index):
                cuda.ignore_captures_of_other_threads()
            self.is_idle()

    def close(self) -> None:
        self.is_closed = True

    def raise_if_closed(self) -> None:
        if self.is_closed:
            raise RuntimeError("the graph has ended")
