"""Adds an edge for each value that leaves its process."""

from collections import defaultdict
from dataclasses import replace

from ray_asyncdag.compiler.plan import DRIVER, Done, Edge, Plan, Start, Step, Value


def connect(plan: Plan) -> Plan:
    plan = replace(plan, steps=tuple(_gated(plan)))
    readers: dict[Value, set[int]] = defaultdict(set)
    is_read = set(plan.outputs)
    for step in plan.steps:
        for value in step.reads():
            is_read.add(value)
            if plan.writer_of(value) != step.process:
                readers[value].add(step.process)
    for value in plan.outputs:
        readers[value].add(DRIVER)
    for step in plan.steps:
        if is_read.isdisjoint(step.results()):
            readers[Done(step.id)].add(DRIVER)
    edges = tuple(
        Edge(
            index,
            value,
            plan.writer_of(value),
            tuple(sorted(processes)),
            plan.hints.get(value),
        )
        for index, (value, processes) in enumerate(readers.items())
    )
    return replace(plan, edges=edges)


def _gated(plan: Plan) -> list[Step]:
    """A step that nothing holds back would run ahead of the driver for ever."""
    first_steps = [steps[0] for steps in plan.steps_by_process().values()]
    leading = {step.id for step in (first_steps if plan.is_ordered else plan.steps)}
    return [
        replace(step, awaits=(Start(),)) if step.id in leading and not step.reads() else step
        for step in plan.steps
    ]
