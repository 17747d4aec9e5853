"""Lowers an actor's plan to the registers, inboxes and outboxes of a native program."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from ray_asyncdag.actor.executors.pending import Items
from ray_asyncdag.actor.finishers import DEFERRED_TYPES
from ray_asyncdag.base.batches import NO_LIMIT, Balancing
from ray_asyncdag.compiler.plan import DRIVER, Done, Nested, Step, Streaming, Value
from ray_asyncdag.compiler.tensor_plan import Announce, Assemble, Vote
from ray_asyncdag.protocol.actor_plan import ActorPlan
from ray_asyncdag.protocol.topology import Spec

Method = Callable[..., Any]


def lower(
    plan: ActorPlan,
    function_for: Callable[[Step], Method],
    stops_on_error: bool,
    pending_types: tuple[type, ...],
) -> Spec:
    inboxes = {edge.value: index for index, edge in enumerate(plan.incoming)}
    outboxes = {edge.value: index for index, edge in enumerate(plan.outgoing)}
    to_driver = {edge.value for edge in plan.outgoing if DRIVER in edge.readers}
    readers: dict[Value, list[int]] = defaultdict(list)
    for step in plan.steps:
        for value in step.reads():
            readers[value].append(step.id)
    registers = {value: index for index, value in enumerate([*plan.constants, *readers])}

    rings = list(plan.inboxes)
    streams = {edge.value for edge in plan.outgoing if edge.reading_steps}

    def lower_streams(step: Step, streaming: Streaming) -> Spec:
        inputs, own = [], plan.streams[step.id]
        for value, (ring, credit) in zip(streaming.inputs, own.inputs, strict=True):
            inputs.append(dict(inbox=len(rings), target=registers[value], credit=credit))
            rings.append(ring)
        balancing = step.stage if step.stage and streaming.inputs else Balancing(None, None, 0, 0)
        return dict(
            inputs=inputs,
            credits=own.credits,
            receipt=own.receipt,
            is_per_item=streaming.is_per_item,
            reads_ahead=streaming.reads_ahead,
            batch_size=balancing.batch_size or 1,
            most_calls=balancing.in_flight or NO_LIMIT,
            batch_wait=balancing.batch_wait_nanoseconds,
        )

    def lower_step(step: Step, following: Step | None) -> Spec:
        reads = step.reads()
        last_read = {v for v in reads if readers[v][-1] == step.id}
        # In an unordered graph any of several readers may be last, so the frame keeps the value.
        last_read = {v for v in last_read if plan.is_ordered or len(readers[v]) == 1}
        if step.streaming and step.streaming.is_per_item:
            last_read = set()
        last_read.update(step.stream_inputs)
        function = function_for(step)
        encoded = step.operands[0] if isinstance(step.action, Assemble) else None
        is_flat = not any(isinstance(operand, Nested) for operand in step.operands)
        return dict(
            id=step.id,
            num_returns=step.num_returns,
            function=function if is_flat else _filling_templates(function, step),
            keyword_names=step.keywords if is_flat and step.keywords else None,
            receives=[
                dict(
                    inbox=inboxes[value],
                    target=registers[value],
                    is_last_reader=value in last_read,
                    stays_encoded=value == encoded,
                )
                for value in reads
                if value in inboxes
            ],
            reads=[registers[value] for value in reads],
            arguments=[registers[value] for value in step.passed_values()],
            last_uses=[registers[v] for v in reads if v in inboxes or v in last_read],
            results=[
                dict(
                    index=v.index,
                    truth=v.truth,
                    target=None if v in streams else registers.get(v),
                    outbox=outboxes.get(v),
                )
                for v in step.results()
            ],
            leaf_outbox=outboxes.get(Done(step.id)),
            reaches_driver=not to_driver.isdisjoint([*step.results(), Done(step.id)]),
            is_batched=_is_batched(step),
            takes_lock=step.action is None or isinstance(step.action, Vote),
            # An announcement follows its method at once, and reads what that returned.
            leaves_lock_held=following is not None and isinstance(following.action, Announce),
            streams=step.streaming and lower_streams(step, step.streaming),
        )

    return dict(
        steps=[*map(lower_step, plan.steps, [*plan.steps[1:], None])],
        constants=[*plan.constants.values()],
        registers=len(registers),
        inboxes=rings,
        outboxes=plan.outboxes,
        alarm=plan.alarm,
        is_ordered=plan.is_ordered,
        stops_on_error=stops_on_error,
        deferred_types=DEFERRED_TYPES,
        pending_types=pending_types,
        generator_type=Items,
    )


def _is_batched(step: Step) -> bool:
    return step.stage is not None and step.stage.batch_size is not None


def _filling_templates(method: Method, step: Step) -> Method:
    """Takes the step's values one after another, as `Step.passed_values` lists them."""
    positional = len(step.operands) - len(step.keywords)

    def fill(template: Any, parts: list[Any]) -> Any:
        if _is_batched(step):
            return [template.fill(row) for row in zip(*parts, strict=True)]
        return template.fill(parts)

    def call(*values: Any) -> Any:
        remaining = iter(values)
        arguments = [
            fill(next(remaining), list(itertools.islice(remaining, len(operand.parts))))
            if isinstance(operand, Nested)
            else next(remaining)
            for operand in step.operands
        ]
        keywords = dict(zip(step.keywords, arguments[positional:], strict=True))
        return method(*arguments[:positional], **keywords)

    return call
