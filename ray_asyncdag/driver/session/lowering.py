"""Lowers the driver's part of a Plan to what the native driver is built from."""

from ray_asyncdag.base import tracing
from ray_asyncdag.compiler.plan import (
    ANY_METHOD,
    DRIVER,
    Argument,
    Bindings,
    Constant,
    Edge,
    Plan,
    Signature,
    TraceContext,
    Value,
)
from ray_asyncdag.driver.options import Options
from ray_asyncdag.protocol.topology import Spec, Topology, alarm_ring

_DEFAULT_WINDOW = 64
# Batches and concurrent calls need more executions to keep them full.
_DEFAULT_UNORDERED_WINDOW = 1024
_LARGEST_WINDOW = 4096
# Every edge has a slot for each execution in the window, so huge graphs get a smaller one.
_MOST_SLOTS = 1 << 17
_WEIGHT_OF_A_STREAM = 4
_SMALLEST_DEFAULT_WINDOW = 16


def lower(plan: Plan, bindings: Bindings, options: Options) -> Spec:
    positional = _counts_taken_as_they_are(plan.signature)
    sinks = sinks_of(plan)
    sink_of = {edge.value: position for position, edge in enumerate(sinks)}
    return dict(
        inputs=[
            dict(
                selector=_selector_of(edge.value),
                constant=bindings.constants[edge.value.index]
                if isinstance(edge.value, Constant)
                else None,
                truth=getattr(edge.value, "truth", None),
            )
            for edge in plan.edges
            if edge.writer == DRIVER
        ],
        fewest_positional=positional.start,
        too_many_positional=positional.stop,
        takes_other_keywords=plan.signature.takes_other_keywords,
        sinks=len(sinks),
        outputs=[sink_of[value] for value in plan.outputs],
        window=window_of(plan, options),
        is_ordered=plan.is_ordered,
        has_independent_outputs=options.independent_outputs,
        stops_on_error=options.on_error == "stop",
        # A direct call gets items only if it asks for a stream.
        streams=[]
        if plan.steps and plan.steps[0].method == ANY_METHOD
        else [position for position, edge in enumerate(sinks) if edge.reading_steps],
    )


def _selector_of(value: Value) -> object:
    if isinstance(value, TraceContext):
        return tracing.context_to_send
    return value.key if isinstance(value, Argument) else None


def lower_connection(plan: Plan, topology: Topology) -> Spec:
    sinks = sinks_of(plan)
    return dict(
        inputs=[topology.outbox(edge) for edge in plan.edges if edge.writer == DRIVER],
        sinks=[edge.id for edge in sinks],
        alarms=[alarm_ring(plan, process) for process in range(DRIVER + 1, len(plan.names))],
        credits=[topology.credit_from(None, e.value) if e.reading_steps else None for e in sinks],
    )


def sinks_of(plan: Plan) -> list[Edge]:
    """The outputs and then the leaves, an order that is the same however tensors are routed."""
    to_driver = {edge.value: edge for edge in plan.edges if DRIVER in edge.readers}
    return [to_driver[value] for value in dict.fromkeys([*plan.outputs, *to_driver])]


def _counts_taken_as_they_are(signature: Signature) -> range:
    """Any other number of positional arguments is left to `selecting.select`."""
    fewest, most = signature.fewest_positional, signature.most_positional
    if not signature.is_rays:
        return range(0)
    return range(2 if fewest == 1 and signature.has_unused_selectors else fewest, most + 1)


def window_of(plan: Plan, options: Options) -> int:
    """How many executions may be unfinished at once."""
    if options.max_inflight_executions is not None:
        return min(options.max_inflight_executions, _LARGEST_WINDOW)
    default = _DEFAULT_WINDOW if plan.is_ordered else _DEFAULT_UNORDERED_WINDOW
    edges = sum(_WEIGHT_OF_A_STREAM if edge.reading_steps else 1 for edge in plan.edges)
    return max(_SMALLEST_DEFAULT_WINDOW, min(default, _MOST_SLOTS // edges))
