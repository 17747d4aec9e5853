"""An actor's duty as the hub of its host. The public functions are what the driver calls."""

import asyncio
import functools

from ray_asyncdag.channels import network, shared_memory
from ray_asyncdag.runtime import encryption, forking
from ray_asyncdag.runtime.background import cancel_all, supervisor
from ray_asyncdag.runtime.hub import Hub
from ray_asyncdag.runtime.link import Link, Signal
from ray_asyncdag.runtime.topology import HostLayout

_hubs: dict[str, "_Hosting"] = {}


def open_hub(
    instance: object,
    session_id: str,
    layout: HostLayout,
    max_memory: int | None,
    terms: network.Terms,
    driver: network.Endpoint,
    link_name: int,
) -> tuple[shared_memory.Address, network.Endpoint]:
    async def open_it() -> tuple[shared_memory.Address, network.Endpoint]:
        link = Link(await network.dial(driver, link_name, terms, encryption.wrap))
        try:
            hub = Hub(layout, shared_memory.budget_for(max_memory), terms, {})
        except BaseException:
            link.close()
            raise
        _hubs[session_id] = _Hosting(hub, link)
        supervisor.spawn(_hubs[session_id].follow_driver(session_id))
        assert hub.port is not None
        return hub.handover.address, hub.port.endpoint

    forking.guard()
    return supervisor.run(open_it())


def connect_hub(instance: object, session_id: str, endpoints: dict[int, network.Endpoint]) -> None:
    """Call once the host's actors have joined."""
    if hosting := _hubs.get(session_id):
        supervisor.run(hosting.connect(endpoints))


class _Hosting:
    def __init__(self, hub: Hub, link: Link) -> None:
        self._hub, self._link = hub, link
        self._connecting: list[asyncio.Task[None]] = []

    async def connect(self, endpoints: dict[int, network.Endpoint]) -> None:
        on_lost_host = functools.partial(self._link.send, Signal.LOST_HOST)
        self._connecting.append(asyncio.create_task(self._hub.connect(endpoints, on_lost_host)))
        await asyncio.wait(self._connecting)
        if not self._connecting[0].cancelled():
            self._connecting[0].result()
            await self._hub.stop_admitting()

    async def follow_driver(self, session_id: str) -> None:
        try:
            async for _trim in self._link.signals():
                self._hub.memory.trim()
        finally:
            del _hubs[session_id]
            await cancel_all(self._connecting)
            await self._hub.close()
            self._link.close()
