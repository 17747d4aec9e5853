"""Records what each process of a live graph does, on the driver's clock."""

import enum
import io
import json
import os
import struct
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from ray_asyncdag.checks import whole_number
from ray_asyncdag.compiler.plan import DRIVER, Plan
from ray_asyncdag.runtime.actor import membership
from ray_asyncdag.runtime.background import logger, supervisor
from ray_asyncdag.runtime.driver.live_graph import LiveGraph

_SPAN = struct.Struct("qqQII")
_MOST_SPANS = 10_000_000
_CLOCK_READINGS = 8


class SpanKind(enum.IntEnum):
    """Keep in step with csrc/core/measures.h."""

    WAITING = 0
    DECODING = 1
    WAITING_FOR_LOCK = 2
    CALL = 3
    SENDING = 4
    FINISHING = 5
    SUBMITTING = 6
    RESULT = 7


class Span(NamedTuple):
    """Times are in nanoseconds. `step` means nothing in the driver's spans."""

    seat: int
    begin: int
    end: int
    execution: int
    step: int
    kind: SpanKind


def describe(plan: Plan, span: Span) -> tuple[str, str]:
    """Its name and category. Brackets keep all other names from ending in a method's."""
    if span.kind is not SpanKind.CALL:
        category = span.kind.name.lower().replace("_", " ")
        return f"[{category}]", category
    step = plan.steps[span.step]
    return (f"[{step.method}]", "transfer") if step.action else (plan.name_of(span.step), "call")


class Timeline:
    """Records during its `with` block. Each process keeps its first `max_spans` spans."""

    def __init__(self, graph: LiveGraph, max_spans: int) -> None:
        self.plan = graph.plan
        self.spans: list[Span] = []
        # The number of spans that did not fit, by the name of their process.
        self.dropped: dict[str, int] = {}
        self._graph = graph
        self._capacity = min(whole_number("max_spans", max_spans), _MOST_SPANS)
        self._has_recorded = False

    def __enter__(self) -> "Timeline":
        # One that Ctrl-C cut short is recording too, but nobody has it any more.
        if self._graph.driver.is_recording and self._graph.timeline() is not None:
            raise RuntimeError("This graph is already recording a timeline. End that one first.")
        self._graph.timeline = weakref.ref(self)
        supervisor.run(self._graph.ask_actors(membership.start_recording, self._capacity))
        self._graph.driver.start_recording(self._capacity)
        return self

    def __exit__(self, *exception: object) -> None:
        graph = self._graph
        graph.driver.drain()
        recorded = {DRIVER: graph.driver.stop_recording()}
        offsets: dict[int, int] = {}
        if graph.closed_with is None:
            recorded |= supervisor.run(graph.ask_actors(membership.stop_recording))
            offsets = supervisor.run(self._clock_offsets())
        else:
            logger.warning(
                "The graph ended inside the timeline, so only the driver's part is left."
            )
        spans = [
            Span(seat, begin, end, execution, step, SpanKind(kind))
            for seat, (data, _) in recorded.items()
            for begin, end, execution, step, kind in _SPAN.iter_unpack(data)
        ]
        self.spans = _aligned(spans, offsets, graph.topology.host_of)
        self.dropped = {
            self.plan.seat_names[s]: count for s, (_, count) in recorded.items() if count
        }
        self._has_recorded = True
        if self.dropped:
            logger.warning("The timeline dropped later spans: %s. Raise max_spans.", self.dropped)

    async def _clock_offsets(self) -> dict[int, int]:
        """How far each other host's clock is ahead, to within half of the best round trip."""
        offsets = {}
        for host in self._graph.topology.hosts[1:]:
            readings = []
            for _ in range(_CLOCK_READINGS):
                before = time.monotonic_ns()
                asked = await self._graph.roster.ask(
                    membership.clock, {host.hub_seat: ()}, at_once=True
                )
                after = time.monotonic_ns()
                readings.append((after - before, asked.popitem()[1] - (before + after) // 2))
            offsets[host.index] = min(readings)[1]
        return offsets

    def save(self, path: str | os.PathLike[str]) -> None:
        """A .json file is a Chrome trace for Perfetto. A .png, .svg or .pdf is a picture."""
        if not self._has_recorded:
            raise RuntimeError("Save a timeline after its `with` block has ended.")
        file = Path(path)
        if file.suffix.lower() == ".json":
            from ray_asyncdag.observe.chrome_trace import trace_of

            file.write_text(json.dumps(trace_of(self)))
        elif file.suffix.lower() in (".png", ".svg", ".pdf"):
            self._figure().savefig(file)
        else:
            raise ValueError(
                f"Cannot save a timeline as {file.name!r}. Use .json, .png, .svg or .pdf."
            )

    def _figure(self) -> Any:
        from ray_asyncdag.observe.picture import figure_of

        return figure_of(self)

    def _repr_png_(self) -> bytes:
        self._figure().savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


def _aligned(spans: list[Span], offsets: dict[int, int], host_of: list[int]) -> list[Span]:
    """No call begins before its execution was submitted, or ends after its result was seen."""
    if not offsets:
        return spans
    submitted = {span.execution: span.begin for span in spans if span.kind is SpanKind.SUBMITTING}
    seen = {span.execution: span.end for span in spans if span.kind is SpanKind.RESULT}
    for span in spans:
        if span.kind is SpanKind.CALL and (host := host_of[span.seat]) and span.execution in seen:
            offsets[host] = max(offsets[host], span.end - seen[span.execution])
    for span in spans:
        if (
            span.kind is SpanKind.CALL
            and (host := host_of[span.seat])
            and span.execution in submitted
        ):
            offsets[host] = min(offsets[host], span.begin - submitted[span.execution])
    return [
        span._replace(begin=span.begin - offset, end=span.end - offset)
        for span in spans
        for offset in [offsets.get(host_of[span.seat], 0)]
    ]
