"""Calls back from a background thread when something about a graph has become true."""

import asyncio
import threading
from collections.abc import Callable

from ray_asyncdag.runtime.background import callback_runner
from ray_asyncdag.runtime.driver.live_graph import LiveGraph


class BackgroundWatch:
    def __init__(self, graph: LiveGraph) -> None:
        self._graph = graph
        self._keeps_thread = threading.Lock()

    def when(self, holds: Callable[[], bool], callback: Callable[[], None]) -> None:
        """`holds` may change only with the driver's progress."""
        # Starting a thread for each callback would cost far more than the execution.
        if self._keeps_thread.acquire(blocking=False):
            callback_runner.spawn(_until_ended(self._graph))
        callback_runner.spawn(_call_when(self._graph, holds, callback))


async def _until_ended(graph: LiveGraph) -> None:
    await asyncio.wrap_future(graph.has_ended)


async def _call_when(
    graph: LiveGraph, holds: Callable[[], bool], callback: Callable[[], None]
) -> None:
    if not holds():
        await graph.listeners.here().until(holds)
    callback()
