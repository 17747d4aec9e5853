"""Lays a Plan's rings over the hosts that its actors turn out to be on.

Every host's memory has room for all rings and processes, and uses only its own. The gateway counts
as one more process, which stands in for all readers and writers elsewhere.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ray_asyncdag.compiler.plan import DRIVER, Edge, Plan

DRIVERS_HOST = 0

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

    @property
    def hub(self) -> int:
        return min(self.bells)


class Topology:
    def __init__(self, plan: Plan, window: int, host_keys: list[str]) -> None:
        """`host_keys` has one key for each process, and those that share memory have equal ones."""
        numbers: dict[str, int] = {}
        self.host_of = [numbers.setdefault(key, len(numbers)) for key in host_keys]
        self.gateway = len(host_keys)
        self._plan = plan
        rings = len(plan.edges) + len(plan.actors)
        capacity = 1 << (window - 1).bit_length()
        shape = dict(processes=self.gateway + 1, rings=rings, ring_capacity=capacity)
        self.hosts = [HostLayout(index, shape, self.gateway) for index in range(len(numbers))]
        for process, host in enumerate(self.host_of):
            self.hosts[host].bells[process] = {process}
        # The driver wakes its whole host when the graph ends.
        self.hosts[DRIVERS_HOST].bells[DRIVER].update(self.hosts[DRIVERS_HOST].bells)
        for edge in plan.edges:
            self._lay(edge.id, edge.writer, edge.readers, is_alarm=False)
        for process in plan.actors:
            self._lay(alarm_ring(plan, process), process, (DRIVER,), is_alarm=True)

    def _lay(self, ring: int, writer: int, readers: tuple[int, ...], is_alarm: bool) -> None:
        home = self.hosts[self.host_of[writer]]
        home.bells[writer].update(self._local(writer, readers))
        elsewhere: dict[int, list[int]] = defaultdict(list)
        for reader in readers:
            if self.host_of[reader] != home.index:
                elsewhere[self.host_of[reader]].append(reader)
        if elsewhere:
            home.exports.append(dict(ring=ring, hosts=list(elsewhere)))
        for host, processes in elsewhere.items():
            self.hosts[host].imports.append(dict(ring=ring, readers=processes, is_alarm=is_alarm))
            self.hosts[host].peers.add(home.index)
            home.peers.add(host)

    def _local(self, writer: int, readers: tuple[int, ...]) -> tuple[int, ...]:
        host = self.host_of[writer]
        return tuple({each if self.host_of[each] == host else self.gateway for each in readers})

    def is_with_driver(self, process: int) -> bool:
        return self.host_of[process] == DRIVERS_HOST

    def outbox(self, edge: Edge) -> Spec:
        device, readers = edge.hint and edge.hint.device, self._local(edge.writer, edge.readers)
        return dict(ring=edge.id, readers=readers, target_device=device)

    def alarm(self, process: int) -> Spec:
        readers = self._local(process, (DRIVER,))
        return dict(ring=alarm_ring(self._plan, process), readers=readers, target_device=None)

    def bells_of(self, process: int) -> list[int]:
        return sorted(self.hosts[self.host_of[process]].bells[process])
