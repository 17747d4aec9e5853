"""What the driver calls in the actor that is the hub of its host."""

import asyncio
import functools
from typing import Any

from ray_asyncdag.base.background import cancel_all, supervisor
from ray_asyncdag.protocol import forking
from ray_asyncdag.protocol.control import ControlConnection, Signal
from ray_asyncdag.protocol.hub import Hub
from ray_asyncdag.protocol.topology import HostLayout
from ray_asyncdag.transport import network, shared_memory

_hubs: dict[str, "_ServedHub"] = {}


def open_hub(
    instance: object,
    session_id: str,
    max_memory: int | None,
    settings: network.Settings,
    layout: HostLayout,
    driver: network.Endpoint,
    control_name: int,
) -> tuple[shared_memory.Address, network.Endpoint]:
    async def open_it() -> tuple[shared_memory.Address, network.Endpoint]:
        control = ControlConnection(await network.dial(driver, control_name, settings))
        try:
            hub = Hub(layout, max_memory, settings, {})
        except BaseException:
            control.close()
            raise
        _hubs[session_id] = _ServedHub(hub, control)
        supervisor.spawn(_hubs[session_id].follow_driver(session_id))
        assert hub.port is not None
        return hub.file_server.address, hub.port.endpoint

    forking.set_up()
    return supervisor.run(open_it())


def connect_hub(instance: object, session_id: str, endpoints: dict[int, network.Endpoint]) -> None:
    """Call once the host's actors have joined."""
    if served := _hubs.get(session_id):
        supervisor.run(served.connect(endpoints))


def call_routers(instance: object, session_id: str, method: str, *args: Any) -> Any:
    if (served := _hubs.get(session_id)) is None or served.hub.routers is None:
        raise ConnectionError("The graph has ended.")
    return supervisor.run(getattr(served.hub.routers, method)(*args))


class _ServedHub:
    def __init__(self, hub: Hub, control: ControlConnection) -> None:
        self.hub, self._control = hub, control
        self._connecting: list[asyncio.Task[None]] = []

    async def connect(self, endpoints: dict[int, network.Endpoint]) -> None:
        on_lost_host = functools.partial(self._control.send, Signal.LOST_HOST)
        self._connecting.append(asyncio.create_task(self.hub.connect(endpoints, on_lost_host)))
        await asyncio.wait(self._connecting)
        if not self._connecting[0].cancelled():
            self._connecting[0].result()
            await self.hub.stop_admitting()

    async def follow_driver(self, session_id: str) -> None:
        try:
            async for _trim in self._control.signals():
                self.hub.memory.trim()
        finally:
            del _hubs[session_id]
            await cancel_all(self._connecting)
            await self.hub.close()
            self._control.close()
