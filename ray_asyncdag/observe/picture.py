"""Draws a timeline with matplotlib."""

from collections import defaultdict
from typing import Any

from ray_asyncdag._native import SpanKind
from ray_asyncdag.observe.spans import Bar, Recording, bars_of, describe

# Calls are coloured by execution, so that one can be followed from lane to lane.
_EXECUTION_COLOURS = ("#1565c0", "#2e7d32", "#6a1b9a", "#00838f", "#ad1457")
_COLOURS = {
    "waiting": "#eeeeee",
    "waiting for lock": "#ef9a9a",
    "decoding": "#ffd54f",
    "sending": "#ff8f00",
    "submitting": "#e53935",
    "queued": "#b0bec5",
    "skipped": "#00e5ff",
    "transfer": "#795548",
    "result": "#000000",
}
# Further concurrent spans of one process are drawn over each other.
_MOST_LANES = 4
_LABEL_STYLE: Any = dict(ha="center", va="center", color="white", size=7, parse_math=False)
_WIDTH_INCHES, _CHARACTERS_ACROSS, _MOST_LABELS = 12, 170, 400


def figure_of(timeline: Recording) -> Any:
    try:
        from matplotlib.figure import Figure
        from matplotlib.patches import Patch
    except ImportError:
        raise ImportError(
            "A picture needs matplotlib: install the extra ray_asyncdag[plot], or save as .json."
        ) from None

    plan = timeline.plan
    work = [span for span in timeline.spans if span.kind is not SpanKind.WAITING]
    start = min((span.begin for span in work), default=0)
    length = max((span.end - start for span in work), default=1)
    lanes: dict[tuple[int, bool, int], list[Bar]] = defaultdict(list)
    lanes.update({(process, False, 0): [] for process in timeline.names})
    for bar in bars_of(timeline):
        lanes[bar.spans[0].process, bar.is_deferred, min(bar.lane, _MOST_LANES - 1)].append(bar)

    figure = Figure(figsize=(_WIDTH_INCHES, 1.3 + 0.45 * len(lanes)), layout="constrained")
    axes = figure.subplots()
    used, labels = set(), 0
    for row, key in enumerate(sorted(lanes)):
        bars, colours = [], []
        for bar in lanes[key]:
            category = describe(timeline, span := bar.spans[0])[1]
            used.add(category)
            left, width = (span.begin - start) / 1e6, (span.end - span.begin) / 1e6
            # Even the shortest work stays visible.
            bars.append(
                (left, width if span.kind is SpanKind.WAITING else max(width, length / 1.5e9))
            )
            colours.append(
                _COLOURS.get(category)
                or _EXECUTION_COLOURS[span.execution % len(_EXECUTION_COLOURS)]
            )
            tag = f"x{len(bar.spans)}" if len(bar.spans) > 1 else span.execution
            text = f"{plan.steps[span.step].method} {tag}" if category == "call" else ""
            fits = width * 1e6 / length * _CHARACTERS_ACROSS > len(text)
            if text and fits and labels < _MOST_LABELS:
                labels += 1
                axes.text(left + width / 2, row, text, **_LABEL_STYLE)
        axes.broken_barh(bars, (row - 0.38, 0.76), facecolors=colours)
    names = [
        timeline.names[process] + (", deferred" if is_deferred else "")
        for process, is_deferred, _ in sorted(lanes)
    ]
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlim=(0, length / 1e6), ylim=(len(names) - 0.5, -0.5), xlabel="ms")
    if timeline.dropped:
        axes.set_title(f"{sum(timeline.dropped.values()):,} later spans were dropped", size=9)
    legend = [Patch(color=_EXECUTION_COLOURS[0], label="call, coloured by execution")]
    legend += [Patch(color=colour, label=name) for name, colour in _COLOURS.items() if name in used]
    figure.legend(
        handles=legend, loc="outside upper center", ncols=len(legend), frameon=False, fontsize=8
    )
    return figure
