"""Finds out from the kernel whether other programs keep a thread off the CPU."""

import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

_RECENT_NANOSECONDS = 10**10
# Threads that only share cores with the graph's other actors wait less than this.
_WAIT_FOR_EACH_RUN = 5
_SMALLEST_SHARE, _SHORTEST_NANOSECONDS = 0.1, 3 * 10**8


class Starvation(NamedTuple):
    # Of the recent past, the share in which the thread was ready to run but had no core.
    share: float
    niceness: int


class CpuWait:
    """Watches the thread that makes it."""

    def __init__(self) -> None:
        self._thread = threading.get_native_id()
        self._samples = deque([self._sample()], maxlen=1000)

    def _sample(self) -> tuple[int, int, int]:
        try:
            counts = Path(f"/proc/self/task/{self._thread}/schedstat").read_text().split()
        except OSError:
            # A sandbox's kernel may keep no such counts.
            counts = ["0", "0"]
        return time.monotonic_ns(), int(counts[0]), int(counts[1])

    def starvation(self) -> Starvation | None:
        self._samples.append(latest := self._sample())
        samples = list(self._samples)
        old = [each for each in samples if latest[0] - each[0] > _RECENT_NANOSECONDS] or samples[:1]
        elapsed, ran, waited = (new - then for new, then in zip(latest, old[-1], strict=True))
        if waited <= max(
            _WAIT_FOR_EACH_RUN * ran, _SMALLEST_SHARE * elapsed, _SHORTEST_NANOSECONDS
        ):
            return None
        return Starvation(waited / elapsed, os.getpriority(os.PRIO_PROCESS, self._thread))
