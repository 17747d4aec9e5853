"""Calls back on the watcher's thread when something about a graph is done."""

import asyncio
import contextvars

from ray_asyncdag.base.background import running_loop, watcher
from ray_asyncdag.base.locks import Lock
from ray_asyncdag.driver.live.lifecycle import Lifecycle
from ray_asyncdag.driver.live.listener import Callback, Listeners, Watched


class BackgroundWatch:
    def __init__(self, listeners: Listeners, life: Lifecycle) -> None:
        self._listeners, self._life = listeners, life
        self._lock = Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    def when_done(self, watched: Watched, callback: Callback) -> None:
        with self._lock:
            # Starting a thread for each callback would cost far more than the execution.
            loop = self._loop = self._loop or watcher.spawn(self._until_ended())
            if running_loop() is loop:
                self._watch(watched, callback)
            else:
                loop.call_soon_threadsafe(self._watch, watched, callback)

    def _watch(self, watched: Watched, callback: Callback) -> None:
        self._listeners.here().watch(watched, callback, contextvars.Context())

    async def _until_ended(self) -> None:
        await asyncio.wrap_future(self._life.has_ended)
        with self._lock:
            self._loop = None
        # Everything is done by now, so the callbacks that were already sent here run before this.
        await asyncio.sleep(0)
        await self._listeners.here().until(lambda: True)
