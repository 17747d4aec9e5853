"""Says who waits for whom when a graph has made no progress for a long time."""

import asyncio
import contextlib
import time

from ray.exceptions import RayError

from ray_asyncdag import _native
from ray_asyncdag._native import Activity
from ray_asyncdag.actor import calls
from ray_asyncdag.base.background import logger
from ray_asyncdag.compiler.plan import Plan, Result
from ray_asyncdag.driver.session.session import Activities, Session

_MOST_LINES = 20
_ANSWER_SECONDS = 2.0


class StallLog:
    """Logs each different stall once."""

    def __init__(self, graph_id: str, session: Session, seconds: float | None) -> None:
        self._graph_id, self._session, self._seconds = graph_id, session, seconds
        self._finished = 0
        self._since = time.monotonic()
        self._logged: set[tuple[str, ...]] = set()

    async def check(self, driver: _native.Driver) -> None:
        """In an unordered graph, one long execution is no stall while others finish."""
        session, plan = self._session, self._session.plan
        finished = driver.retired if plan.is_ordered else driver.executions - driver.unfinished
        finished += driver.items
        if not driver.unfinished or finished != self._finished:
            self._finished, self._since = finished, time.monotonic()
            return
        waited = time.monotonic() - self._since
        if self._seconds is None or waited < self._seconds:
            return
        if plan.is_ordered:
            found = who_waits(plan, await session.activities(plan.actors), driver.retired)
        else:
            found = await _where_executions_are(session)
        lines = tuple(found[:_MOST_LINES])
        if lines and lines not in self._logged:
            self._logged.add(lines)
            logger.warning(
                "Graph %s has stalled: the driver has waited %.0f s for execution %d.\n  %s",
                self._graph_id,
                waited,
                driver.retired,
                "\n  ".join(lines),
            )


async def _where_executions_are(session: Session) -> list[str]:
    plan, names, lines = session.plan, session.names, []
    with contextlib.suppress(asyncio.TimeoutError, RayError, ConnectionError):
        counts = await asyncio.wait_for(session.ask_actors(calls.counts), _ANSWER_SECONDS)
        for process, answer in counts.items():
            for step, (*_, unfinished) in answer[0].items() if answer else ():
                if unfinished:
                    name = f"{names[process]}.{plan.steps[step].method}"
                    lines.append(f"{name} has {unfinished} executions running or ready to run")
        for router, (*_, queued, _) in (await session.ask_routers("counts")).items():
            if queued and (group := session.stages.get(router)):
                replicas = sum(each.is_open for each in group.attachments.values())
                name = plan.name_of(plan.routers[router].id)
                lines.append(f"{name} has {queued} executions queued for its {replicas} replicas")
    return lines or ["an actor does not answer, or executions wait for the network"]


def who_waits(plan: Plan, places: Activities, execution: int) -> list[str]:
    """One line for each actor that has not finished the execution, the busy ones first."""

    def has_run(step: int) -> bool:
        if plan.steps[step].is_choice:
            sources = [v.step for v in plan.steps[step].reads() if isinstance(v, Result)]
            return all(map(has_run, sources))
        return places.get(plan.steps[step].process, (0, 0))[:2] > (execution, step)

    busy = [f"{plan.names[s]} does not answer" for s in plan.actors if s not in places]
    waiting = []
    for at_execution, step, activity in places.values():
        if at_execution > execution:
            continue
        name = plan.name_of(step)
        missing = [
            plan.name_of(value.step)
            for value in plan.steps[step].reads()
            if isinstance(value, Result) and not has_run(value.step)
        ]
        if activity is Activity.RUNNING:
            busy.append(f"{name} is still running")
        elif activity is Activity.AWAITING_LOCK:
            busy.append(f"{name} waits for a plain call on its actor to return")
        elif activity is Activity.AWAITING_MEMORY:
            busy.append(f"{name} waits for memory to hold its result")
        elif missing:
            waiting.append(f"{name} waits for {', '.join(dict.fromkeys(missing))}")
        else:
            busy.append(f"{name} waits for a deferred result, the network or a busy actor")
    return busy + waiting or ["every method has returned, so a deferred result is missing"]
