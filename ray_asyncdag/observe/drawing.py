"""Draws a graph as it was bound, with Graphviz or as text."""

from collections import defaultdict

from ray_asyncdag.compiler.depths import depths
from ray_asyncdag.compiler.outline import Box
from ray_asyncdag.compiler.plan import Plan
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.driver.session.session import Session
from ray_asyncdag.observe.explain import channel_of, replicas_of
from ray_asyncdag.protocol.topology import Topology

_COLOURS = ("#bbdefb", "#ffe0b2", "#c8e6c9", "#e1bee7", "#fff9c4", "#ffcdd2", "#b2dfdb")


def _label(session: Session, box: Box) -> list[str]:
    step = session.plan.routers.get(box.process)
    if not box.is_call:
        return [box.text]
    if step:
        count = len(replicas_of(session, box.process))
        return [session.plan.names[box.process], box.text, f"{count} replicas, {step.stage}"]
    return [f"Actor: {session.plan.names[box.process]}", box.text]


def _channel(plan: Plan, topology: Topology, source: Box, target: Box) -> str:
    if source.process == target.process:
        return "same process"
    name = f"{plan.names[source.process]}.{source.method}"
    for route in plan.routes:
        if route.source == name and target.process in route.readers:
            return str(route.channel)
    return channel_of(topology, source.process, target.process)[0]


def draw(graph: LiveGraph, filename: str, format: str, view: bool, channel_details: bool) -> str:
    plan, topology, boxes = graph.session.plan, graph.session.topology, graph.outline
    try:
        import graphviz
    except ImportError:
        raise ImportError(
            'Drawing needs graphviz: install the extra ray_asyncdag[plot], or use format="ascii".'
        ) from None

    def as_text(lines: list[str]) -> str:
        # Graphviz would take <...> for HTML, \\N for the node's name and &lt; for an entity.
        escaped = (graphviz.escape(line.replace("&", "&amp;")) for line in lines)
        return "\\n".join(escaped)

    drawing = graphviz.Digraph("compiled_graph", format=format)
    for number, box in enumerate(boxes):
        colour = _COLOURS[(box.process - 1) % len(_COLOURS)] if box.process else "#eeeeee"
        label = graphviz.nohtml(as_text(_label(graph.session, box)))
        shape = "oval" if box.is_call else "box"
        drawing.node(str(number), label, shape=shape, style="filled", fillcolor=colour)
    for number, box in enumerate(boxes):
        for source in box.sources:
            channel = [_channel(plan, topology, boxes[source], box)] if channel_details else []
            label = ", ".join([*box.roles_of(source), *channel]) or None
            style = "dashed" if boxes[source].is_stream else None
            drawing.edge(str(source), str(number), label, style=style)
    drawing.render(filename, view=view)
    return str(drawing.source)


def as_ascii(graph: LiveGraph) -> str:
    plan, topology, boxes = graph.session.plan, graph.session.topology, graph.outline
    edges = [(source, number) for number, box in enumerate(boxes) for source in box.sources]
    lines = ["Nodes Information:"]
    lines += [
        f"{number} [{' '.join(_label(graph.session, box))!r}]" for number, box in enumerate(boxes)
    ]
    lines += ["", "Edges Information:"]
    for source, target in sorted(edges):
        channel = _channel(plan, topology, boxes[source], boxes[target])
        is_plain = channel in ("same process", "shared memory", "network", "host memory")
        lines.append(f"{source} {'--->' if is_plain else '+++>'} {target}")
    lines += ["", "Legend:", "+++> : a tensor transport", "---> : any other channel", "", "Graph:"]

    rows: dict[int, list[str]] = defaultdict(list)
    for number, depth in depths(dict(enumerate(box.sources for box in boxes))).items():
        box = boxes[number]
        sources = f"{','.join(map(str, box.sources))} -> " if box.sources else ""
        name = box.method if box.is_call else box.text
        rows[depth].append(f"[{sources}{number}: {name}]")
    return "\n".join([*lines, "\n  |\n".join("  ".join(rows[level]) for level in sorted(rows))])
