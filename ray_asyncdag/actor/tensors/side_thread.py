"""Runs blocking calls for an event loop, as if on the loop's own thread."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any

from ray_asyncdag.actor import thread_settings


class SideThread:
    """Not the loop's default executor, which the user's calls may fill. It ends when dropped."""

    def __init__(self) -> None:
        self._executor = concurrent.futures.ThreadPoolExecutor(1, "ray_asyncdag-transfers")
        self._applied: thread_settings.Settings = {}

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        settings = thread_settings.capture()
        changes, self._applied = thread_settings.changes(self._applied, settings), settings

        def call() -> Any:
            thread_settings.apply(changes)
            return function(*args)

        return await asyncio.wrap_future(self._executor.submit(call))
