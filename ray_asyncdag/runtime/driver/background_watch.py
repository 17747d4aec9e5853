"""Calls back on the watcher's thread when something about a graph is done."""

import asyncio
import contextvars
import threading

from ray_asyncdag.runtime.background import watcher
from ray_asyncdag.runtime.driver.listener import Callback, Watched
from ray_asyncdag.runtime.driver.live_graph import LiveGraph


class BackgroundWatch:
    def __init__(self, graph: LiveGraph) -> None:
        self._graph = graph
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def when_done(self, watched: Watched, callback: Callback) -> None:
        with self._lock:
            # Starting a thread for each callback would cost far more than the execution.
            loop = self._loop = self._loop or watcher.spawn(self._until_ended())
            if asyncio._get_running_loop() is loop:
                self._watch(watched, callback)
            else:
                loop.call_soon_threadsafe(self._watch, watched, callback)

    def _watch(self, watched: Watched, callback: Callback) -> None:
        self._graph.listeners.here().watch(watched, callback, contextvars.Context())

    async def _until_ended(self) -> None:
        await asyncio.wrap_future(self._graph.has_ended)
        with self._lock:
            self._loop = None
        # Everything is done by now, so the callbacks that were already sent here run before this.
        await asyncio.sleep(0)
        await self._graph.listeners.here().until(lambda: True)
