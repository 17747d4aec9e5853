"""Says who waits for whom when a graph has made no progress for a long time."""

import time
from collections.abc import Awaitable, Callable

from ray_asyncdag import _native
from ray_asyncdag._native import Activity
from ray_asyncdag.base.background import logger
from ray_asyncdag.compiler.plan import Plan, Result
from ray_asyncdag.driver.session.session import Activities

STALL_SECONDS = 10.0
_MOST_LINES = 20


class StallLog:
    """Logs each different stall once."""

    def __init__(self, graph_id: str, plan: Plan) -> None:
        self._graph_id = graph_id
        self._plan = plan
        self._retired = 0
        self._since = time.monotonic()
        self._logged: set[tuple[str, ...]] = set()

    async def check(
        self, driver: _native.Driver, look: Callable[[], Awaitable[Activities]]
    ) -> None:
        if driver.retired == driver.submitted or driver.retired != self._retired:
            self._retired, self._since = driver.retired, time.monotonic()
            return
        waited = time.monotonic() - self._since
        if waited < STALL_SECONDS:
            return
        lines = tuple(who_waits(self._plan, await look(), driver.retired)[:_MOST_LINES])
        if lines and lines not in self._logged:
            self._logged.add(lines)
            logger.warning(
                "Graph %s has stalled: the driver has waited %.0f s for execution %d.\n  %s",
                self._graph_id,
                waited,
                driver.retired,
                "\n  ".join(lines),
            )


def who_waits(plan: Plan, places: Activities, execution: int) -> list[str]:
    """One line for each actor that has not finished the execution, the busy ones first."""

    def has_run(step: int) -> bool:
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
