"""A graph's shared memory on one host, and that host's gateway to the others.

The driver is its own host's hub. On every other host one of the graph's actors is. Everything
here runs on the supervisor.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable

from ray_asyncdag import _native
from ray_asyncdag.channels import network, shared_memory
from ray_asyncdag.runtime import encryption
from ray_asyncdag.runtime.background import call_on, logger
from ray_asyncdag.runtime.topology import HostLayout


class Hub:
    def __init__(
        self,
        layout: HostLayout,
        budget: shared_memory.Budget,
        terms: network.Terms,
        eventfds: dict[int, int],
    ) -> None:
        """`eventfds` are those that exist already."""
        self._layout, self._budget, self._terms = layout, budget, terms
        self._sockets: dict[int, socket.socket] = {}
        self._gateway: _native.Gateway | None = None
        self._has_gateway_ended = asyncio.Event()
        with contextlib.ExitStack() as files:
            self._region = files.enter_context(shared_memory.new_region()).fileno()
            self.eventfds = {
                seat: eventfds.get(seat)
                or files.enter_context(shared_memory.new_eventfd()).fileno()
                for seat in [*layout.bells, layout.gateway.seat]
            }
            self.memory = self.view(layout.gateway.seat)
            self.memory.mark_left([s for s in range(layout.gateway.seat) if s not in layout.bells])
            self.port = network.Port(terms, encryption.wrap) if layout.peers else None
            self.handover = shared_memory.Handover(
                {seat: self._descriptors_for(seat) for seat in layout.bells}
            )
            self._files = files.pop_all()

    def view(self, seat: int) -> _native.Memory:
        return _native.Memory(self._region, self._budget.file.fileno(), self._layout.shape, seat)

    def _descriptors_for(self, seat: int) -> list[int]:
        bells = (self.eventfds[each] for each in sorted(self._layout.bells[seat]))
        return [self._region, self._budget.file.fileno(), *bells]

    async def connect(
        self, endpoints: dict[int, network.Endpoint], on_lost_host: Callable[[int], None]
    ) -> None:
        """Each host dials its peers that have a lower number, and is dialled by the others."""
        layout = self._layout
        if self.port is None:
            return

        async def dial(host: int) -> None:
            self._sockets[host] = await network.dial(
                endpoints[host], layout.index, self._terms, encryption.wrap
            )

        dialling = (dial(host) for host in layout.peers if host < layout.index)
        for outcome in await asyncio.gather(*dialling, return_exceptions=True):
            if outcome is not None:
                raise outcome
        callers = [host for host in layout.peers if host > layout.index]
        await self.port.until_admitted(callers)
        self._sockets |= {host: self.port.connections.pop(host) for host in callers}
        self._gateway = _native.Gateway(
            self._region,
            self._budget.file.fileno(),
            layout.shape,
            layout.gateway,
            self.eventfds,
            {host: connection.fileno() for host, connection in self._sockets.items()},
        )
        arguments = self._gateway, asyncio.get_running_loop(), on_lost_host
        threading.Thread(
            target=self._carry, args=arguments, name="ray_asyncdag-gateway", daemon=True
        ).start()

    def _carry(
        self,
        gateway: _native.Gateway,
        loop: asyncio.AbstractEventLoop,
        on_lost_host: Callable[[int], None],
    ) -> None:
        if breakage := gateway.run():
            logger.debug("The connection to host %d ended: %s", *breakage)
            call_on(loop, on_lost_host, breakage[0])
        call_on(loop, self._has_gateway_ended.set)

    def raise_if_unable_to_admit(self) -> None:
        for acceptor in filter(None, (self.handover, self.port)):
            acceptor.raise_if_failed()

    async def stop_admitting(self) -> None:
        await self.handover.close()
        if self.port is not None:
            await self.port.close()
        self._files.close()

    async def close(self) -> None:
        await self.stop_admitting()
        if (gateway := self._gateway) is not None:
            self._gateway = None
            gateway.stop()
            await self._has_gateway_ended.wait()
        for connection in self._sockets.values():
            connection.close()
        self.memory.leave()
        self.memory.refund_budget()
        self.memory.close()
