"""One set of shared memory, connections and links to a graph's actors, from joining to leaving.

A graph has one session, or with `restart=True` a new one after each death. Everything here runs
on the supervisor.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable

from ray.exceptions import RayError

from ray_asyncdag import _native
from ray_asyncdag._native import Activity
from ray_asyncdag.channels import network, shared_memory
from ray_asyncdag.compiler.plan import DRIVER, Bindings
from ray_asyncdag.runtime.actor import membership
from ray_asyncdag.runtime.actor.share import shares_of
from ray_asyncdag.runtime.background import cancel_all, logger
from ray_asyncdag.runtime.driver.handshake import Handshake
from ray_asyncdag.runtime.driver.live_graph import LiveGraph
from ray_asyncdag.runtime.driver.lowering import sinks_of
from ray_asyncdag.runtime.driver.planner import Planner
from ray_asyncdag.runtime.hub import Hub
from ray_asyncdag.runtime.link import Link, Signal
from ray_asyncdag.runtime.topology import DRIVERS_HOST, Topology, alarm_ring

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
        self._endpoints: dict[int, network.Endpoint] = {}
        self._links: dict[int, Link] = {}
        self._hub_links: dict[int, Link] = {}
        self._readers: dict[Link, asyncio.Task[None]] = {}
        self._is_idle: dict[int, asyncio.Event] = {}

    async def open(
        self, bindings: Bindings, planner: Planner, budget: shared_memory.Budget
    ) -> None:
        """Call stop_actors() and close() afterwards, whether or not this succeeds."""
        graph = self._graph
        terms = network.Terms.from_environment()
        everybody = dict.fromkeys(graph.handles, (planner.needs_gpus,))
        sites = await graph.roster.ask(membership.survey, everybody)
        graph.plan = planner.plan_for(sites)
        keys = [shared_memory.host_key(), *(sites[seat].host for seat in graph.plan.actor_seats)]
        self.topology = topology = Topology(graph.plan, graph.window, keys)
        shares = shares_of(graph.plan, bindings, topology, graph.options)

        hub = self._hub = Hub(
            topology.hosts[DRIVERS_HOST], budget, terms, {DRIVER: graph.eventfd.fileno()}
        )
        self.memory = hub.view(DRIVER)
        handshake = Handshake(self.id, graph, topology, hub, terms)
        self._endpoints = handshake.endpoints
        try:
            await handshake.open_hubs()
            offers = await handshake.join(shares)
            self._take_links(handshake)
            await handshake.connect_hubs(
                lambda host: self._on_signal(self, DRIVER, Signal.LOST_HOST, host)
            )
            await handshake.open_groups(shares, offers)
            bells = {seat: hub.eventfds[seat] for seat in topology.bells_of(DRIVER)}
            inputs = [topology.outbox(edge) for edge in graph.plan.edges if edge.writer == DRIVER]
            sinks = [edge.id for edge in sinks_of(graph.plan)]
            alarms = [alarm_ring(graph.plan, seat) for seat in graph.plan.actor_seats]
            graph.driver.connect(self.memory, bells, inputs, sinks, alarms)
        except Exception:
            # Guests that were turned away do not know why.
            hub.raise_if_unable_to_admit()
            raise
        finally:
            self._take_links(handshake)
            await hub.stop_admitting()

    def _take_links(self, handshake: Handshake) -> None:
        for seat in self._graph.plan.actor_seats:
            if connection := handshake.take_actor_connection(seat):
                self._is_idle[seat] = asyncio.Event()
                self._links[seat] = self._follow(Link(connection), seat, self._is_idle[seat])
        for host in self.topology.hosts:
            if connection := handshake.take_hub_connection(host.index):
                link = self._follow(Link(connection), host.hub_seat, asyncio.Event())
                self._hub_links[host.index] = link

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
        return f"{self._endpoints[host][0]} ({', '.join(names[:8])}{', ...' * (len(names) > 8)})"

    def trim(self) -> None:
        """Any thread may call this."""
        if (memory := self.memory) is not None:
            memory.trim()
        for link in list(self._hub_links.values()):
            link.send(Signal.TRIM)

    async def activities(self, seats: list[int]) -> dict[int, tuple[int, int, Activity]]:
        """Leaves out the actors on other hosts if they do not all answer quickly."""
        assert self.memory is not None
        near = filter(self.topology.is_with_driver, seats)
        found = {seat: self.memory.activity_of(seat) for seat in near}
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
        running = [
            plan.name_of(step) for _, step, doing in busy.values() if doing is Activity.RUNNING
        ]
        if running and not self._graph.kills_actors:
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

    def _is_gone(self, seat: int) -> bool:
        link = self._links.get(seat)
        return link is None or (self._readers[link].done() and link.was_closed_by_peer)

    def _tell_who_is_gone(self) -> None:
        """So that their hosts can give back the memory that the dead had leased."""
        for seat in self._graph.plan.actor_seats:
            host = self.topology.host_of[seat]
            if host == DRIVERS_HOST or not self._is_gone(seat):
                continue
            was_hub = seat == self.topology.hosts[host].hub_seat and seat in self._links
            for other in self.topology.hosts[host].bells:
                for gone in [seat, self.topology.gateway_seat][: 1 + was_hub]:
                    if link := self._links.get(other):
                        link.send(Signal.SEAT_IS_GONE, gone)
