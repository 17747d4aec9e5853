"""One replica's connections to one session, from joining a slot until that slot is free again."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ray_asyncdag.actor import calls, hub_calls
from ray_asyncdag.base.batches import NO_LIMIT, PLAIN_ACTORS_CALLS
from ray_asyncdag.compiler.plan import Bindings, Step
from ray_asyncdag.compiler.stages import Replica
from ray_asyncdag.driver.options import Options
from ray_asyncdag.driver.session.actor_plans import replica_plan
from ray_asyncdag.driver.session.actor_set import ActorSet
from ray_asyncdag.driver.session.connections import Connections, Faults, OnSignal
from ray_asyncdag.protocol.actor_plan import JoinRequest
from ray_asyncdag.protocol.routers import REPLICAS_HOST, ROUTERS_HOST
from ray_asyncdag.protocol.topology import DRIVERS_HOST, HostLayout, Topology
from ray_asyncdag.transport import network

# The names by which the driver's port knows a replica's two control connections.
_ACTOR, _HUB = 0, 1


@dataclass(frozen=True)
class StageNode:
    """What all replicas of one node in one session have in common."""

    step: Step
    bindings: Bindings
    topology: Topology
    options: Options
    settings: network.Settings
    host_key: str
    # Calls a method of the Routers, on whichever host they are.
    call_routers: Callable[..., Awaitable[Any]]
    on_signal: OnSignal

    def call_router(self, method: str, *args: Any) -> Awaitable[Any]:
        return self.call_routers("call", self.step.process, method, *args)


class Attachment:
    def __init__(self, node: StageNode, slot: int, replica: Replica) -> None:
        self.id, self.slot, self.name = uuid.uuid4().hex, slot, replica.name
        # None once it is leaving, so that its actor can end with the user's last handle.
        self.actors: ActorSet | None = ActorSet({slot: replica.handle}, {slot: self.name}, None)
        self.has_news = asyncio.Event()
        self.faults = Faults(self.has_news.set)
        self.connections = Connections(node.on_signal, self.faults)
        self.is_open = self.is_near = False
        self._node = node

    async def ask(self, function: Callable[..., Any], *args: Any, at_once: bool = True) -> Any:
        if self.actors is None:
            raise ConnectionError(f"{self.name} has left its stage.")
        return (await self.actors.ask(function, {self.slot: args}, at_once))[self.slot]

    async def open(self, replica: Replica) -> None:
        node, slot, router = self._node, self.slot, self._node.step.process
        location = await self.ask(calls.survey, False, at_once=False)
        self.is_near = location.host == node.host_key
        rings = node.topology.rings_of(router, slot)
        found_at = await node.call_routers("open_slot", router, slot, rings, self.is_near)
        if self.is_near and node.topology.is_with_driver(router):
            await self._join(replica, found_at, None)
            connection = await node.call_routers("take_connection", slot)
            self.connections.add_actor(slot, DRIVERS_HOST, connection)
        else:
            await self._join_from_afar(replica, found_at, rings)
        await node.call_routers("start_replica", slot, _most_calls(node.step, location.concurrency))
        self.is_open = True

    async def _join(self, replica: Replica, address: Any, port: network.Port | None) -> None:
        node = self._node
        call_back = (port.endpoint, _ACTOR, node.settings) if port else None
        request = JoinRequest(
            self.id,
            node.options.identity,
            address,
            node.topology.hosts[0].shape,
            0,
            False,
            None,
            call_back,
        )
        plan = replica_plan(
            node.step, node.bindings, node.topology, self.slot, replica, self.is_near
        )
        await self.ask(calls.join, request, plan, at_once=False)

    async def _join_from_afar(
        self, replica: Replica, found_at: Any, rings: tuple[range, range]
    ) -> None:
        node, port = self._node, network.Port(self._node.settings)
        try:
            if self.is_near:
                await self._join(replica, found_at, port)
            else:
                common = self.id, node.options.max_memory, node.settings
                layout = self._own_host(*rings)
                address, _ = await self.ask(
                    hub_calls.open_hub, *common, layout, port.endpoint, _HUB
                )
                await self._join(replica, address, port)
                await self.ask(hub_calls.connect_hub, self.id, {ROUTERS_HOST: found_at})
                await port.until_admitted([_HUB])
                self.connections.add_hub(self.slot, REPLICAS_HOST, port.connections.pop(_HUB))
            await port.until_admitted([_ACTOR])
            self.connections.add_actor(self.slot, REPLICAS_HOST, port.connections.pop(_ACTOR))
        finally:
            await port.close()

    def _own_host(self, inputs: range, outputs: range) -> HostLayout:
        topology, slot = self._node.topology, self.slot
        return HostLayout(
            REPLICAS_HOST,
            topology.hosts[0].shape,
            topology.gateway,
            exports=[dict(ring=ring, hosts=[ROUTERS_HOST]) for ring in outputs],
            imports=[dict(ring=ring, readers=[slot], may_be_late=False) for ring in inputs],
            bells={slot: {slot, topology.gateway}},
            peers={ROUTERS_HOST},
        )


def _most_calls(step: Step, concurrency: int | None) -> int:
    """A stream that nobody reads must not keep others from its replica."""
    given = step.stage.in_flight if step.stage and not step.stream_inputs else None
    return given or (NO_LIMIT if step.streaming else concurrency or PLAIN_ACTORS_CALLS)
