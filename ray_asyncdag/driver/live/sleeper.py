"""Lets one thread wait for the progress of any of several graphs."""

import contextlib
import queue
import select

from ray_asyncdag.driver.live.listener import EACH_WRITE
from ray_asyncdag.driver.live.live_graph import LiveGraph

# For a process that has no descriptor to spare.
_POLL_SECONDS = 0.001


class Sleeper:
    def __init__(self, graphs: list[LiveGraph]) -> None:
        self.graphs = graphs
        self._drivers = [graph.driver for graph in graphs]
        self._epoll: select.epoll | None = None
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    def progress(self) -> list[int]:
        """Read this before looking at the results, and pass it to `sleep`."""
        return [driver.progress for driver in self._drivers]

    def linger(self, seen: list[int]) -> bool:
        """Waits only for news that may be microseconds away."""
        drivers = self._drivers
        return any(
            each.linger_or_arm(n, drivers, False) for each, n in zip(drivers, seen, strict=True)
        )

    def sleep(self, seen: list[int], timeout: float) -> None:
        if len(self._drivers) == 1 and self._drivers[0].is_open:
            self._drivers[0].wait_for_progress(seen[0], timeout)
        elif self.linger(seen):
            return
        elif any(graph.listeners.eventfd is not None for graph in self.graphs):
            try:
                self._open_epoll().poll(timeout)
            except OSError:
                self._wait_for_wake(min(timeout, _POLL_SECONDS))
        else:
            self._wait_for_wake(timeout)

    def _open_epoll(self) -> select.epoll:
        """Nobody reads the eventfds, so a new epoll reports a write that came before it too."""
        if self._epoll is None:
            self._epoll = select.epoll()
            for graph in self.graphs:
                if (eventfd := graph.listeners.eventfd) is not None:
                    self._epoll.register(eventfd, EACH_WRITE)
        return self._epoll

    def _wait_for_wake(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=timeout)

    def wake(self) -> None:
        """Any thread may call this."""
        self._wakes.put(None)
        for driver in self._drivers:
            driver.wake()

    def close(self) -> None:
        if self._epoll is not None:
            self._epoll.close()
