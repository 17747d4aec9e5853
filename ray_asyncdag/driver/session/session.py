"""One set of shared memory and connections to a graph's actors, from joining to leaving.

A graph has one session, or with `restart=True` a new one after each death. Everything here runs
on the supervisor.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Callable

from ray.exceptions import RayError

from ray_asyncdag import _native
from ray_asyncdag._native import Activity
from ray_asyncdag.actor import calls
from ray_asyncdag.compiler.plan import DRIVER, Plan
from ray_asyncdag.driver.options import Options
from ray_asyncdag.driver.session.actor_plans import actor_plans
from ray_asyncdag.driver.session.actor_set import ActorSet
from ray_asyncdag.driver.session.connections import Connections, Faults, OnSignal
from ray_asyncdag.driver.session.lowering import sinks_of, window_of
from ray_asyncdag.driver.session.planner import Planner
from ray_asyncdag.driver.session.setup import Setup
from ray_asyncdag.protocol.control import Signal
from ray_asyncdag.protocol.hub import Hub
from ray_asyncdag.protocol.topology import DRIVERS_HOST, Topology, alarm_ring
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
        self._actors, self._options = actors, options
        self._hub: Hub | None = None

    async def open(
        self, planner: Planner, driver: _native.Driver, eventfd: int, on_signal: OnSignal
    ) -> None:
        """Call stop_actors() and close() afterwards, whether or not this succeeds."""
        settings, options = network.Settings.from_environment(), self._options
        budget = shared_memory.budget_for(options.max_memory)
        everybody = dict.fromkeys(self._actors.handles, (planner.needs_gpus,))
        locations = await self._actors.ask(calls.survey, everybody)
        plan = self.plan = planner.plan_for(locations)
        keys = [shared_memory.host_key(), *(locations[actor].host for actor in plan.actors)]
        self.topology = topology = Topology(plan, self.window, keys)
        plans = actor_plans(plan, planner.bindings, topology, options)

        hub = self._hub = Hub(topology.hosts[DRIVERS_HOST], budget, settings, {DRIVER: eventfd})
        connections = self.connections = Connections(topology, on_signal, self.faults)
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
            bells = {process: hub.eventfds[process] for process in topology.bells_of(DRIVER)}
            inputs = [topology.outbox(edge) for edge in plan.edges if edge.writer == DRIVER]
            alarms = [alarm_ring(plan, actor) for actor in plan.actors]
            driver.connect(self.memory, bells, inputs, [edge.id for edge in sinks_of(plan)], alarms)
        except Exception:
            # Clients that were turned away do not know why.
            hub.raise_if_unable_to_admit()
            raise
        finally:
            setup.hand_over(connections)
            await hub.stop_admitting()

    def describe_host(self, host: int) -> str:
        names = [self.plan.names[process] for process in self.topology.hosts[host].bells]
        shown = names if len(names) <= 8 else [*names[:8], "..."]
        return f"{self._endpoints[host][0]} ({', '.join(shown)})"

    def trim(self) -> None:
        """Gives memory that is free, but kept for speed, back. Any thread may call this."""
        if (memory := self.memory) and (connections := self.connections):
            memory.trim()
            for connection in connections.to_hubs:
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
        self.memory.leave()
        busy = (await self.activities(await self.connections.stop_actors(deadline))).values()
        return [self.plan.name_of(step) for _, step, doing in busy if doing is Activity.RUNNING]

    async def close(self) -> None:
        memory, connections, hub = self.memory, self.connections, self._hub
        self.memory = self.connections = self._hub = None
        if connections is None or hub is None:
            return
        connections.tell_who_is_gone()
        await hub.close()
        gone = await connections.close()
        if memory is not None:
            memory.mark_left(gone)
            memory.close()
