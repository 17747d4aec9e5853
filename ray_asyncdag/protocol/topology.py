"""Lays a Plan's rings over the hosts that its actors turn out to be on.

Every host's memory has room for all rings and processes, and uses only its own. The gateway counts
as one more process, which stands in for all readers and writers elsewhere.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from ray_asyncdag.base.batches import Balancing
from ray_asyncdag.compiler.plan import DRIVER, Edge, Plan, Receipt, Result, Start, Step, Value

DRIVERS_HOST = 0
# Each stage has a process number and rings set aside for this many replicas.
MOST_REPLICAS = 256

# Has the keys that SPEC_FIELDS lists in the native struct that it fills.
Spec = dict[str, Any]


def alarm_ring(plan: Plan, process: int) -> int:
    """After the edges' rings comes one for each actor, for early word of a failure."""
    return len(plan.edges) + process - 1


@dataclass
class HostLayout:
    index: int
    shape: Spec
    gateway: int
    # The rings that the gateway sends to other hosts, and those that it fills from them.
    exports: list[Spec] = field(default_factory=list)
    imports: list[Spec] = field(default_factory=list)
    # For each process on this host, the processes whose doorbells it needs, its own included.
    bells: dict[int, set[int]] = field(default_factory=dict)
    peers: set[int] = field(default_factory=set)
    routers: dict[int, Spec] = field(default_factory=dict)

    @property
    def hub(self) -> int:
        return min(self.bells.keys() - self.routers.keys())


