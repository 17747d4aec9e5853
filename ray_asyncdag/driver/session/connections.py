"""The driver's ends of a session's control connections, and the faults that they show."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable
from typing import Any

from ray_asyncdag.base.background import cancel_all
from ray_asyncdag.protocol.control import ControlConnection, Signal
from ray_asyncdag.protocol.topology import DRIVERS_HOST, Topology

_GOODBYE_SECONDS = 1.0
_DEADLINE_CHECK_SECONDS = 0.05

# Gets the actor, its signal, and the signal's subject.
OnSignal = Callable[[int, Signal, int], None]


class Faults:
    """What has broken in a session. It is false while nothing has."""

    def __init__(self, on_fault: Callable[[], None]) -> None:
        self.dead: list[int] = []
        self.crashed: list[int] = []
        self.cut_hosts: list[tuple[int, int]] = []
        self._on_fault = on_fault

    def __bool__(self) -> bool:
        return bool(self.dead or self.crashed or self.cut_hosts)

    def add(self, kind: list[Any], fault: int | tuple[int, int]) -> None:
        kind.append(fault)
        self._on_fault()


class Connections:
    def __init__(self, on_signal: OnSignal, faults: Faults) -> None:
        self.to_hubs: list[ControlConnection] = []
        self._on_signal, self._faults = on_signal, faults
        self._to_actors: dict[int, ControlConnection] = {}
        self._readers: dict[ControlConnection, asyncio.Task[None]] = {}
        self._is_idle: dict[int, asyncio.Event] = {}

    def add_actor(self, actor: int, host: int, connection: socket.socket) -> None:
        self._is_idle[actor] = asyncio.Event()
        self._to_actors[actor] = self._follow(connection, actor, host, self._is_idle[actor])

    def add_hub(self, actor: int, host: int, connection: socket.socket) -> None:
        self.to_hubs.append(self._follow(connection, actor, host, asyncio.Event()))

    def _follow(
        self, end: socket.socket, actor: int, host: int, is_idle: asyncio.Event
    ) -> ControlConnection:
        connection, faults = ControlConnection(end), self._faults

        async def read() -> None:
            async for signal, subject in connection.signals():
                if signal is Signal.IDLE:
                    is_idle.set()
                elif signal is Signal.CRASHED:
                    faults.add(faults.crashed, actor)
                elif signal is Signal.LOST_HOST:
                    faults.add(faults.cut_hosts, (host, subject))
                else:
                    self._on_signal(actor, signal, subject)
            is_idle.set()
            if connection.was_closed_by_peer:
                faults.add(faults.dead, actor)
            else:
                faults.add(faults.cut_hosts, (DRIVERS_HOST, host))

        self._readers[connection] = asyncio.create_task(read())
        return connection

    def give_up_on(self, actor: int) -> None:
        """For an actor that has died although its connection is still open."""
        self._is_idle[actor].set()
        self._readers[self._to_actors[actor]].cancel()
        self._faults.add(self._faults.dead, actor)

    def send(self, signal: Signal) -> None:
        for connection in self._to_actors.values():
            connection.send(signal)

    async def stop_actors(self, deadline: Callable[[], float]) -> list[int]:
        """Returns those that are still busy at the deadline, which may move meanwhile."""
        self.send(Signal.ABORT if self._faults else Signal.CLOSE)
        for is_idle in self._is_idle.values():
            while not is_idle.is_set() and time.monotonic() < deadline():
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(is_idle.wait(), _DEADLINE_CHECK_SECONDS)
        return [actor for actor, is_idle in self._is_idle.items() if not is_idle.is_set()]

    def tell_who_is_gone(self, topology: Topology) -> None:
        """Other hosts can then give back the memory that their dead had leased."""
        for host in topology.hosts[DRIVERS_HOST + 1 :]:
            gone = [actor for actor in host.bells if self._is_gone(actor)]
            if host.hub in gone and host.hub in self._to_actors:
                # The gateway was a thread of the hub.
                gone.append(host.gateway)
            for connection in filter(None, map(self._to_actors.get, host.bells)):
                for process in gone:
                    connection.send(Signal.PROCESS_IS_GONE, process)

    async def close(self) -> list[int]:
        """Returns the actors that may still use the session's memory."""
        for connection in self._readers:
            connection.finish_sending()
        if self._readers:
            await asyncio.wait(self._readers.values(), timeout=_GOODBYE_SECONDS)
        present = [actor for actor in self._to_actors if not self._is_gone(actor)]
        await cancel_all(self._readers.values())
        for connection in self._readers:
            connection.close()
        return present

    def _is_gone(self, actor: int) -> bool:
        end = self._to_actors.get(actor)
        return end is None or (self._readers[end].done() and end.was_closed_by_peer)
