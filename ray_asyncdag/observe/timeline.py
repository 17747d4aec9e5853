"""Records what each process of a live graph does, on the driver's clock."""

import io
import json
import os
import struct
import time
import weakref
from pathlib import Path

from ray_asyncdag._native import SPAN_FORMAT, SpanKind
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
        supervisor.run(self._graph.ask_actors(calls.start_recording, self._capacity))
        self._graph.driver.start_recording(self._capacity)
        return self

    def __exit__(self, *exception: object) -> None:
        graph = self._graph
        graph.driver.drain()
        recorded = {DRIVER: graph.driver.stop_recording()}
        offsets: dict[int, int] = {}
        if graph.life.cause is None:
            recorded |= supervisor.run(graph.ask_actors(calls.stop_recording))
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
        self.spans = aligned(spans, offsets, graph.session.topology.host_of)
        self.dropped = {self.plan.names[s]: count for s, (_, count) in recorded.items() if count}
        self._has_recorded = True
        if self.dropped:
            logger.warning("The timeline dropped later spans: %s. Raise max_spans.", self.dropped)

    async def _clock_offsets(self) -> dict[int, int]:
        """How far each other host's clock is ahead, to within half of the best round trip."""
        offsets = {}
        for host in self._graph.session.topology.hosts[1:]:
            readings = []
            for _ in range(_CLOCK_READINGS):
                before = time.monotonic_ns()
                asked = await self._graph.actors.ask(calls.clock, {host.hub: ()}, at_once=True)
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


def aligned(spans: list[Span], offsets: dict[int, int], host_of: list[int]) -> list[Span]:
    """No call begins before its execution was submitted, or ends after its result was seen."""
    if not offsets:
        return spans
    submitted = {span.execution: span.begin for span in spans if span.kind is SpanKind.SUBMITTING}
    seen = {span.execution: span.end for span in spans if span.kind is SpanKind.RESULT}
    far = [span for span in spans if span.kind is SpanKind.CALL and host_of[span.process]]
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