class Topology:
    def __init__(self, plan: Plan, window: int, host_keys: list[str]) -> None:
        """`host_keys` has one key for each process, and those that share memory have equal ones."""
        numbers: dict[str, int] = {}
        self.host_of = [numbers.setdefault(key, len(numbers)) for key in host_keys]
        self.gateway = len(host_keys)
        self._plan = plan
        self._inputs = {process: step.reads() for process, step in plan.routers.items()}
        self.outputs: dict[int, list[Edge]] = {process: [] for process in plan.routers}
        self.edge_of = {edge.value: edge for edge in plan.edges}
        for edge in plan.edges:
            if edge.writer in self.outputs and not isinstance(edge.value, Receipt):
                self.outputs[edge.writer].append(edge)
        processes, rings = self.gateway + 1, len(plan.edges) + len(plan.names) - 1
        # After the alarms, each reader of a stream has a ring for the credit that it gives back.
        streams = [edge for edge in plan.edges if edge.reading_steps]
        readings = [(edge.value, step) for edge in streams for step in edge.reading_steps]
        self._credit_rings = {reading: rings + index for index, reading in enumerate(readings)}
        stream_rings = [*(edge.id for edge in streams), *self._credit_rings.values()]
        rings += len(readings)
        self._first_slots: dict[int, tuple[int, int]] = {}
        for router in (process for process, step in plan.routers.items() if step.stage):
            self._first_slots[router] = processes, rings
            processes += MOST_REPLICAS
            first, rings = rings, rings + MOST_REPLICAS * sum(self._rings_of_a_replica(router))
            stream_rings += range(first, rings) if plan.routers[router].streaming else ()
        capacity = 1 << (window - 1).bit_length()
        shape = dict(
            processes=processes,
            rings=rings,
            ring_capacity=capacity,
            first_replica=self.gateway + 1,
            stream_rings=stream_rings,
        )
        self.hosts = [HostLayout(index, shape, self.gateway) for index in range(len(numbers))]
        for process, host in enumerate(self.host_of):
            self.hosts[host].bells[process] = {process}
        # The driver wakes its whole host when the graph ends, and when it cancels.
        self.hosts[DRIVERS_HOST].bells[DRIVER].update(
            self.hosts[DRIVERS_HOST].bells, [self.gateway]
        )
        for edge in plan.edges:
            self._lay(edge.id, edge.writer, edge.readers, may_be_late=False)
            for reading, reader in zip(edge.reading_steps, edge.readers, strict=False):
                ring = self._credit_rings[edge.value, reading]
                self._lay(ring, reader, (edge.writer,), may_be_late=True)
        for process in range(DRIVER + 1, self.gateway):
            self._lay(alarm_ring(plan, process), process, (DRIVER,), may_be_late=True)
        for process, step in plan.routers.items():
            self.hosts[self.host_of[process]].routers[process] = self._router(step)

    def _rings_of_a_replica(self, router: int) -> tuple[int, int]:
        step = self._plan.routers[router]
        inputs, outputs = len(self._inputs[router]), len(self.outputs[router])
        return inputs + self.sends_items(step), outputs + len(step.stream_inputs)

    def sends_items(self, step: Step) -> bool:
        return bool(self.credits_for(step))

    def credits_for(self, step: Step) -> list[int]:
        """The rings on which the readers of the step's items give credit back."""
        edges = filter(None, map(self.edge_of.get, step.results()))
        return [self._credit_rings[e.value, each] for e in edges for each in e.reading_steps]

    def receipt_from(self, step: Step) -> Spec | None:
        if (edge := self.edge_of.get(Receipt(step.id))) is None:
            return None
        return dict(ring=edge.id, readers=self._local(edge.writer, edge.readers))

    def credit_from(self, step: Step | None, value: Value) -> Spec:
        """Where a reader of a stream gives credit back. None stands for the driver."""
        reader, number = (step.process, step.id) if step else (DRIVER, None)
        writer = self._local(reader, (self.edge_of[value].writer,))
        return dict(ring=self._credit_rings[value, number], readers=writer)

    def slots_of(self, router: int) -> range:
        """The process numbers of a stage's replicas."""
        return range(first := self._first_slots[router][0], first + MOST_REPLICAS)

    def rings_of(self, router: int, slot: int) -> tuple[range, range]:
        """Those that a replica reads, and those that it writes. In each, credit comes last."""
        first_slot, first_ring = self._first_slots[router]
        read, written = self._rings_of_a_replica(router)
        start = first_ring + (slot - first_slot) * (read + written)
        return range(start, start + read), range(start + read, start + read + written)

    def _router(self, step: Step) -> Spec:
        inputs, edges = self._inputs[step.process], self.outputs[step.process]
        # The operands of a `when` are pairs: see translate._choice_operands.
        chosen = [inputs.index(value) for value in step.passed_values()] if step.is_choice else []

        def output(edge: Edge) -> Spec:
            pair = (
                {None: 2, True: 4, False: 6}[edge.value.truth]
                if isinstance(edge.value, Result)
                else 0
            )
            readers = self._local(edge.writer, edge.readers)
            return dict(ring=edge.id, readers=readers, branches=chosen[pair : pair + 2])

        alarm = dict(ring=alarm_ring(self._plan, step.process), branches=[])
        reaches_driver = any(DRIVER in edge.readers for edge in edges)
        balancing = step.stage or Balancing(None, None, 0, 0)
        if streaming := step.streaming:
            # A replica makes its own batches, of the items of all the streams that it has.
            balancing = replace(balancing, batch_size=None, batch_wait=0)
        return dict(
            process=step.process,
            step=step.id,
            inputs=[self.edge_of[value].id for value in inputs],
            outputs=list(map(output, edges)),
            alarm=[]
            if reaches_driver or streaming
            else [dict(alarm, readers=self._local(step.process, (DRIVER,)))],
            needed=range(len(step.awaits if step.is_choice else inputs)),
            condition=chosen[:2],
            batch_size=balancing.batch_size or 1,
            batch_wait=balancing.batch_wait_nanoseconds,
            retries=balancing.retries,
            streams=[
                dict(input=inputs.index(value), credit=self.credit_from(step, value))
                for value in step.stream_inputs
            ],
            credits=self.credits_for(step),
            receipt=self.receipt_from(step),
            empty_branches=[inputs.index(value) for value in streaming.nothing]
            if streaming
            else [],
            makes_items=self.sends_items(step),
            has_streams=streaming is not None,
            answers_each_item=bool(
                streaming
                and streaming.is_per_item
                and not streaming.generates
                and self.sends_items(step)
            ),
        )

    def _lay(self, ring: int, writer: int, readers: tuple[int, ...], may_be_late: bool) -> None:
        home = self.hosts[self.host_of[writer]]
        home.bells[writer].update(self._local(writer, readers))
        elsewhere: dict[int, list[int]] = defaultdict(list)
        for reader in readers:
            if self.host_of[reader] != home.index:
                elsewhere[self.host_of[reader]].append(reader)
        if elsewhere:
            home.exports.append(dict(ring=ring, hosts=list(elsewhere)))
        for host, processes in elsewhere.items():
            self.hosts[host].imports.append(
                dict(ring=ring, readers=processes, may_be_late=may_be_late)
            )
            self.hosts[host].peers.add(home.index)
            home.peers.add(host)

    def _local(self, writer: int, readers: tuple[int, ...]) -> tuple[int, ...]:
        host = self.host_of[writer]
        near = tuple(each for each in readers if self.host_of[each] == host)
        return near if near == readers else (*near, self.gateway)

    def is_with_driver(self, process: int) -> bool:
        return self.host_of[process] == DRIVERS_HOST

    def outbox(self, edge: Edge) -> Spec:
        is_routed = not self._plan.routers.keys().isdisjoint([edge.writer, *edge.readers])
        return dict(
            edge=edge.id,
            ring=edge.id,
            readers=self._local(edge.writer, edge.readers),
            target_device=edge.hint and edge.hint.device,
            repeats_definitions=is_routed,
        )

    def alarm(self, process: int) -> Spec:
        return self.outbox(Edge(alarm_ring(self._plan, process), Start(), process, (DRIVER,)))

    def bells_of(self, process: int) -> list[int]:
        return sorted(self.hosts[self.host_of[process]].bells[process])
