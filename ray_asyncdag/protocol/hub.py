"""A graph's shared memory on one host, and that host's gateway to the others.

The driver is its own host's hub. On every other host one of the graph's actors is. Everything
here runs on the supervisor.
"""

import asyncio
import contextlib
import socket
from collections.abc import Callable

from ray_asyncdag import _native
from ray_asyncdag.protocol.native_thread import NativeThread
from ray_asyncdag.protocol.routers import Routers
from ray_asyncdag.protocol.topology import DRIVERS_HOST, HostLayout
from ray_asyncdag.transport import network, shared_memory


class Hub:
    def __init__(
        self,
        layout: HostLayout,
        max_memory: int | None,
        settings: network.Settings,
        eventfds: dict[int, int],
    ) -> None:
        """`eventfds` are those that exist already."""
        self._layout, self._settings = layout, settings
        self._sockets: dict[int, socket.socket] = {}
        self._gateway: NativeThread | None = None
        self.routers: Routers | None = None
        # An exception that the user keeps also keeps this object, so nothing waits for its end.
        with contextlib.ExitStack() as until_closed, contextlib.ExitStack() as files:
            self._budget = until_closed.enter_context(shared_memory.budget_for(max_memory))
            self._region = files.enter_context(shared_memory.new_region()).fileno()
            self.eventfds = {
                process: eventfds.get(process)
                or files.enter_context(shared_memory.new_eventfd()).fileno()
                for process in [*layout.bells, layout.gateway]
            }
            self.memory = self.view(layout.gateway)
            until_closed.callback(self.memory.close)
            # Routers end before the hub leaves, and a replica marks itself as present.
            present = {*layout.bells, layout.gateway} - layout.routers.keys()
            self.memory.mark_left([*set(range(layout.shape["processes"])) - present])
            self.port = network.Port(settings) if layout.peers else None
            try:
                self.file_server = shared_memory.FileServer(
                    {process: self._descriptors_for(process) for process in layout.bells}
                )
            except BaseException:
                if self.port is not None:
                    self.port.abandon()
                raise
            self._files, self._until_closed = files.pop_all(), until_closed.pop_all()

    def view(self, process: int) -> _native.Memory:
        return _native.Memory(self._region, self._budget, self._layout.shape, process)

    def _descriptors_for(self, process: int) -> list[int]:
        bells = (self.eventfds[each] for each in sorted(self._layout.bells[process]))
        return [self._region, self._budget, *bells]

    async def connect(
        self, endpoints: dict[int, network.Endpoint], on_lost_host: Callable[[int], None]
    ) -> None:
        """Each host dials its peers that have a lower number, and is dialled by the others."""
        layout, files = self._layout, (self._region, self._budget)
        if layout.routers:
            self.routers = Routers(layout, files, self.eventfds, self._settings, on_lost_host)
        if self.port is None:
            return

        async def dial(host: int) -> None:
            self._sockets[host] = await network.dial(endpoints[host], layout.index, self._settings)

        dialling = (dial(host) for host in layout.peers if host < layout.index)
        for outcome in await asyncio.gather(*dialling, return_exceptions=True):
            if outcome is not None:
                raise outcome
        callers = [host for host in layout.peers if host > layout.index]
        await self.port.until_admitted(callers)
        self._sockets |= {host: self.port.connections.pop(host) for host in callers}
        gateway = _native.Gateway(
            *files,
            layout.shape,
            dict(
                process=layout.gateway,
                tells_marks=layout.index == DRIVERS_HOST,
                exports=layout.exports,
                imports=layout.imports,
            ),
            self.eventfds,
            {host: connection.fileno() for host, connection in self._sockets.items()},
        )
        self._gateway = NativeThread(gateway, on_lost_host)

    def raise_if_unable_to_admit(self) -> None:
        for acceptor in filter(None, (self.file_server, self.port)):
            acceptor.raise_if_failed()

    async def stop_admitting(self) -> None:
        await self.file_server.close()
        if self.port is not None:
            await self.port.close()
        if self.routers is None:
            self._files.close()

    async def close(self) -> None:
        if routers := self.routers:
            self.routers = None
            await routers.close()
        await self.stop_admitting()
        if (gateway := self._gateway) is not None:
            self._gateway = None
            await gateway.stop()
        for connection in self._sockets.values():
            connection.close()
        self.memory.leave()
        self.memory.refund_budget()
        self._until_closed.close()
