"""Writes a timeline in Chrome's trace event format."""

import itertools
from collections.abc import Iterator
from typing import Any

from ray_asyncdag._native import SpanKind
from ray_asyncdag.compiler.plan import DRIVER, Done, Result, Value
from ray_asyncdag.observe.spans import Bar, Recording, Span, bars_of, describe


def _thread_of(bar: Bar) -> int:
    return 2 * bar.lane + bar.is_deferred


def trace_of(timeline: Recording) -> dict[str, Any]:
    start = min((span.begin for span in timeline.spans), default=0)
    bars = bars_of(timeline)
    threads = {span: _thread_of(bar) for bar in bars for span in bar.spans}

    def place(span: Span) -> dict[str, Any]:
        return {"pid": span.process + 1, "tid": threads[span], "ts": (span.begin - start) / 1000}

    events: list[dict[str, Any]] = []
    used = {(span.process, thread) for span, thread in threads.items()}
    for process, thread in sorted({*((process, 0) for process in timeline.names), *used}):
        name = "deferred results" if thread % 2 else timeline.names[process]
        where = {"ph": "M", "pid": process + 1, "tid": thread, "args": {"name": name}}
        kinds = ["thread_name"] if thread else ["process_name", "thread_name"]
        events += [{**where, "name": kind} for kind in kinds]
    for bar in bars:
        name, category = describe(timeline, span := bar.spans[0])
        args: dict[str, Any] = {"execution": span.execution}
        if len(bar.spans) > 1:
            args |= {"batch_size": len(bar.spans), "executions": [s.execution for s in bar.spans]}
        details = {"dur": (span.end - span.begin) / 1000, "args": args}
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

    def origins(value: Value, execution: int) -> set[Span | None]:
        if not isinstance(value, Result | Done):
            return {submits.get(execution)}
        if (step := plan.steps[value.step]).is_choice:
            return {span for read in step.reads() for span in origins(read, execution)}
        return {finishes.get((execution, value.step)) or calls.get((execution, value.step))}

    results = (span for span in timeline.spans if span.kind is SpanKind.RESULT)
    for target in itertools.chain(calls.values(), results):
        values = to_driver if target.process == DRIVER else plan.steps[target.step].reads()
        sources = {span for value in values for span in origins(value, target.execution)}
        yield from ((source, target) for source in sources if source is not None)
    yield from ((calls[key], finish) for key, finish in finishes.items() if key in calls)
