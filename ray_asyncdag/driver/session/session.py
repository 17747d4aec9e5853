"""One set of shared memory and connections to a graph's actors, from joining to leaving.

A graph has one session, or with `restart=True` a new one after each death. Everything here runs
on the supervisor.
"""

import asyncio
import contextlib
import functools
import uuid
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayError

from ray_asyncdag import _native
from ray_asyncdag._native import Activity
from ray_asyncdag._ray.actors import Handle
from ray_asyncdag.actor import calls, hub_calls
from ray_asyncdag.compiler.plan import DRIVER, Plan
from ray_asyncdag.driver.options import Options
from ray_asyncdag.driver.session import placing
from ray_asyncdag.driver.session.actor_plans import actor_plans
from ray_asyncdag.driver.session.actor_set import ActorSet
from ray_asyncdag.driver.session.attachment import Attachment, StageNode
from ray_asyncdag.driver.session.connections import Connections, Faults, OnSignal
from ray_asyncdag.driver.session.lowering import lower_connection, window_of
from ray_asyncdag.driver.session.planner import Planner
from ray_asyncdag.driver.session.replicas import ReplicaGroup
from ray_asyncdag.driver.session.setup import Setup
from ray_asyncdag.protocol.control import Signal
from ray_asyncdag.protocol.hub import Hub
from ray_asyncdag.protocol.topology import DRIVERS_HOST, Topology
from ray_asyncdag.transport import network, shared_memory

_ANSWER_SECONDS = 1.0

# For each actor: its execution, its step, and what it is doing about that.
Activities = dict[int, tuple[int, int, Activity]]


