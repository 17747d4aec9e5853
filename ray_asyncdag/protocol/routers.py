"""The routers that one hub runs, and the slots through which replicas reach them.

A replica on the hub's host shares its memory. One on another host has a hub of its own, so that its
death takes nobody with it, and here a gateway stands in for it. All this runs on the supervisor.
"""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from ray_asyncdag import _native
from ray_asyncdag.protocol.control import ControlConnection, Signal
from ray_asyncdag.protocol.native_thread import NativeThread
from ray_asyncdag.protocol.topology import HostLayout
from ray_asyncdag.transport import network, shared_memory

# The two hosts that the gateways of a far replica know of.
ROUTERS_HOST, REPLICAS_HOST = 0, 1


@dataclass
class _Slot:
    router: int
    inputs: range
    outputs: range
    eventfd: BinaryIO
    acceptor: shared_memory.FileServer | network.Port
    gateway: NativeThread | None = None
    connection: socket.socket | None = None


class Routers:
    def __init__(
        self,
        layout: HostLayout,
        files: tuple[int, int],
        eventfds: dict[int, int],
        settings: network.Settings,
        on_lost_host: Callable[[int], None],
    ) -> None:
        """`files` are those of the memory and of the budget. They and `eventfds` must stay open."""
        self._shape, self._files, self._eventfds = layout.shape, files, eventfds
        self._settings = settings
        self._slots: dict[int, _Slot] = {}
        self._routers = {
            process: _native.Router(*files, layout.shape, spec, self._bells_of(layout, process))
            for process, spec in layout.routers.items()
        }
        self._thread = NativeThread(_native.RouterThread([*self._routers.values()]), on_lost_host)

    def _bells_of(self, layout: HostLayout, router: int) -> dict[int, int]:
        return {process: self._eventfds[process] for process in layout.bells[router]}

    async def call(self, router: int, method: str, *args: Any) -> Any:
        return getattr(self._routers[router], method)(*args)

    async def open_slot(
        self, router: int, slot: int, rings: tuple[range, range], is_near: bool
    ) -> shared_memory.Address | network.Endpoint:
        """Returns where the replica finds the memory, or else where its gateway calls ours."""
        eventfd = shared_memory.new_eventfd()
        descriptors = [*self._files, self._eventfds[router], eventfd.fileno()]
        acceptor = (
            shared_memory.FileServer({slot: descriptors})
            if is_near
            else network.Port(self._settings)
        )
        self._slots[slot] = _Slot(router, *rings, eventfd, acceptor)
        return acceptor.endpoint if isinstance(acceptor, network.Port) else acceptor.address

    async def take_connection(self, slot: int) -> socket.socket:
        """In the driver, a near replica's connection goes on as its control connection."""
        acceptor = self._slots[slot].acceptor
        await acceptor.until_admitted([slot])
        return acceptor.connections.pop(slot)

    async def start_replica(self, slot: int, most_calls: int) -> None:
        each = self._slots[slot]
        if isinstance(each.acceptor, network.Port):
            await each.acceptor.until_admitted([REPLICAS_HOST])
            each.connection = each.acceptor.connections.pop(REPLICAS_HOST)
            spec = dict(
                process=slot,
                tells_marks=True,
                exports=[dict(ring=ring, hosts=[REPLICAS_HOST]) for ring in each.inputs],
                imports=[
                    dict(ring=r, readers=[each.router], may_be_late=False) for r in each.outputs
                ],
            )
            eventfds = {each.router: self._eventfds[each.router], slot: each.eventfd.fileno()}
            sockets = {REPLICAS_HOST: each.connection.fileno()}
            gateway = _native.Gateway(*self._files, self._shape, spec, eventfds, sockets)
            # Closing makes the replica's own gateway report the loss to the driver.
            each.gateway = NativeThread(gateway, lambda _: _hang_up(each))
        await each.acceptor.close()
        self._routers[each.router].add(slot, each.eventfd.fileno(), each.inputs.start, most_calls)

    async def drop_replica(self, slot: int, has_died: bool) -> None:
        if (each := self._slots.get(slot)) is None:
            return
        if isinstance(each.acceptor, shared_memory.FileServer):
            for connection in each.acceptor.connections.values():
                # It would otherwise take the end of its connection for the driver's death.
                ControlConnection(connection).send(Signal.RELEASE)
        await each.acceptor.close()
        if each.gateway is not None:
            await each.gateway.stop()
        self._routers[each.router].drop(slot, has_died)

    async def free_slot(self, slot: int) -> None:
        """Call once the replica has left, or its process has ended."""
        if each := self._slots.pop(slot, None):
            self._routers[each.router].reclaim(slot, each.inputs.start)
            _close(each)

    async def close(self) -> None:
        await self._thread.stop()
        while self._slots:
            _, each = self._slots.popitem()
            await each.acceptor.close()
            if each.gateway is not None:
                await each.gateway.stop()
            _close(each)
        self._routers.clear()


def _hang_up(slot: _Slot) -> None:
    if slot.connection is not None:
        with contextlib.suppress(OSError):
            slot.connection.shutdown(socket.SHUT_RDWR)


def _close(slot: _Slot) -> None:
    slot.eventfd.close()
    if slot.connection is not None:
        slot.connection.close()
