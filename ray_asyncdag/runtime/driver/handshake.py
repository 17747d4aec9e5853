"""The steps by which a session's hosts and actors find each other, in the order of its methods."""

import socket
from collections import ChainMap
from collections.abc import Callable
from typing import Any

import ray

from ray_asyncdag.channels import network
from ray_asyncdag.errors import IpcTrialError
from ray_asyncdag.runtime.actor import hosting, membership
from ray_asyncdag.runtime.actor.share import Share
from ray_asyncdag.runtime.driver.live_graph import LiveGraph
from ray_asyncdag.runtime.hub import Hub
from ray_asyncdag.runtime.topology import DRIVERS_HOST, Topology


class Handshake:
    def __init__(
        self, session_id: str, graph: LiveGraph, topology: Topology, hub: Hub, terms: network.Terms
    ) -> None:
        self._session_id, self._graph, self._topology = session_id, graph, topology
        self._hub, self._terms = hub, terms
        self._far_hosts = topology.hosts[DRIVERS_HOST + 1 :]
        own = hub.port.endpoint if hub.port else (ray.util.get_node_ip_address(), 0)
        self.endpoints: dict[int, network.Endpoint] = {DRIVERS_HOST: own}
        self._handovers = {DRIVERS_HOST: hub.handover.address}

    # Guests of the driver's port are named by number: first hosts, then hubs, then actors.
    def _hub_name(self, host: int) -> int:
        return len(self._topology.hosts) + host

    def _actor_name(self, seat: int) -> int:
        return 2 * len(self._topology.hosts) + seat

    async def open_hubs(self) -> None:
        max_memory, own = self._graph.options.max_memory, self.endpoints[DRIVERS_HOST]
        arguments = {
            host.hub_seat: (
                self._session_id,
                host,
                max_memory,
                self._terms,
                own,
                self._hub_name(host.index),
            )
            for host in self._far_hosts
        }
        opened = await self._graph.roster.ask(hosting.open_hub, arguments, at_once=True)
        for host in self._far_hosts:
            self._handovers[host.index], self.endpoints[host.index] = opened[host.hub_seat]

    async def join(self, shares: dict[int, Share]) -> dict[int, Any]:
        """Returns the offer of each CUDA IPC group."""
        joins = {seat: (self._invitation(seat), share) for seat, share in shares.items()}
        offers = await self._graph.roster.ask(membership.join, joins)
        is_local = self._topology.is_with_driver
        await self._hub.handover.until_admitted(filter(is_local, shares))
        if (port := self._hub.port) is not None:
            await port.until_admitted(self._actor_name(s) for s in shares if not is_local(s))
            await port.until_admitted(self._hub_name(host.index) for host in self._far_hosts)
        return {group: offer for led in offers.values() for group, offer in led.items()}

    def _invitation(self, seat: int) -> membership.Invitation:
        graph, host = self._graph, self._topology.host_of[seat]
        call_back = self.endpoints[DRIVERS_HOST], self._actor_name(seat), self._terms
        return membership.Invitation(
            session_id=self._session_id,
            address=self._handovers[host],
            shape=self._topology.hosts[host].shape,
            first_execution=graph.driver.submitted,
            stops_on_error=graph.options.on_error == "stop",
            compiling_seat=graph.roster.own_seat,
            call_back=None if host == DRIVERS_HOST else call_back,
        )

    def take_actor_connection(self, seat: int) -> socket.socket | None:
        local = self._hub.handover.connections.pop(seat, None)
        return local or self._take_from_port(self._actor_name(seat))

    def take_hub_connection(self, host: int) -> socket.socket | None:
        return self._take_from_port(self._hub_name(host))

    def _take_from_port(self, name: int) -> socket.socket | None:
        return self._hub.port.connections.pop(name, None) if self._hub.port else None

    async def connect_hubs(self, on_lost_host: Callable[[int], None]) -> None:
        arguments = {
            host.hub_seat: (self._session_id, {peer: self.endpoints[peer] for peer in host.peers})
            for host in self._far_hosts
        }
        # The driver's host dials nobody, so the others' calls end without its help.
        await self._graph.roster.ask(hosting.connect_hub, arguments, at_once=True)
        await self._hub.connect(self.endpoints, on_lost_host)

    async def open_groups(self, shares: dict[int, Share], ipc_offers: dict[int, Any]) -> None:
        """Only now that every actor is known to be alive. All trials end before any init begins."""
        groups = {seat: share.tensors.groups for seat, share in shares.items() if share.tensors}

        async def ask(function: Callable[..., Any], offers: dict[int, Any]) -> list[Any]:
            arguments = {
                seat: (self._session_id, {g.id: offers[g.id] for g in own if g.id in offers})
                for seat, own in groups.items()
            }
            return [*(await self._graph.roster.ask(function, arguments, at_once=True)).values()]

        tried = await ask(membership.run_trials, ipc_offers) if ipc_offers else []
        if failures := [failure for each in tried for failure in each]:
            raise IpcTrialError(failures)
        everybody = dict.fromkeys(groups, (self._session_id,))
        led = await self._graph.roster.ask(membership.make_offers, everybody, at_once=True)
        await ask(membership.open_groups, dict(ChainMap(*led.values())))