class Session:
    def __init__(
        self, plan: Plan, actors: ActorSet, options: Options, on_fault: Callable[[], None]
    ) -> None:
        self.id = uuid.uuid4().hex
        # Opening may route its tensors anew.
        self.plan = plan
        self.window = window_of(plan, options)
        self.faults = Faults(on_fault)
        self.memory: _native.Memory | None = None
        self.connections: Connections | None = None
        self.stages: dict[int, ReplicaGroup] = {}
        self._actors, self._options = actors, options
        self._hub: Hub | None = None

    async def open(
        self,
        planner: Planner,
        driver: _native.Driver,
        eventfd: int,
        on_signal: OnSignal,
        is_first: bool,
    ) -> None:
        """Call stop_actors() and close() afterwards, whether or not this succeeds."""
        settings, options = network.Settings.from_environment(), self._options
        everybody = dict.fromkeys(self._actors.handles, (planner.needs_gpus,))
        locations = await self._actors.ask(calls.survey, everybody)
        plan = self.plan = planner.plan_for(locations)
        known = {
            DRIVER: shared_memory.host_key(),
            **{p: each.host for p, each in locations.items()},
        }
        keys = await placing.host_keys(plan, planner.bindings, known)
        self.topology = topology = Topology(plan, self.window, keys)
        plans = actor_plans(plan, planner.bindings, topology, options)

        layout = topology.hosts[DRIVERS_HOST]
        hub = self._hub = Hub(layout, options.max_memory, settings, {DRIVER: eventfd})
        connections = self.connections = Connections(on_signal, self.faults)
        self.memory = hub.view(DRIVER)
        setup = Setup(self.id, self._actors, options, topology, hub, settings)
        self._endpoints = setup.endpoints
        try:
            await setup.open_hubs()
            offers = await setup.join(plans, driver.submitted)
            setup.hand_over(connections)
            await setup.connect_hubs(
                lambda host: self.faults.add(self.faults.cut_hosts, (DRIVERS_HOST, host))
            )
            await setup.open_groups(plans, offers)
            for router, stage in planner.bindings.stages.items():
                call = functools.partial(self.call_routers, router)
                common = (
                    planner.bindings,
                    topology,
                    options,
                    settings,
                    keys[router],
                    call,
                    on_signal,
                )
                node = StageNode(plan.routers[router], *common)
                self.stages[router] = ReplicaGroup(node, stage, self._on_replica_crash)
            await asyncio.gather(*(group.start(is_first) for group in self.stages.values()))
            bells = {process: hub.eventfds[process] for process in topology.bells_of(DRIVER)}
            driver.connect(self.memory, bells, lower_connection(plan, topology))
        except Exception:
            # Clients that were turned away do not know why.
            hub.raise_if_unable_to_admit()
            raise
        finally:
            setup.hand_over(connections)
            await hub.stop_admitting()

    def _on_replica_crash(self, replica: Attachment) -> None:
        self.faults.add(self.faults.crashed, replica.slot)

    async def call_routers(self, router: int, method: str, *args: Any) -> Any:
        """Calls a method of the Routers on that router's host."""
        if (host := self.topology.host_of[router]) != DRIVERS_HOST:
            arguments = {self.topology.hosts[host].hub: (self.id, method, *args)}
            return (await self._actors.ask(hub_calls.call_routers, arguments, True)).popitem()[1]
        if self._hub is None or self._hub.routers is None:
            raise ConnectionError("The graph has ended.")
        return await getattr(self._hub.routers, method)(*args)

    @property
    def replicas(self) -> dict[int, Attachment]:
        return dict(ChainMap(*(dict(group.attachments) for group in self.stages.values())))

    @property
    def names(self) -> dict[int, str]:
        replicas = {slot: each.name for slot, each in self.replicas.items()}
        return dict(enumerate(self.plan.names)) | replicas

    def address_of(self, process: int) -> tuple[Handle, str] | None:
        """An actor's handle and the id by which it knows this session, unless it has left."""
        if process in self._actors.handles:
            return self._actors.handles[process], self.id
        replica = self.replicas.get(process)
        return (replica.actors.handles[process], replica.id) if replica and replica.actors else None

    async def ask_actors(self, function: Callable[..., Any], *args: Any) -> dict[int, Any]:
        """Runs function(instance, session_id, *args) in each actor, even one that is busy.

        Replicas that die or leave meanwhile are left out.
        """
        replicas = [each for each in self.replicas.values() if each.is_open]
        asking = [each.ask(function, each.id, *args) for each in replicas]
        of_replicas = await asyncio.gather(*asking, return_exceptions=True)
        arguments = dict.fromkeys(self._actors.handles, (self.id, *args))
        answers = await self._actors.ask(function, arguments, at_once=True)
        for replica, answer in zip(replicas, of_replicas, strict=True):
            if not isinstance(answer, BaseException):
                answers[replica.slot] = answer
        return answers

    async def ask_routers(self, method: str, *args: Any) -> dict[int, Any]:
        return {r: await self.call_routers(r, "call", r, method, *args) for r in self.plan.routers}

    def describe_host(self, host: int) -> str:
        names = [self.plan.names[process] for process in self.topology.hosts[host].bells]
        shown = names if len(names) <= 8 else [*names[:8], "..."]
        return f"{self._endpoints[host][0]} ({', '.join(shown)})"

    def trim(self) -> None:
        """Gives memory that is free, but kept for speed, back. Any thread may call this."""
        if (memory := self.memory) and (connections := self.connections):
            memory.trim()
            for each in [connections, *(replica.connections for replica in self.replicas.values())]:
                for connection in each.to_hubs:
                    connection.send(Signal.TRIM)

    async def activities(self, actors: list[int]) -> Activities:
        """Leaves out the actors on other hosts if they do not all answer quickly."""
        assert self.memory is not None
        near = filter(self.topology.is_with_driver, actors)
        found = {actor: self.memory.activity_of(actor) for actor in near}
        far = dict.fromkeys(set(actors) - set(found), (self.id,))
        with contextlib.suppress(asyncio.TimeoutError, RayError):
            asking = self._actors.ask(calls.activity, far, at_once=True)
            answers = await asyncio.wait_for(asking, _ANSWER_SECONDS)
            found |= {actor: answer for actor, answer in answers.items() if answer}
        return found

    async def stop_actors(self, deadline: Callable[[], float]) -> list[str]:
        """Waits for running methods, and returns the names of those that outlast the deadline."""
        if self.memory is None or self.connections is None:
            return []
        for group in self.stages.values():
            await group.stop()
        self.memory.leave()
        replicas = list(self.replicas.values())
        stopping = (each.connections.stop_actors(deadline) for each in replicas)
        actors, *slots = await asyncio.gather(self.connections.stop_actors(deadline), *stopping)
        busy = (await self.activities(actors)).values()
        names = [self.plan.name_of(step) for _, step, doing in busy if doing is Activity.RUNNING]
        return names + [each.name for each, is_busy in zip(replicas, slots, strict=True) if is_busy]

    async def close(self) -> None:
        memory, connections, hub = self.memory, self.connections, self._hub
        replicas = list(self.replicas.values())
        self.memory = self.connections = self._hub = None
        self.stages = {}
        if connections is None or hub is None:
            return
        connections.tell_who_is_gone(self.topology)
        await hub.close()
        closing = [connections.close(), *(each.connections.close() for each in replicas)]
        present = {actor for each in await asyncio.gather(*closing) for actor in each}
        if memory is not None:
            memory.mark_left([*{*self.plan.actors, *(each.slot for each in replicas)} - present])
            memory.close()
