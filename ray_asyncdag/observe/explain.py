"""Describes each actor's schedule, and each edge's channel with the reason for it."""

from ray_asyncdag.compiler.plan import Edge, Plan, Result
from ray_asyncdag.driver.session.session import Session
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


def replicas_of(session: Session, router: int) -> list[str]:
    group = session.stages.get(router)
    return [
        f"{each.name}, over {'shared memory' if each.is_near else 'the network'}"
        for each in (list(group.attachments.values()) if group else ())
        if each.is_open
    ]


def explain(session: Session) -> str:
    plan, topology, lines = session.plan, session.topology, []
    for process, steps in plan.steps_by_process().items():
        if steps[0].stage:
            how = f"balances calls with {steps[0].stage}"
        elif steps[0].is_choice:
            how = "passes one branch on"
        else:
            how = "runs in order" if plan.is_ordered else "runs as inputs arrive"
        lines.append(f"{plan.names[process]}, on host {topology.host_of[process]}, {how}:")
        lines += [f"  {step}" for step in steps]
        lines += [f"  replica of %{steps[0].id}: {each}" for each in replicas_of(session, process)]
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
