"""Describes each actor's schedule, and each edge's channel with the reason for it."""

from ray_asyncdag.compiler.plan import Edge, Plan, Result
from ray_asyncdag.protocol.topology import Topology


def channel_of(topology: Topology, writer: int, reader: int) -> tuple[str, str]:
    """The channel's name, and the reason for it."""
    if topology.host_of[writer] == topology.host_of[reader]:
        return "shared memory", "both ends are on one host"
    return "network", "the ends are on different hosts"


def name_of(plan: Plan, edge: Edge) -> str:
    source = plan.name_of(edge.value.step) if isinstance(edge.value, Result) else "driver"
    readers = ", ".join(plan.names[process] for process in edge.readers)
    return f"{edge.value} of {source} -> {readers}" if edge.writer else f"{edge.value} -> {readers}"


def explain(plan: Plan, topology: Topology) -> str:
    lines = []
    for process, steps in plan.steps_by_process().items():
        lines.append(f"{plan.names[process]}, on host {topology.host_of[process]}, runs in order:")
        lines += [f"  {step}" for step in steps]
    lines.append("edges:")
    for edge in plan.edges:
        for reader in edge.readers:
            channel, reason = channel_of(topology, edge.writer, reader)
            ends = f"{plan.names[edge.writer]} -> {plan.names[reader]}"
            lines.append(f"  {edge.value}, {ends}: {channel}, because {reason}")
    for step in plan.steps:
        for value in step.reads():
            if plan.writer_of(value) == step.process:
                name = plan.names[step.process]
                lines.append(
                    f"  {value}, inside {name}: no channel, because it stays in one process"
                )
    return "\n".join([*dict.fromkeys(lines), *plan.describe_routes(), plan.describe_outputs()])
