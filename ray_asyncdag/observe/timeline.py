"""Records what each process of a live graph does, on the driver's clock."""

import contextlib
import io
import json
import os
import struct
import time
import weakref
from pathlib import Path
from typing import Any

from ray.exceptions import RayError

from ray_asyncdag._native import SPAN_FORMAT, SpanKind
from ray_asyncdag._ray import actors
from ray_asyncdag.actor import calls
from ray_asyncdag.base.background import logger, supervisor
from ray_asyncdag.base.checks import whole_number
from ray_asyncdag.compiler.plan import DRIVER
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.observe.chrome_trace import trace_of
from ray_asyncdag.observe.picture import figure_of
from ray_asyncdag.observe.spans import Span

_SPAN = struct.Struct(SPAN_FORMAT)
_MOST_SPANS = 10_000_000
_CLOCK_READINGS = 8

_latest: "weakref.WeakValueDictionary[LiveGraph, Timeline]" = weakref.WeakValueDictionary()


class Timeline:
    """Records during its `with` block. Each process keeps its first `max_spans` spans."""

    def __init__(self, graph: LiveGraph, max_spans: int) -> None:
        self.plan = graph.session.plan
        self.names = graph.session.names
        self._clock_of: dict[int, int] = {}
        self.spans: list[Span] = []
        # The number of spans that did not fit, by the name of their process.
        self.dropped: dict[str, int] = {}
        self._graph = graph
        self._capacity = min(whole_number("max_spans", max_spans), _MOST_SPANS)
        self._has_recorded = False

    def __enter__(self) -> "Timeline":
        # One that Ctrl-C cut short is recording too, but nobody has it any more.
        if self._graph.driver.is_recording and self._graph in _latest:
            raise RuntimeError("This graph is already recording a timeline. End that one first.")
        _latest[self._graph] = self
        self._graph.life.raise_if_closed()
        supervisor.run(self._ask_all(calls.start_recording, "start_recording", self._capacity))
        self._graph.driver.start_recording(self._capacity)
        return self

    def __exit__(self, *exception: object) -> None:
        graph = self._graph
        graph.driver.drain()
        recorded = {DRIVER: graph.driver.stop_recording()}
        offsets: dict[int, int] = {}
        if graph.life.cause is None:
            recorded |= supervisor.run(self._ask_all(calls.stop_recording, "stop_recording"))
            offsets = supervisor.run(self._clock_offsets())
        else:
            logger.warning(
                "The graph ended inside the timeline, so only the driver's part is left."
            )
        spans = [
            Span(process, begin, end, execution, step, SpanKind(kind))
            for process, (data, _) in recorded.items()
            for begin, end, execution, step, kind in _SPAN.iter_unpack(data)
        ]
        self.spans = aligned(spans, offsets, self._clock_of)
        self.dropped = {self.names[s]: count for s, (_, count) in recorded.items() if count}
        self._has_recorded = True
        if self.dropped:
            logger.warning("The timeline dropped later spans: %s. Raise max_spans.", self.dropped)

    async def _ask_all(self, function: Any, method: str, *args: Any) -> dict[int, Any]:
        session = self._graph.session
        self.names |= session.names
        self._clock_of |= dict(enumerate(session.topology.host_of))
        for router, group in session.stages.items():
            for slot, each in group.attachments.items():
                # A replica on another host than its router's is taken to have a clock of its own.
                self._clock_of[slot] = self._clock_of[router] if each.is_near else slot
        return await session.ask_actors(function, *args) | await session.ask_routers(method, *args)

    async def _clock_offsets(self) -> dict[int, int]:
        """How far each other clock is ahead, to within half of the best round trip."""
        offsets = {}
        for process, clock in self._clock_of.items():
            if (
                clock
                and clock not in offsets
                and (address := self._graph.session.address_of(process))
            ):
                with contextlib.suppress(RayError):
                    offsets[clock] = min([await _read(address[0]) for _ in range(_CLOCK_READINGS)])[
                        1
                    ]
        return offsets

    def save(self, path: str | os.PathLike[str]) -> None:
        """A .json file is a Chrome trace for Perfetto. A .png, .svg or .pdf is a picture."""
        if not self._has_recorded:
            raise RuntimeError("Save a timeline after its `with` block has ended.")
        file = Path(path)
        if file.suffix.lower() == ".json":
            file.write_text(json.dumps(trace_of(self)))
        elif file.suffix.lower() in (".png", ".svg", ".pdf"):
            figure_of(self).savefig(file)
        else:
            raise ValueError(
                f"Cannot save a timeline as {file.name!r}. Use .json, .png, .svg or .pdf."
            )

    def _repr_png_(self) -> bytes:
        figure_of(self).savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


async def _read(actor: actors.Handle) -> tuple[int, int]:
    """The round trip, and how far the actor's clock is ahead."""
    before = time.monotonic_ns()
    theirs = await actors.call_at_once(actor, calls.clock)
    after = time.monotonic_ns()
    return after - before, theirs - (before + after) // 2


def aligned(spans: list[Span], offsets: dict[int, int], host_of: Any) -> list[Span]:
    """No call begins before its execution was submitted, or ends after its result was seen."""
    if not offsets:
        return spans
    submitted = {span.execution: span.begin for span in spans if span.kind is SpanKind.SUBMITTING}
    seen = {span.execution: span.end for span in spans if span.kind is SpanKind.RESULT}
    far = [
        span for span in spans if span.kind is SpanKind.CALL and host_of[span.process] in offsets
    ]
    for span in far:
        if span.execution in seen:
            host = host_of[span.process]
            offsets[host] = max(offsets[host], span.end - seen[span.execution])
    for span in far:
        if span.execution in submitted:
            host = host_of[span.process]
            offsets[host] = min(offsets[host], span.begin - submitted[span.execution])
    return [
        span._replace(begin=span.begin - offset, end=span.end - offset)
        for span in spans
        for offset in [offsets.get(host_of[span.process], 0)]
    ]
