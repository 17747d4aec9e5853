"""Runs a gateway, or a host's routers, on a thread that the supervisor can stop."""

import asyncio
from collections.abc import Callable

from ray_asyncdag import _native
from ray_asyncdag.base.background import call_on, logger, start_thread


class NativeThread:
    def __init__(
        self, work: _native.Gateway | _native.RouterThread, on_lost_host: Callable[[int], None]
    ) -> None:
        """`on_lost_host` is called on this loop, with the host that can no longer be reached."""
        self._work, self._has_ended = work, asyncio.Event()
        name = "gateway" if isinstance(work, _native.Gateway) else "routers"
        start_thread(name, self._run, asyncio.get_running_loop(), on_lost_host)

    def _run(self, loop: asyncio.AbstractEventLoop, on_lost_host: Callable[[int], None]) -> None:
        try:
            if breakage := self._work.run():
                logger.debug("The connection to host %d ended: %s", *breakage)
                call_on(loop, on_lost_host, breakage[0])
        except Exception:
            logger.exception("A graph's routers failed.")
            call_on(loop, on_lost_host, 0)
        call_on(loop, self._has_ended.set)

    async def stop(self) -> None:
        self._work.stop()
        await self._has_ended.wait()
