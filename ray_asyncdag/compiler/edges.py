"""Adds an edge for each value that leaves its process."""

import itertools
from collections import defaultdict
from dataclasses import replace

from ray_asyncdag.compiler.plan import DRIVER, Done, Edge, Plan, Receipt, Start, Step, Value


def connect(plan: Plan) -> Plan:
    plan = replace(plan, steps=tuple(_gated(plan)))
    # For each value, the steps that get it through a ring. None stands for the driver.
    readers: dict[Value, dict[int | None, int]] = defaultdict(dict)
    is_read = set(plan.outputs)
    for step in plan.steps:
        for value in step.reads():
            is_read.add(value)
            if plan.writer_of(value) != step.process or value in step.stream_inputs:
                readers[value][step.id] = step.process
    for value in plan.outputs:
        readers[value][None] = DRIVER
    for step in plan.steps:
        if is_read.isdisjoint(step.results()):
            readers[Done(step.id)][None] = DRIVER
        if step.stream_inputs:
            readers[Receipt(step.id)][None] = DRIVER

    def edge(index: int, value: Value) -> Edge:
        steps, processes = tuple(readers[value]), tuple(readers[value].values())
        if plan.origin_of(value) is None:
            steps, processes = (), tuple(sorted(set(processes)))
        return Edge(index, value, plan.writer_of(value), processes, plan.hints.get(value), steps)

    return replace(plan, edges=tuple(itertools.starmap(edge, enumerate(readers))))


def _gated(plan: Plan) -> list[Step]:
    """A step that nothing holds back would run ahead of the driver for ever."""
    first_steps = [steps[0] for steps in plan.steps_by_process().values()]
    leading = {step.id for step in (first_steps if plan.is_ordered else plan.steps)}

    def is_held_back(step: Step) -> bool:
        iterated = step.stream_inputs if step.streaming and step.streaming.iterates else ()
        return step.id not in leading or len(step.reads()) > len(iterated)

    return [step if is_held_back(step) else replace(step, awaits=(Start(),)) for step in plan.steps]
