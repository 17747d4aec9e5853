"""Lays a Plan's rings over the hosts that its actors turn out to be on.

Every host has the same rings and seats, of which it uses its own. One more seat belongs to the
host's gateway, which stands in for all readers and writers elsewhere.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from ray_asyncdag.compiler.plan import DRIVER, Edge, Plan
from ray_asyncdag.runtime.specs import ExportSpec, GatewaySpec, ImportSpec, OutboxSpec, Shape

DRIVERS_HOST = 0


def alarm_ring(plan: Plan, seat: int) -> int:
    """After the edges' rings comes one for each actor, for early word of a failure."""
    return len(plan.edges) + seat - 1


@dataclass
class HostLayout:
    index: int
    shape: Shape
    gateway: GatewaySpec
    # For each seat on this host, the seats whose doorbells it needs, its own included.
    bells: dict[int, set[int]] = field(default_factory=dict)
    peers: set[int] = field(default_factory=set)

    @property
    def hub_seat(self) -> int:
        return min(self.bells)


class Topology:
    def __init__(self, plan: Plan, window: int, host_keys: list[str]) -> None:
        """`host_keys` has one key for each seat, and equal keys for seats that share memory."""
        numbers: dict[str, int] = {}
        self.host_of = [numbers.setdefault(key, len(numbers)) for key in host_keys]
        self.gateway_seat = len(host_keys)
        self._plan = plan
        rings = len(plan.edges) + len(plan.actor_seats)
        shape = Shape(self.gateway_seat + 1, rings, 1 << (window - 1).bit_length())
        self.hosts = [
            HostLayout(index, shape, GatewaySpec(self.gateway_seat, index == DRIVERS_HOST, [], []))
            for index in range(len(numbers))
        ]
        for seat, host in enumerate(self.host_of):
            self.hosts[host].bells[seat] = {seat}
        # The driver wakes its whole host when the graph ends.
        self.hosts[DRIVERS_HOST].bells[DRIVER].update(self.hosts[DRIVERS_HOST].bells)
        for edge in plan.edges:
            self._lay(edge.id, edge.writer, edge.readers, is_alarm=False)
        for seat in plan.actor_seats:
            self._lay(alarm_ring(plan, seat), seat, (DRIVER,), is_alarm=True)

    def _lay(self, ring: int, writer: int, readers: tuple[int, ...], is_alarm: bool) -> None:
        home = self.hosts[self.host_of[writer]]
        home.bells[writer].update(self._local(writer, readers))
        elsewhere: dict[int, list[int]] = defaultdict(list)
        for reader in readers:
            if self.host_of[reader] != home.index:
                elsewhere[self.host_of[reader]].append(reader)
        if elsewhere:
            home.gateway.exports.append(ExportSpec(ring, list(elsewhere)))
        for host, seats in elsewhere.items():
            self.hosts[host].gateway.imports.append(ImportSpec(ring, seats, is_alarm))
            self.hosts[host].peers.add(home.index)
            home.peers.add(host)

    def _local(self, writer: int, readers: tuple[int, ...]) -> tuple[int, ...]:
        host = self.host_of[writer]
        return tuple(
            {seat if self.host_of[seat] == host else self.gateway_seat for seat in readers}
        )

    def is_with_driver(self, seat: int) -> bool:
        return self.host_of[seat] == DRIVERS_HOST

    def outbox(self, edge: Edge) -> OutboxSpec:
        landing = edge.hint.device if edge.hint else None
        return OutboxSpec(edge.id, self._local(edge.writer, edge.readers), landing)

    def alarm(self, seat: int) -> OutboxSpec:
        return OutboxSpec(alarm_ring(self._plan, seat), self._local(seat, (DRIVER,)))

    def bells_of(self, seat: int) -> list[int]:
        return sorted(self.hosts[self.host_of[seat]].bells[seat])
