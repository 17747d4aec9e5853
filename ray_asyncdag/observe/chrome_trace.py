"""Writes a timeline in Chrome's trace event format."""

import itertools
from collections.abc import Iterator
from typing import Any

from ray_asyncdag._native import SpanKind
from ray_asyncdag.compiler.plan import DRIVER, Done, Result, Value
from ray_asyncdag.observe.spans import Recording, Span, describe


def _thread_of(span: Span) -> int:
    """Each step finishes its deferred results on a thread of its own."""
    return 1 + span.step if span.kind is SpanKind.FINISHING else 0


def trace_of(timeline: Recording) -> dict[str, Any]:
    plan = timeline.plan
    start = min((span.begin for span in timeline.spans), default=0)

    def place(span: Span) -> dict[str, Any]:
        return {"pid": span.process + 1, "tid": _thread_of(span), "ts": (span.begin - start) / 1000}

    events: list[dict[str, Any]] = []
    threads = {(span.process, _thread_of(span)) for span in timeline.spans}
    for process, thread in sorted({*((p, 0) for p in range(len(plan.names))), *threads}):
        name = "deferred results" if thread else plan.names[process]
        where = {"ph": "M", "pid": process + 1, "tid": thread, "args": {"name": name}}
        kinds = ["thread_name"] if thread else ["process_name", "thread_name"]
        events += [{**where, "name": kind} for kind in kinds]
    for span in timeline.spans:
        name, category = describe(plan, span)
        details = {"dur": (span.end - span.begin) / 1000, "args": {"execution": span.execution}}
        events.append({"ph": "X", "name": name, "cat": category, **place(span), **details})
    for number, (source, target) in enumerate(_arrows(timeline)):
        arrow = {"name": "[execution]", "cat": "flow", "id": number}
        events += [
            {"ph": "s", **arrow, **place(source)},
            {"ph": "f", "bp": "e", **arrow, **place(target)},
        ]
    return {
        "traceEvents": events,
        "displayTimeUnit": "ns",
        "otherData": {"dropped": timeline.dropped},
    }


def _arrows(timeline: Recording) -> Iterator[tuple[Span, Span]]:
    plan = timeline.plan
    # A deferred result leaves from where it was finished.
    calls = {(s.execution, s.step): s for s in timeline.spans if s.kind is SpanKind.CALL}
    finishes = {(s.execution, s.step): s for s in timeline.spans if s.kind is SpanKind.FINISHING}
    submits = {s.execution: s for s in timeline.spans if s.kind is SpanKind.SUBMITTING}
    to_driver = [edge.value for edge in plan.edges if DRIVER in edge.readers]

    def origin(value: Value, execution: int) -> Span | None:
        if isinstance(value, Result | Done):
            return finishes.get((execution, value.step)) or calls.get((execution, value.step))
        return submits.get(execution)

    results = (span for span in timeline.spans if span.kind is SpanKind.RESULT)
    for target in itertools.chain(calls.values(), results):
        values = to_driver if target.process == DRIVER else plan.steps[target.step].reads()
        sources = {origin(value, target.execution) for value in values}
        yield from ((source, target) for source in sources if source is not None)
    yield from ((calls[key], finish) for key, finish in finishes.items() if key in calls)
