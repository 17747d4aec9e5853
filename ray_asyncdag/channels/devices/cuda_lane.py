"""The CUDA stream on which an actor queues all its transfers, so they keep their order on the GPU.

By default it is the compute stream, which orders everything with no synchronization at all. With
overlap it is one side stream, and events order the two.
"""

import functools
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

from ray_asyncdag.channels.devices import own_gpu, packing
from ray_asyncdag.channels.devices.transport import Wait, no_wait

# A host that runs far ahead of its GPU fills the driver's launch queue and blocks inside NCCL.
_MOST_UNFINISHED = 32
_POLL_SECONDS = 50e-6


class CudaLane:
    def __init__(self, device: torch.device, overlaps: bool, waits_on_host: bool) -> None:
        """With `waits_on_host`, no method can start on a tensor that an abort then cuts short."""
        self.device = device
        self._waits_on_host = waits_on_host
        self._is_closed = False
        self._side = torch.cuda.Stream(device) if overlaps else None
        self._unfinished: deque[torch.cuda.Event] = deque()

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
        if len(self._unfinished) >= _MOST_UNFINISHED:
            self._wait_on_host(self._unfinished[0])
            self._unfinished.popleft()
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
            self._unfinished.append(done := stream.record_event())
        if self._waits_on_host:
            return functools.partial(self._wait_on_host, done)
        if self._side:
            return lambda: torch.cuda.current_stream(self.device).wait_event(done)
        return no_wait

    def _wait_on_host(self, event: torch.cuda.Event) -> None:
        # Polled, because synchronize() would never return after a peer's death.
        while not event.query() and not self._is_closed:
            time.sleep(_POLL_SECONDS)
        # An abort makes a transfer look finished.
        self.raise_if_closed()

    def is_idle(self) -> bool:
        with torch.cuda.device(self.device):
            return not self._unfinished or bool(self._unfinished[-1].query())

    def check(self) -> None:
        """Raises if the GPU has faulted, since peers would wait for its transfers for ever."""
        if cuda := own_gpu.driver_calls():
            with cuda.on_gpu(self.device.index):
                cuda.ignore_captures_of_other_threads()
            self.is_idle()

    def finish(self, seconds: float) -> None:
        """Gives queued transfers a while to end, so that a teardown cuts none short."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self.is_idle():
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self._is_closed = True

    def raise_if_closed(self) -> None:
        if self._is_closed:
            raise RuntimeError("the graph has ended")
