"""Refuses a Plan that could deadlock or overrun a ring, whichever pass made it.

Writers never wait, so a plan is free of deadlock if its steps have one order in which each comes
after all that it reads. Rings are safe if every step is held back by the driver and reported to it.
"""

import itertools

from ray_asyncdag.compiler.plan import DRIVER, Done, Plan, Result, Step, Value
from ray_asyncdag.compiler.tensor_plan import Receive, Reduce, Transmit


def verify(plan: Plan) -> None:
    readers = {edge.value: set(edge.readers) for edge in plan.edges}
    read_by_process: dict[int, set[Value]] = {process: set() for process in range(len(plan.names))}
    for position, step in enumerate(plan.steps):
        if step.id != position:
            raise _refusal(plan, position, f"is numbered {step.id} but stands at {position}")
        if not (plan.is_ordered and read_by_process[step.process]) and not step.reads():
            raise _refusal(plan, step.id, "waits for nothing, so it would run without end")
        for value in step.reads():
            _check_read(plan, step, value, readers.get(value, set()))
            read_by_process[step.process].add(value)

    for value in plan.outputs:
        if DRIVER not in readers.get(value, ()):
            raise ValueError(f"The graph would deadlock: no edge brings {value} to the driver.")
    for value, processes in readers.items():
        if any(
            process != DRIVER and value not in read_by_process[process] for process in processes
        ):
            raise ValueError(f"The graph would overrun a ring: a reader never takes {value}.")
    _check_transfers(plan)
    for step in plan.steps:
        if not any(
            value in readers or value in read_by_process[step.process]
            for value in (*step.results(), Done(step.id))
        ):
            raise _refusal(plan, step.id, "never reports to the driver")


def _check_transfers(plan: Plan) -> None:
    """Transfers do block, so all parts of each must stand together in the one order."""
    parts = [
        (step, step.action)
        for step in plan.steps
        if isinstance(step.action, Transmit | Receive | Reduce)
    ]
    for _, together in itertools.groupby(parts, key=lambda part: part[1].transfer):
        steps, actions = zip(*together, strict=True)
        first = actions[0]
        if isinstance(first, Transmit):
            expected = [steps[0].process]
            expected += (
                plan.groups[leg.group].processes[r] for leg in first.legs for r in leg.readers
            )
        else:
            expected = [*first.collective.processes] if isinstance(first, Reduce) else []
        if sorted(step.process for step in steps) != sorted(expected):
            raise _refusal(plan, steps[0].id, "starts a transfer that its peers do not join")


def _check_read(plan: Plan, step: Step, value: Value, readers: set[int]) -> None:
    if isinstance(value, Result):
        if value.step >= step.id:
            raise _refusal(plan, step.id, f"waits for {value}, which cannot run before it")
        if value.index >= plan.steps[value.step].num_returns:
            raise _refusal(plan, step.id, f"waits for {value}, which is never returned")
    if plan.writer_of(value) != step.process and step.process not in readers:
        raise _refusal(plan, step.id, f"waits for {value}, which no edge brings to it")


def _refusal(plan: Plan, step: int, problem: str) -> ValueError:
    return ValueError(f"The graph would deadlock: {plan.name_of(step)} {problem}.")
