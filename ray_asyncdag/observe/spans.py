"""What a timeline has recorded."""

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
    spans: list[Span]
    dropped: dict[str, int]


def describe(plan: Plan, span: Span) -> tuple[str, str]:
    """Its name and category. Brackets keep all other names from ending in a method's."""
    if span.kind is not SpanKind.CALL:
        category = span.kind.name.lower().replace("_", " ")
        return f"[{category}]", category
    step = plan.steps[span.step]
    return (f"[{step.method}]", "transfer") if step.action else (plan.name_of(span.step), "call")
