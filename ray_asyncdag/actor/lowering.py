"""Lowers an actor's plan to the registers, inboxes and outboxes of a native program."""

import itertools
from collections.abc import Callable
from typing import Any

from ray_asyncdag.actor.finishers import DEFERRED_TYPES
from ray_asyncdag.compiler.plan import DRIVER, Done, Nested, Step, Value
from ray_asyncdag.compiler.tensor_plan import Announce, Assemble, Vote
from ray_asyncdag.protocol.actor_plan import ActorPlan
from ray_asyncdag.protocol.topology import Spec

Method = Callable[..., Any]


def lower(plan: ActorPlan, function_for: Callable[[Step], Method], stops_on_error: bool) -> Spec:
    inboxes = {edge.value: index for index, edge in enumerate(plan.incoming)}
    outboxes = {edge.value: index for index, edge in enumerate(plan.outgoing)}
    to_driver = {edge.value for edge in plan.outgoing if DRIVER in edge.readers}
    last_reader = {value: step.id for step in plan.steps for value in step.reads()}
    registers: dict[Value, int] = {
        value: index for index, value in enumerate([*plan.constants, *last_reader])
    }

    def lower_step(step: Step, following: Step | None) -> Spec:
        reads = step.reads()
        function = function_for(step)
        encoded = step.operands[0] if isinstance(step.action, Assemble) else None
        is_flat = not any(isinstance(operand, Nested) for operand in step.operands)
        return dict(
            id=step.id,
            function=function if is_flat else _filling_templates(function, step),
            keyword_names=step.keywords if is_flat and step.keywords else None,
            receives=[
                dict(
                    inbox=inboxes[value],
                    target=registers[value],
                    is_last_reader=last_reader[value] == step.id,
                    stays_encoded=value == encoded,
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
            results=[dict(target=registers.get(v), outbox=outboxes.get(v)) for v in step.results()],
            leaf_outbox=outboxes.get(Done(step.id)),
            reaches_driver=not to_driver.isdisjoint([*step.results(), Done(step.id)]),
            takes_lock=step.action is None or isinstance(step.action, Vote),
            # An announcement follows its method at once, and reads what that returned.
            leaves_lock_held=following is not None and isinstance(following.action, Announce),
        )

    return dict(
        steps=[*map(lower_step, plan.steps, [*plan.steps[1:], None])],
        registers=[*plan.constants.values(), *[None] * len(last_reader)],
        inboxes=[edge.id for edge in plan.incoming],
        outboxes=plan.outboxes,
        alarm=plan.alarm,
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
