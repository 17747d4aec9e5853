"""The steps by which a session's hosts and actors find each other, in the order of its methods."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any

import ray

from ray_asyncdag.actor import calls, hub_calls
from ray_asyncdag.driver.options import Options
from ray_asyncdag.driver.session.actor_set import ActorSet
from ray_asyncdag.driver.session.connections import Connections
from ray_asyncdag.errors import IpcTrialError
from ray_asyncdag.protocol.actor_plan import ActorPlan, JoinRequest
from ray_asyncdag.protocol.hub import Hub
from ray_asyncdag.protocol.topology import DRIVERS_HOST, Topology
from ray_asyncdag.transport import network


class Setup:
    def __init__(
        self,
        session_id: str,
        actors: ActorSet,
        options: Options,
        topology: Topology,
        hub: Hub,
        settings: network.Settings,
    ) -> None:
        self._session_id, self._actors, self._options = session_id, actors, options
        self._topology, self._hub, self._settings = topology, hub, settings
        self._far_hosts = topology.hosts[DRIVERS_HOST + 1 :]
        own = hub.port.endpoint if hub.port else (ray.util.get_node_ip_address(), 0)
        self.endpoints: dict[int, network.Endpoint] = {DRIVERS_HOST: own}
        self._file_servers = {DRIVERS_HOST: hub.file_server.address}

    # Clients of the driver's port are named by number: first hosts, then hubs, then actors.
    def _hub_name(self, host: int) -> int:
        return len(self._topology.hosts) + host

    def _actor_name(self, process: int) -> int:
        return 2 * len(self._topology.hosts) + process

    async def open_hubs(self) -> None:
        common = self._session_id, self._options.max_memory, self._settings
        arguments = {
            host.hub: (*common, host, self.endpoints[DRIVERS_HOST], self._hub_name(host.index))
            for host in self._far_hosts
        }
        opened = await self._actors.ask(hub_calls.open_hub, arguments, at_once=True)
        for host in self._far_hosts:
            self._file_servers[host.index], self.endpoints[host.index] = opened[host.hub]

    async def join(self, plans: dict[int, ActorPlan], first_execution: int) -> dict[int, Any]:
        """Returns the offer of each CUDA IPC group."""
        joins = {each: (self._request(each, first_execution), plan) for each, plan in plans.items()}
        offers = await self._actors.ask(calls.join, joins)
        is_local = self._topology.is_with_driver
        await self._hub.file_server.until_admitted(filter(is_local, plans))
        if (port := self._hub.port) is not None:
            await port.until_admitted(
                self._actor_name(each) for each in plans if not is_local(each)
            )
            await port.until_admitted(self._hub_name(host.index) for host in self._far_hosts)
        return {group: offer for led in offers.values() for group, offer in led.items()}

    def _request(self, process: int, first_execution: int) -> JoinRequest:
        host = self._topology.host_of[process]
        call_back = self.endpoints[DRIVERS_HOST], self._actor_name(process), self._settings
        return JoinRequest(
            session_id=self._session_id,
            identity=self._options.identity,
            address=self._file_servers[host],
            shape=self._topology.hosts[host].shape,
            first_execution=first_execution,
            stops_on_error=self._options.on_error == "stop",
            compiling_process=self._actors.own_process,
            call_back=None if host == DRIVERS_HOST else call_back,
        )

    def hand_over(self, connections: Connections) -> None:
        """Passes on the control connections that have been made so far."""
        near = self._hub.file_server.connections
        far = self._hub.port.connections if self._hub.port else {}
        for actor in self._actors.handles:
            if end := near.pop(actor, None) or far.pop(self._actor_name(actor), None):
                connections.add_actor(actor, self._topology.host_of[actor], end)
        for host in self._far_hosts:
            if end := far.pop(self._hub_name(host.index), None):
                connections.add_hub(host.hub, host.index, end)

    async def connect_hubs(self, on_lost_host: Callable[[int], None]) -> None:
        arguments = {
            host.hub: (self._session_id, {peer: self.endpoints[peer] for peer in host.peers})
            for host in self._far_hosts
        }
        # The driver's host dials nobody, so the others' calls end without its help.
        await self._actors.ask(hub_calls.connect_hub, arguments, at_once=True)
        await self._hub.connect(self.endpoints, on_lost_host)

    async def open_groups(self, plans: dict[int, ActorPlan], ipc_offers: dict[int, Any]) -> None:
        """Only now that every actor is known to be alive. All trials end before any init begins."""
        groups = {process: plan.tensors.groups for process, plan in plans.items() if plan.tensors}

        async def ask(function: Callable[..., Any], offers: dict[int, Any]) -> list[Any]:
            arguments = {
                process: (self._session_id, {g.id: offers[g.id] for g in own if g.id in offers})
                for process, own in groups.items()
            }
            return [*(await self._actors.ask(function, arguments, at_once=True)).values()]

        tried = await ask(calls.run_trials, ipc_offers) if ipc_offers else []
        if failures := [failure for each in tried for failure in each]:
            raise IpcTrialError(failures)
        everybody = dict.fromkeys(groups, (self._session_id,))
        led = await self._actors.ask(calls.make_offers, everybody, at_once=True)
        await ask(calls.open_groups, dict(ChainMap(*led.values())))
