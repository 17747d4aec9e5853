"""Lowers an actor's share of a Plan to the registers, inboxes and outboxes of a native program."""

import itertools
from collections.abc import Callable
from typing import Any

from ray_asyncdag.compiler.plan import DRIVER, Done, Nested, Step, Value
from ray_asyncdag.compiler.tensor_plan import Announce, Assemble, Vote
from ray_asyncdag.runtime.actor.finishers import DEFERRED_TYPES
from ray_asyncdag.runtime.actor.share import Share
from ray_asyncdag.runtime.specs import ProgramSpec, ReceiveSpec, ResultSpec, StepSpec

Method = Callable[..., Any]


def lower(
    share: Share, function_for: Callable[[Step], Method], stops_on_error: bool
) -> ProgramSpec:
    inboxes = {edge.value: index for index, edge in enumerate(share.incoming)}
    outboxes = {edge.value: index for index, edge in enumerate(share.outgoing)}
    to_driver = {edge.value for edge in share.outgoing if DRIVER in edge.readers}
    last_reader = {value: step.id for step in share.steps for value in step.reads()}
    registers: dict[Value, int] = {
        value: index for index, value in enumerate([*share.constants, *last_reader])
    }

    def lower_step(step: Step, following: Step | None) -> StepSpec:
        reads = step.reads()
        function = function_for(step)
        encoded = step.operands[0] if isinstance(step.action, Assemble) else None
        is_flat = not any(isinstance(operand, Nested) for operand in step.operands)
        return StepSpec(
            id=step.id,
            function=function if is_flat else _filling_templates(function, step),
            keyword_names=step.keywords if is_flat and step.keywords else None,
            receives=[
                ReceiveSpec(
                    inboxes[value],
                    registers[value],
                    last_reader[value] == step.id,
                    value == encoded,
                )
                for value in reads
                if value in inboxes
            ],
            arguments=[registers[value] for value in step.passed_values()],
            last_uses=[
                registers[value]
                for value in reads
                if value in inboxes or last_reader[value] == step.id
            ],
            results=[ResultSpec(registers.get(v), outboxes.get(v)) for v in step.results()],
            leaf_outbox=outboxes.get(Done(step.id)),
            reaches_driver=not to_driver.isdisjoint([*step.results(), Done(step.id)]),
            takes_lock=step.action is None or isinstance(step.action, Vote),
            # An announcement follows its method at once, and reads what that returned.
            leaves_lock_held=following is not None and isinstance(following.action, Announce),
        )

    return ProgramSpec(
        steps=[*map(lower_step, share.steps, [*share.steps[1:], None])],
        registers=[*share.constants.values(), *[None] * len(last_reader)],
        inboxes=[edge.id for edge in share.incoming],
        outboxes=share.outboxes,
        alarm=share.alarm,
        stops_on_error=stops_on_error,
        deferred_types=DEFERRED_TYPES,
    )


def _filling_templates(method: Method, step: Step) -> Method:
    """Takes the step's values one after another, as `Step.passed_values` lists them."""
    positional = len(step.operands) - len(step.keywords)

    def call(*values: Any) -> Any:
        remaining = iter(values)
        arguments = [
            next(remaining).fill(list(itertools.islice(remaining, len(operand.parts))))
            if isinstance(operand, Nested)
            else next(remaining)
            for operand in step.operands
        ]
        keywords = dict(zip(step.keywords, arguments[positional:], strict=True))
        return method(*arguments[:positional], **keywords)

    return call
