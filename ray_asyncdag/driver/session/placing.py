"""Chooses the host for each router.

A router lives in a hub, and so on a host that has the driver or an actor that is no replica. Values
pass through that host, so the choice is one that they have to visit anyway.
"""

import asyncio
from collections import Counter

from ray_asyncdag._ray import actors
from ray_asyncdag.actor import calls
from ray_asyncdag.compiler.plan import DRIVER, Bindings, Plan, Result
from ray_asyncdag.compiler.tensor_plan import Location

# A replica that is slower to answer has no say.
_SURVEY_SECONDS = 10


async def host_keys(plan: Plan, bindings: Bindings, known: dict[int, str]) -> list[str]:
    """`known` has the keys of the driver and the actors. The result has one for every process."""
    keys, with_hub = dict(known), set(known.values())
    for router, step in plan.routers.items():
        writers = [plan.writer_of(value) for value in step.reads() if isinstance(value, Result)]
        readers = [each for edge in plan.edges if edge.writer == router for each in edge.readers]
        neighbours = [keys[each] for each in [*writers, *readers] if each in keys]
        wanted = []
        if len(with_hub) > 1 and router in bindings.stages:
            handles = [replica.handle for replica in bindings.stages[router].replicas]
            wanted = [key for key, _ in Counter(await _hosts_of(handles)).most_common()]
        choices = [*wanted, *(neighbours if writers else ()), keys[DRIVER]]
        keys[router] = next(key for key in choices if key in with_hub)
    return [keys[process] for process in range(len(plan.names))]


async def _hosts_of(handles: list[actors.Handle]) -> list[str]:
    asking = [
        asyncio.wait_for(actors.call_in_turn(handle, calls.survey, False), _SURVEY_SECONDS)
        for handle in handles
    ]
    answers = await asyncio.gather(*asking, return_exceptions=True)
    return [answer.host for answer in answers if isinstance(answer, Location)]
