"""Collects a graph's statistics since it was compiled, or since its last restart."""

from ray_asyncdag.actor import calls as actor_calls
from ray_asyncdag.actor.cpu_wait import Starvation
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.driver.session.session import Session
from ray_asyncdag.observe.explain import name_of
from ray_asyncdag.observe.stats import GraphStats, MethodStats, StageStats, latency_fields


async def _stage_stats(session: Session, sent: dict[int, int]) -> list[StageStats]:
    """Adds the bytes that routers have passed on to `sent`."""
    found = []
    for router, counts in (await session.ask_routers("counts")).items():
        calls, requests, skips, retries, lost, latencies, queued, sizes = counts
        sent.update(zip((edge.id for edge in session.topology.outputs[router]), sizes, strict=True))
        if group := session.stages.get(router):
            held = {
                each.name: await group.node.call_router("held_by", each.slot)
                for each in list(group.attachments.values())
                if each.is_open
            }
            stage = StageStats(
                name=session.plan.name_of(group.node.step.id),
                replicas=held,
                queued=queued,
                calls=calls,
                executions=requests,
                mean_batch_size=requests / max(calls, 1),
                skips=skips,
                retries=retries,
                lost_replicas=lost,
                **latency_fields(latencies),
            )
            found.append(stage)
    return found


async def collect(graph: LiveGraph) -> GraphStats:
    graph.life.raise_if_closed()
    session = graph.session
    plan, driver, memory, names = session.plan, graph.driver, session.memory, session.names
    counts = await session.ask_actors(actor_calls.counts)
    driver.drain()
    elapsed = max(driver.time_in_use, 1)
    sent = driver.bytes_sent()
    starved: dict[str, Starvation] = {}
    # Nodes that call one method of one actor are counted together.
    totals: dict[tuple[int, str], tuple[int, ...]] = {}
    for process, answer in sorted(counts.items()):
        steps, edges, starvation = answer or ({}, {}, None)
        if starvation:
            starved[names[process]] = starvation
        sent |= edges
        for step, (calls, busy, skips, _) in steps.items():
            key = process, f"{names[process]}.{plan.steps[step].method}"
            before = totals.get(key, (0, 0, 0))
            totals[key] = before[0] + calls, before[1] + busy, before[2] + skips
    stages = await _stage_stats(session, sent)
    shares = dict.fromkeys(sorted(counts), 0.0)
    for (process, _), (_, busy, _) in totals.items():
        shares[process] += busy / elapsed
    ran = [key for key, (calls, *_) in totals.items() if calls]
    slowest = max(ran, key=lambda key: (shares[key[0]], totals[key][1]), default=None)
    return GraphStats(
        name=graph.name,
        executions=driver.executions,
        cancelled=driver.cancelled,
        stages=stages,
        errors=driver.failed,
        in_flight=driver.unfinished,
        **latency_fields(driver.latencies()),
        starved_actors={name: each.share for name, each in starved.items()},
        warnings=[_warn_of(name, each) for name, each in starved.items()],
        actor_busy_share={names[process]: min(share, 1) for process, share in shares.items()},
        methods=[
            MethodStats(
                name, calls, busy / 1e9, busy / max(calls, 1) / 1e9, min(busy / elapsed, 1), skips
            )
            for (_, name), (calls, busy, skips) in totals.items()
        ],
        edge_bytes={name_of(plan, edge): sent.get(edge.id, 0) for edge in plan.edges},
        arena_bytes={}
        if memory is None
        else {
            "leased": memory.leased_bytes,
            "committed": memory.committed_bytes,
            "limit": memory.limit,
        },
        bottleneck=slowest[1] if slowest else None,
    )


def _warn_of(actor: str, starvation: Starvation) -> str:
    remedy = "Give it more cores, or stop what competes for them."
    if starvation.niceness > 0:
        remedy = (
            f"Ray has lowered its priority (niceness {starvation.niceness}). Start Ray with "
            "RAY_worker_niceness=0, or free some cores."
        )
    return (
        f"{actor} is starved of CPU: it waited for a core {starvation.share:.0%} of the time. "
        + remedy
    )
