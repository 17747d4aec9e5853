"""Page-locks the arena blocks that a GPU copies to and from, which makes those copies direct.

Only the engine's mapping is locked, which no user's array points into. A user's `non_blocking` copy
from locked memory would return before it has read, and the block could be reused under it.

Without cuda-bindings, or where locking fails, the driver stages the copies, which is only slower.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ray_asyncdag import _native
from ray_asyncdag.base.background import start_thread
from ray_asyncdag.base.locks import Lock
from ray_asyncdag.gpu import own_gpu

_SMALLEST_BYTES = 1 << 18
_MOST_BYTES = 1 << 30
# Locking costs many copies, so a block that was used this recently keeps its place.
_RECENT_SECONDS = 1.0
_SWEEP_SECONDS = 0.25


@dataclass
class _Pin:
    # It keeps the pages mapped.
    memory: _native.Memory
    block: int
    start: int
    size: int
    trims: int
    gpu: int
    users: int = 0
    used_at: float = 0.0

    def is_stale(self) -> bool:
        """Locked pages stay in memory after their block has given them back."""
        return self.memory.has_left or self.memory.trims_of(self.block) != self.trims


_lock = Lock()
_pins: dict[int, _Pin] = {}
_has_failed = _is_sweeping = False


@contextlib.contextmanager
def pinned(lease: _native.Lease, gpu: int) -> Iterator[None]:
    """Copy inside the block, and wait there for the copy to end."""
    with _lock:
        if pin := _pin_for(lease, gpu):
            pin.users += 1
    try:
        yield
    finally:
        if pin:
            with _lock:
                pin.users, pin.used_at = pin.users - 1, time.monotonic()


def _pin_for(lease: _native.Lease, gpu: int) -> _Pin | None:
    global _has_failed, _is_sweeping
    cuda = own_gpu.driver_calls()
    if _has_failed or cuda is None or not (pages := _native.pages_of(lease)):
        return None
    pin = _Pin(*pages, gpu)
    if known := _pins.get(pin.start):
        if (known.size, known.trims) == (pin.size, pin.trims):
            return known
        _unpin(known)
    if pin.size < _SMALLEST_BYTES or not _make_room(pin.size):
        return None
    try:
        with cuda.on_gpu(gpu):
            cuda.pin(pin.start, pin.size)
    except cuda.CudaError as error:
        _has_failed = True
        warn_once(f"CUDA refused to pin memory ({error})")
        return None
    _pins[pin.start] = pin
    if not _is_sweeping:
        start_thread("pins", _sweep, gpu)
        _is_sweeping = True
    return pin


def _make_room(size: int) -> bool:
    excess = size + sum(pin.size for pin in _pins.values()) - _MOST_BYTES
    recent = time.monotonic() - _RECENT_SECONDS
    idle = [pin for pin in _pins.values() if not pin.users and pin.used_at < recent]
    if excess > sum(pin.size for pin in idle):
        warn_once(f"The blocks in use exceed the {_MOST_BYTES >> 20} MiB that may be pinned")
        return False
    for pin in sorted(idle, key=lambda pin: pin.used_at):
        if excess > 0:
            _unpin(pin)
            excess -= pin.size
    return True


@functools.cache
def warn_once(reason: str) -> None:
    logging.getLogger("ray_asyncdag").warning("%s, so some GPU copies are slower.", reason)


def _sweep(gpu: int) -> None:
    """On a thread of its own, since any process may trim a block, and unpinning may block."""
    global _is_sweeping
    cuda = own_gpu.driver_calls()
    with contextlib.suppress(cuda.CudaError), cuda.on_gpu(gpu):
        cuda.ignore_captures_of_other_threads()
    while True:
        time.sleep(_SWEEP_SECONDS)
        with _lock:
            for start in [
                start for start, pin in _pins.items() if not pin.users and pin.is_stale()
            ]:
                _unpin(_pins[start])
            if not _pins:
                _is_sweeping = False
                return


def _unpin(pin: _Pin) -> None:
    cuda = own_gpu.driver_calls()
    # It fails once the GPU has faulted.
    with contextlib.suppress(cuda.CudaError), cuda.on_gpu(pin.gpu):
        cuda.unpin(pin.start)
    del _pins[pin.start]
