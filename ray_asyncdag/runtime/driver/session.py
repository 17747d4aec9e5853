"""One set of shared memory, connections and links to a graph's actors, from joining to leaving.

A graph has one session, or with `restart=True` a new one after each death. Everything here runs
on the supervisor.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from ray_asyncdag import _native
from ray_asyncdag._native import Activity
from ray_asyncdag.channels import network, pinning, shared_memory
from ray_asyncdag.compiler.plan import DRIVER, Bindings
from ray_asyncdag.runtime.actor import hosting, membership
from ray_asyncdag.runtime.actor.share import Share, shares_of
from ray_asyncdag.runtime.background import cancel_all, logger
from ray_asyncdag.runtime.driver.live_graph import LiveGraph
from ray_asyncdag.runtime.hub import Hub
from ray_asyncdag.runtime.link import Link, Signal
from ray_asyncdag.runtime.topology import DRIVERS_HOST, Topology

_GOODBYE_SECONDS = 1.0
_DEADLINE_CHECK_SECONDS = 0.05

# Gets the seat, or for a hub that of its actor; the signal, or None when the link has ended; and
# the signal's subject.
OnSignal = Callable[["Session", int, Signal | None, int], None]


class Session:
    def __init__(self, graph: LiveGraph, on_signal: OnSignal) -> None:
        self.id = uuid.uuid4().hex
        self.memory: _native.Memory | None = None
        self._graph = graph
        self._on_signal = on_signal
        self._hub: Hub | None = None
        self._hub_seats: dict[int, int] = {}
        self._addresses: dict[int, str] = {}
        self._links: dict[int, Link] = {}
        self._hub_links: dict[int, Link] = {}
        self._readers: dict[Link, asyncio.Task[None]] = {}
        self._is_idle: dict[int, asyncio.Event] = {}

    async def open(self, bindings: Bindings, budget: shared_memory.Budget) -> None:
        """Call stop_actors() and close() afterwards, whether or not this succeeds."""
        graph = self._graph
        terms = network.Terms.from_environment()
        sites = await graph.roster.ask(membership.survey, dict.fromkeys(graph.handles, (False,)))
        keys = [shared_memory.host_key(), *(sites[seat].host for seat in graph.plan.actor_seats)]
        self.topology = topology = Topology(graph.plan, graph.window, keys)
        shares = shares_of(graph.plan, bindings, topology, graph.options.overlap_gpu_communication)
        self._hub_seats = {host.index: min(host.bells) for host in topology.hosts}

        hub = self._hub = Hub(
            topology.hosts[DRIVERS_HOST], budget, terms, {DRIVER: graph.eventfd.fileno()}
        )
        self.memory = hub.view(DRIVER)
        try:
            hubs = await self._open_hubs(hub, terms)
            offers = await self._join(hub, hubs, shares, terms)
            await self._connect_hubs(hub, hubs)
            await self._open_groups(shares, offers)
            bells = {seat: hub.eventfds[seat] for seat in topology.bells_of(DRIVER)}
            inputs = [topology.outbox(edge) for edge in graph.plan.edges if edge.writer == DRIVER]
            graph.driver.connect(self.memory, bells, inputs)
        finally:
            self._take_links(hub)
            await hub.stop_admitting()

    # Guests of the driver's port are named by number: first hosts, then hubs, then actors.
    def _hub_name(self, host: int) -> int:
        return len(self.topology.hosts) + host

    def _actor_name(self, seat: int) -> int:
        return 2 * len(self.topology.hosts) + seat

    async def _open_hubs(self, hub: Hub, terms: network.Terms) -> dict[int, tuple[Any, Any]]:
        """For each host, its hub's handover address and its endpoint."""
        endpoint = hub.port.endpoint if hub.port else (ray.util.get_node_ip_address(), 0)
        max_memory = self._graph.options.max_memory
        arguments = {
            self._hub_seats[host.index]: (
                self.id,
                host,
                max_memory,
                terms,
                endpoint,
                self._hub_name(host.index),
            )
            for host in self.topology.hosts[DRIVERS_HOST + 1 :]
        }
        opened = await self._graph.roster.ask(hosting.open_hub, arguments, at_once=True)
        hubs = {self.topology.host_of[seat]: pair for seat, pair in opened.items()}
        hubs[DRIVERS_HOST] = hub.handover.address, endpoint
        self._addresses = {host: endpoint[0] for host, (_, endpoint) in hubs.items()}
        return hubs

    async def _join(
        self,
        hub: Hub,
        hubs: dict[int, tuple[Any, Any]],
        shares: dict[int, Share],
        terms: network.Terms,
    ) -> dict[int, Any]:
        graph = self._graph

        def invitation(seat: int) -> membership.Invitation:
            host = self.topology.host_of[seat]
            call_back = hubs[DRIVERS_HOST][1], self._actor_name(seat), terms
            return membership.Invitation(
                session_id=self.id,
                address=hubs[host][0],
                shape=self.topology.hosts[host].shape,
                first_execution=graph.driver.submitted,
                stops_on_error=graph.options.on_error == "stop",
                compiling_seat=graph.roster.own_seat,
                call_back=None if host == DRIVERS_HOST else call_back,
            )

        joins = {seat: (invitation(seat), share) for seat, share in shares.items()}
        offers = await graph.roster.ask(membership.join, joins)
        await hub.handover.until_admitted(filter(self._is_local, shares))
        if hub.port is not None:
            far = [self._actor_name(seat) for seat in shares if not self._is_local(seat)]
            await hub.port.until_admitted([*far, *(self._hub_name(host) for host in hubs if host)])
        self._take_links(hub)
        return {group: offer for led in offers.values() for group, offer in led.items()}

    async def _connect_hubs(self, hub: Hub, hubs: dict[int, tuple[Any, Any]]) -> None:
        endpoints = {host: endpoint for host, (_, endpoint) in hubs.items()}
        arguments = {
            self._hub_seats[host.index]: (self.id, {peer: endpoints[peer] for peer in host.peers})
            for host in self.topology.hosts[DRIVERS_HOST + 1 :]
        }
        # The driver's host dials nobody, so the others' calls end without its help.
        await self._graph.roster.ask(hosting.connect_hub, arguments, at_once=True)
        await hub.connect(
            endpoints, lambda host: self._on_signal(self, DRIVER, Signal.LOST_HOST, host)
        )

    async def _open_groups(self, shares: dict[int, Share], offers: dict[int, Any]) -> None:
        """Only now that every actor is known to be alive."""
        arguments = {
            seat: (self.id, {group.id: offers[group.id] for group in share.tensors.groups})
            for seat, share in shares.items()
            if share.tensors is not None
        }
        await self._graph.roster.ask(membership.open_groups, arguments, at_once=True)

    def _is_local(self, seat: int) -> bool:
        return self.topology.host_of[seat] == DRIVERS_HOST

    def _take_links(self, hub: Hub) -> None:
        by_port = hub.port.connections if hub.port else {}
        for seat in self._graph.plan.actor_seats:
            connection = hub.handover.connections.pop(seat, None) or by_port.pop(
                self._actor_name(seat), None
            )
            if connection is not None:
                self._is_idle[seat] = asyncio.Event()
                self._links[seat] = self._follow(Link(connection), seat, self._is_idle[seat])
        for host, seat in self._hub_seats.items():
            if connection := by_port.pop(self._hub_name(host), None):
                self._hub_links[host] = self._follow(Link(connection), seat, asyncio.Event())

    def _follow(self, link: Link, seat: int, is_idle: asyncio.Event) -> Link:
        async def read() -> None:
            async for signal, subject in link.signals():
                if signal is Signal.IDLE:
                    is_idle.set()
                else:
                    self._on_signal(self, seat, signal, subject)
            is_idle.set()
            if link.was_closed_by_peer:
                self._on_signal(self, seat, None, 0)
            else:
                self._on_signal(self, DRIVER, Signal.LOST_HOST, self.topology.host_of[seat])

        self._readers[link] = asyncio.create_task(read())
        return link

    def give_up_on(self, seat: int) -> None:
        """For an actor that has died although its link is still open."""
        self._is_idle[seat].set()
        self._readers[self._links[seat]].cancel()

    def describe_host(self, host: int) -> str:
        names = [self._graph.plan.seat_names[seat] for seat in self.topology.hosts[host].bells]
        return f"{self._addresses[host]} ({', '.join(names[:8])}{', ...' * (len(names) > 8)})"

    def trim(self) -> None:
        """Any thread may call this."""
        if (memory := self.memory) is not None:
            memory.trim()
        for link in list(self._hub_links.values()):
            link.send(Signal.TRIM)

    async def activities(self, seats: list[int]) -> dict[int, tuple[int, int, Activity]]:
        """Leaves out the actors on other hosts if they do not all answer quickly."""
        assert self.memory is not None
        found = {seat: self.memory.activity_of(seat) for seat in seats if self._is_local(seat)}
        far = dict.fromkeys(set(seats) - set(found), (self.id,))
        with contextlib.suppress(asyncio.TimeoutError, RayError):
            asking = self._graph.roster.ask(membership.activity, far, at_once=True)
            for seat, answer in (await asyncio.wait_for(asking, _GOODBYE_SECONDS)).items():
                if answer is not None:
                    found[seat] = answer[0], answer[1], Activity(answer[2])
        return found

    async def stop_actors(self, deadline: Callable[[], float], is_orderly: bool) -> None:
        """Waits for running methods. The deadline may move while it does."""
        if self.memory is None:
            return
        self.memory.leave()
        for link in self._links.values():
            link.send(Signal.CLOSE if is_orderly else Signal.ABORT)
        for is_idle in self._is_idle.values():
            while not is_idle.is_set() and time.monotonic() < deadline():
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(is_idle.wait(), _DEADLINE_CHECK_SECONDS)
        busy = await self.activities(
            [seat for seat, idle in self._is_idle.items() if not idle.is_set()]
        )
        plan = self._graph.plan
        if running := [
            plan.name_of(step) for _, step, doing in busy.values() if doing is Activity.RUNNING
        ]:
            logger.warning(
                "Teardown did not wait any longer for %s, still running. Pass kill_actors=True "
                "to end such actors, or raise RAY_CGRAPH_teardown_timeout.",
                ", ".join(running),
            )

    async def close(self) -> None:
        if self._hub is None:
            return
        self._tell_who_is_gone()
        await self._hub.close()
        for link in self._readers:
            link.finish_sending()
        if self._readers:
            await asyncio.wait(self._readers.values(), timeout=_GOODBYE_SECONDS)
        gone = [seat for seat in self._graph.plan.actor_seats if self._is_gone(seat)]
        await cancel_all(list(self._readers.values()))
        for link in self._readers:
            link.close()
        memory, self.memory, self._hub = self.memory, None, None
        if memory is not None:
            memory.mark_left(gone)
            memory.close()
            pinning.unpin_all(memory)

    def _is_gone(self, seat: int) -> bool:
        link = self._links.get(seat)
        return link is None or (self._readers[link].done() and link.was_closed_by_peer)

    def _tell_who_is_gone(self) -> None:
        """So that their hosts can give back the memory that the dead had leased."""
        for seat in self._graph.plan.actor_seats:
            host = self.topology.host_of[seat]
            if host == DRIVERS_HOST or not self._is_gone(seat):
                continue
            was_hub = seat == self._hub_seats[host] and seat in self._links
            for other in self.topology.hosts[host].bells:
                for gone in [seat, self.topology.gateway_seat][: 1 + was_hub]:
                    if link := self._links.get(other):
                        link.send(Signal.SEAT_IS_GONE, gone)
