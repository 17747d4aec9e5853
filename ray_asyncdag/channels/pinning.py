"""Page-locks the arena blocks that a GPU copies to and from, which makes those copies direct.

Without CuPy, or where locking fails, the copies are staged by the CUDA driver and only slower.
"""

import functools
import importlib.util
import threading
from typing import Any

from ray_asyncdag import _native

_SMALLEST_BYTES = 1 << 18
_MOST_BYTES = 1 << 30
_PORTABLE = 1

_lock = threading.RLock()
# What `_native.pages_under` said when each address was locked. It keeps the pages mapped.
_pinned: dict[int, tuple[_native.Memory, int, int, int]] = {}
_has_failed = False


@functools.cache
def _runtime() -> Any:
    return (
        importlib.import_module("cupy.cuda.runtime") if importlib.util.find_spec("cupy") else None
    )


def pin(lease: Any) -> None:
    global _has_failed
    pages = memory, address, size, _ = _native.pages_under(lease)
    with _lock:
        if _pinned.get(address) == pages:
            return
        # A trimmed block has new pages, and the GPU would still use the old ones.
        _unpin(address)
        is_worth_it = _SMALLEST_BYTES <= size <= _MOST_BYTES - sum(p[2] for p in _pinned.values())
        if not is_worth_it or _has_failed or memory.has_left or _runtime() is None:
            return
        try:
            _runtime().hostRegister(address, size, _PORTABLE)
        except _runtime().CUDARuntimeError:
            _has_failed = True
        else:
            _pinned[address] = pages


def unpin_all(memory: _native.Memory) -> None:
    with _lock:
        for address in [address for address, pages in _pinned.items() if pages[0] is memory]:
            _unpin(address)


def _unpin(address: int) -> None:
    if address in _pinned:
        _runtime().hostUnregister(address)
        del _pinned[address]
