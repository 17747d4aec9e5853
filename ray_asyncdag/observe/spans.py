"""What a timeline has recorded."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ray_asyncdag._native import SpanKind
from ray_asyncdag.compiler.plan import Plan


class Span(NamedTuple):
    """Times are in nanoseconds. `step` means nothing in the driver's spans."""

    process: int
    begin: int
    end: int
    execution: int
    step: int
    kind: SpanKind


class Recording(Protocol):
    plan: Plan
    names: dict[int, str]
    spans: list[Span]
    dropped: dict[str, int]


def describe(recording: Recording, span: Span) -> tuple[str, str]:
    """Its name and category. Brackets keep all other names from ending in a method's."""
    if span.kind is not SpanKind.CALL:
        category = span.kind.name.lower().replace("_", " ")
        return f"[{category}]", category
    step = recording.plan.steps[span.step]
    if step.action:
        return f"[{step.method}]", "transfer"
    return f"{recording.names[span.process]}.{step.method}", "call"


@dataclass
class Bar:
    """What is drawn for a span, or for the equal spans of the executions in one batch."""

    spans: list[Span]
    # Bars of one process that have the same lane never overlap.
    lane: int
    is_deferred: bool


def bars_of(recording: Recording) -> list[Bar]:
    batches: dict[Span, list[Span]] = defaultdict(list)
    for span in sorted(recording.spans, key=lambda span: span.begin):
        is_call = span.kind in (SpanKind.CALL, SpanKind.FINISHING)
        batches[span._replace(execution=0) if is_call else span].append(span)
    bars = []
    # For each process and kind of lane, when each of those lanes is free again.
    ends: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for span, spans in batches.items():
        is_deferred = span.kind is SpanKind.FINISHING
        own = ends[span.process, is_deferred]
        lane = next((lane for lane, end in enumerate(own) if end <= span.begin), len(own))
        own[lane : lane + 1] = [span.end]
        bars.append(Bar(spans, lane, is_deferred))
    return bars
