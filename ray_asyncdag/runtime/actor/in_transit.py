"""Lets a transfer read an actor's own tensors in place, and keeps other calls from spoiling it.

The actor's lock cannot do that: a transfer waits for its reader, who may be waiting for a plain
call to this actor. So a call that wants to start waits a moment for the transfer, and then takes a
snapshot, which replaces whatever the readers have received.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

_PATIENCE_SECONDS = 0.02
_SLOWEST_BYTES_PER_SECOND = 500e6

# Weak, because an execution that fails after its announcement never transmits.
_guards: set["weakref.ref[Guard]"] = set()


class Guard:
    def __init__(self, tensors: list[Any], on_snapshot: Callable[[], None]) -> None:
        """Call with the actor's lock held."""
        self.snapshot: list[Any] | None = None
        self._tensors, self._on_snapshot = tensors, on_snapshot
        self._under_way = threading.Lock()
        self._under_way.acquire()
        self._entry = weakref.ref(self, _guards.discard)
        _guards.add(self._entry)

    def end(self) -> None:
        """Call once the transfer is over, or queued ahead of all later work on the GPU."""
        _guards.discard(self._entry)
        self._under_way.release()

    def protect(self, may_wait: bool) -> None:
        size = sum(tensor.nbytes for tensor in self._tensors)
        patience = _PATIENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        if not self._under_way.acquire(timeout=patience if may_wait else 0):
            # The call may give a tensor new data, and the transfer still reads the old.
            self._tensors = [tensor.detach() for tensor in self._tensors]
            copies = [tensor.clone() for tensor in self._tensors]
            # If another thread was first, its call may have changed the tensors meanwhile.
            self.snapshot = self.snapshot or copies
            self._on_snapshot()
        _guards.discard(self._entry)


def protect(may_wait: bool) -> None:
    """Call before any other code of the user's runs. The thread that transmits must not wait."""
    for entry in list(_guards):
        if guard := entry():
            guard.protect(may_wait)
