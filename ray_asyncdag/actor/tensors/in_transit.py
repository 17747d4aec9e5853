"""Lets a transfer read an actor's own tensors in place, and keeps other calls from spoiling it.

The actor's lock cannot do that: a transfer waits for its reader, who may be waiting for a plain
call to this actor. So a call that wants to start waits a moment for the transfer, and then takes a
snapshot, which replaces whatever the readers have received.
"""

import time
import weakref
from typing import Any

_PATIENCE_SECONDS = 0.02
_SLOWEST_BYTES_PER_SECOND = 500e6
_POLL_SECONDS = 200e-6

# Not a WeakSet, which one thread cannot list while another adds to it.
edges: set["weakref.ref[InTransit]"] = set()


class InTransit:
    """Of one edge. Its writer sets `tensors` under the actor's lock, and clears them once sent."""

    def __init__(self, must_copy: bool) -> None:
        self.must_copy = must_copy
        self.tensors: list[Any] | None = None
        self.snapshot: list[Any] | None = None
        edges.add(weakref.ref(self, edges.discard))

    def end(self) -> list[Any] | None:
        """Call once the transfer is over, or queued ahead of all later work on the GPU."""
        snapshot, self.tensors, self.snapshot = self.snapshot, None, None
        return snapshot

    def protect(self, may_wait: bool) -> None:
        if (tensors := self.tensors) is None:
            return
        size = sum(tensor.nbytes for tensor in tensors)
        deadline = time.monotonic() + _PATIENCE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND
        while may_wait and self._is_exposed(tensors) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        if not self._is_exposed(tensors):
            return
        copies = [tensor.clone() for tensor in tensors]
        # If another thread was first, its call may have changed the tensors meanwhile.
        if self._is_exposed(tensors):
            # Calls do meet this edge's transfers, so copies spare them the wait from now on.
            self.snapshot, self.must_copy = copies, True

    def _is_exposed(self, tensors: list[Any]) -> bool:
        return self.tensors is tensors and self.snapshot is None


def protect(may_wait: bool) -> None:
    """Call before any other code of the user's runs. The thread that transmits must not wait."""
    for entry in list(edges):
        if in_transit := entry():
            in_transit.protect(may_wait)
