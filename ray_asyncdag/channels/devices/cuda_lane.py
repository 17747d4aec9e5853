"""The CUDA stream on which an actor queues all its transfers, so they keep their order on the GPU.

By default it is the compute stream, which orders everything with no synchronization at all. With
overlap it is one side stream, and events order the two.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import torch

from ray_asyncdag.channels.devices.transport import Wait, no_wait

# A host that runs far ahead of its GPU fills the driver's launch queue and blocks inside NCCL.
_MOST_UNFINISHED = 32
_POLL_SECONDS = 50e-6


class CudaLane:
    def __init__(self, device: torch.device, overlaps: bool) -> None:
        self.device = device
        self.is_closed = threading.Event()
        self._side = torch.cuda.Stream(device) if overlaps else None
        self._unfinished: deque[torch.cuda.Event] = deque()

    def allocating(self) -> contextlib.AbstractContextManager[object]:
        """Memory from the compute stream's pool may still be in use by kernels queued there."""
        return torch.cuda.stream(self._side) if self._side else contextlib.nullcontext()

    def queue(
        self, tensors: Sequence[torch.Tensor], start: Callable[[int], object], reads: bool
    ) -> Wait:
        """`start` gets the stream's address. `reads` says that compute produces the tensors."""
        self._keep_close_to_gpu()
        compute = torch.cuda.current_stream(self.device)
        stream = self._side or compute
        if self._side and reads:
            stream.wait_stream(compute)
        with torch.cuda.device(self.device):
            start(stream.cuda_stream)
        done = stream.record_event()
        self._unfinished.append(done)
        if not self._side:
            return no_wait
        for tensor in tensors:
            tensor.record_stream(stream if reads else compute)
        return lambda: torch.cuda.current_stream(self.device).wait_event(done)

    def _keep_close_to_gpu(self) -> None:
        if len(self._unfinished) >= _MOST_UNFINISHED:
            # Polled, because synchronize() would never return after a peer's death.
            while not self._unfinished[0].query():
                if self.is_closed.wait(_POLL_SECONDS):
                    raise RuntimeError("the graph has ended")
            self._unfinished.popleft()

    def finish(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for event in list(self._unfinished)[-1:]:
            while not event.query() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
