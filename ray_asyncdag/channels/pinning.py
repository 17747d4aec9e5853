"""Page-locks the arena blocks that a GPU copies to and from, which makes those copies direct.

Only the engine's mapping is locked, which no user's array points into. A user's `non_blocking` copy
from locked memory would return before it has read, and the block could be reused under it.

Without cuda-bindings, or where locking fails, the driver stages the copies, which is only slower.
"""

import contextlib
import threading

from ray_asyncdag import _native
from ray_asyncdag.channels.devices import own_gpu

_SMALLEST_BYTES = 1 << 18
_MOST_BYTES = 1 << 30

_lock = threading.RLock()
# For each locked address, what `_native.pages_of` said, which keeps it mapped; and the GPU.
_pinned: dict[int, tuple[tuple[_native.Memory, int, int, int], int]] = {}
_has_failed = False


def pin(lease: _native.Lease, gpu: int) -> None:
    global _has_failed
    cuda = own_gpu.driver_calls()
    if _has_failed or cuda is None or not (pages := _native.pages_of(lease)):
        return
    _, start, size, _ = pages
    with _lock:
        if start in _pinned and _pinned[start][0] == pages:
            return
        # A trimmed block has new pages, and the GPU would still use the old ones.
        _unpin(start)
        if size < _SMALLEST_BYTES or size + _pinned_bytes() > _MOST_BYTES:
            return
        try:
            with cuda.on_gpu(gpu):
                cuda.pin(start, size)
        except cuda.CudaError:
            _has_failed = True
        else:
            _pinned[start] = pages, gpu


def _pinned_bytes() -> int:
    return sum(size for (_, _, size, _), _ in _pinned.values())


def unpin_all(memory: _native.Memory) -> None:
    with _lock:
        for start in [start for start, (pages, _) in _pinned.items() if pages[0] is memory]:
            _unpin(start)


def _unpin(start: int) -> None:
    if start in _pinned:
        cuda = own_gpu.driver_calls()
        # It fails once the GPU has faulted, which must not stop a teardown.
        with contextlib.suppress(cuda.CudaError), cuda.on_gpu(_pinned[start][1]):
            cuda.unpin(start)
        del _pinned[start]
