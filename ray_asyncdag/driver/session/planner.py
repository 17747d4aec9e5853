"""Routes a graph's tensors, and does so again when a trial fails or an actor has moved."""

import dataclasses
from typing import Any

from ray_asyncdag._ray import actors, compiled_graph
from ray_asyncdag.base.background import logger
from ray_asyncdag.compiler.channels import ChannelFacts, GivenCommunicator
from ray_asyncdag.compiler.passes import finish_plan
from ray_asyncdag.compiler.plan import Bindings, Plan
from ray_asyncdag.compiler.tensor_plan import Location
from ray_asyncdag.driver.options import Options


class Planner:
    def __init__(self, unrouted: Plan, bindings: Bindings, options: Options) -> None:
        self._unrouted, self.bindings = unrouted, bindings
        self._facts = _facts_for(bindings, options)
        self._plan: Plan | None = None
        has_collectives = any(step.action for step in unrouted.steps)
        has_hints = any(hint.transport != "shm" for hint in unrouted.hints.values())
        self.needs_gpus = unrouted.is_ordered and (has_collectives or has_hints)

    def plan_for(self, locations: dict[int, Location]) -> Plan:
        if self._plan is None or (self.needs_gpus and locations != self._facts.locations):
            self._facts, self._plan = dataclasses.replace(self._facts, locations=locations), None
            self._plan = finish_plan(self._unrouted, self._facts)
        return self._plan

    def avoid_ipc(self, failures: list[tuple[int, int, str]]) -> None:
        """Each is the writer, the reader and the cause."""
        locations, failed = self._facts.locations, dict(self._facts.failed_ipc)
        for writer, reader, cause in failures:
            logger.info("CUDA IPC failed from %s: %s", self._unrouted.names[writer], cause)
            pair = locations[writer].gpu, locations[reader].gpu
            failed[pair] = f"{failed[pair]}; {cause}" if pair in failed else cause
        self._facts, self._plan = dataclasses.replace(self._facts, failed_ipc=failed), None


def _facts_for(bindings: Bindings, options: Options) -> ChannelFacts:
    default = options.default_communicator
    default_number = None if default == "create" else bindings.number_of(default)

    def describe(communicator: Any) -> GivenCommunicator:
        handles = sorted(communicator.get_actor_handles(), key=communicator.get_rank)
        if list(map(communicator.get_rank, handles)) != list(range(communicator.get_world_size())):
            raise ValueError(
                f"The ranks of {type(communicator).__name__} do not match its actors and its "
                "world size. Each rank from 0 must belong to exactly one actor."
            )
        return GivenCommunicator(
            tuple(bindings.process_by_actor_id.get(actors.actor_id(handle)) for handle in handles),
            communicator.get_transport_name() == "cpu",
            compiled_graph.is_rays_cpu_communicator(communicator),
        )

    return ChannelFacts(
        overlaps=options.overlap_gpu_communication,
        uses_gloo=options.tensor_backend == "gloo",
        communicators=tuple(map(describe, bindings.communicators)),
        default_communicator=default_number,
        may_create_groups=default is not None,
        has_registered_class=compiled_graph.registered_context() is not None,
    )
