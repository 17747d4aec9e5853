"""The part of a Plan that one actor is sent."""

from collections import defaultdict
from dataclasses import dataclass

from ray_asyncdag.compiler.plan import DRIVER, Bindings, Constant, Edge, Plan, Step
from ray_asyncdag.runtime.specs import OutboxSpec


@dataclass(frozen=True)
class Share:
    seat: int
    name: str
    steps: list[Step]
    incoming: list[Edge]
    outgoing: list[Edge]
    alarm: OutboxSpec
    constants: dict[Constant, object]

    def seats_to_ring(self) -> list[int]:
        readers = (seat for edge in self.outgoing for seat in edge.readers)
        return sorted({DRIVER, self.seat, *readers})


def shares_of(plan: Plan, bindings: Bindings) -> dict[int, Share]:
    incoming: dict[int, list[Edge]] = defaultdict(list)
    outgoing: dict[int, list[Edge]] = defaultdict(list)
    for edge in plan.edges:
        outgoing[edge.writer].append(edge)
        for reader in edge.readers:
            incoming[reader].append(edge)
    return {
        seat: Share(
            seat=seat,
            name=plan.seat_names[seat],
            steps=steps,
            incoming=incoming[seat],
            outgoing=outgoing[seat],
            alarm=OutboxSpec.alarm(plan, seat),
            constants={
                value: bindings.constants[value.index]
                for step in steps
                for value in step.passed_values()
                if isinstance(value, Constant)
            },
        )
        for seat, steps in plan.steps_by_seat().items()
    }
