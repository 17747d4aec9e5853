"""Finds out why a session broke, and words the errors that its callers get."""

import asyncio
import contextlib

from ray.exceptions import ActorDiedError, RayError

from ray_asyncdag._ray import actors
from ray_asyncdag.actor import calls
from ray_asyncdag.driver.session.actor_set import ActorSet
from ray_asyncdag.driver.session.session import Session
from ray_asyncdag.errors import GraphClosedError, GraphDiedError
from ray_asyncdag.protocol import failures
from ray_asyncdag.protocol.topology import DRIVERS_HOST
from ray_asyncdag.transport import network

# Pending results must fail within a second of a death, with Ray's cause if it comes in time.
_CAUSE_SECONDS = 0.6
_RETRY_SECONDS = 0.05


async def of_death(actor_set: ActorSet, session: Session, process: int) -> ActorDiedError:
    cause = await _ask_ray(actor_set.handles[process], session.plan.names[process])
    if (host := session.topology.host_of[process]) != DRIVERS_HOST:
        here, there = map(session.describe_host, (DRIVERS_HOST, host))
        cause.error_msg += f"\nThe graph's connection from {here} to {there} has closed."
    return cause


def of_lost_connection(session: Session, hosts: tuple[int, int]) -> GraphDiedError:
    here, there = map(session.describe_host, hosts)
    return GraphDiedError(
        f"Channel closed: the connection from {here} to {there} was lost, so a host is "
        f"down or cut off. To ride out longer stalls, raise {network.TIMEOUT_VARIABLE}.",
        ActorDiedError(),
    )


async def of_crash(session: Session, process: int) -> GraphClosedError:
    reason = "it does not say why"
    if address := session.address_of(process):
        with contextlib.suppress(asyncio.TimeoutError, RayError):
            asking = actors.call_at_once(address[0], calls.crash_reason, address[1])
            reason = await asyncio.wait_for(asking, _CAUSE_SECONDS)
    name = session.names[process]
    return GraphClosedError(f"Channel closed: the graph broke in {name}: {reason}")


def ended_by_death(name: str, cause: ActorDiedError) -> GraphDiedError:
    return GraphDiedError(
        f"Channel closed: {name} died, which ended the graph. Compile it again on live actors, "
        f"or use restart=True with actors that Ray restarts.\n{cause}",
        cause,
    )


def stopped_by(graph_id: str, name: str, report: failures.Report | None) -> GraphClosedError:
    first = None if report is None else failures.as_error(report)
    error = GraphClosedError(
        f'Channel closed: {name} raised an exception, and graph {graph_id} has on_error="stop". '
        f"Compile the graph again to go on.\n{'' if first is None else first}"
    )
    error.__cause__ = first
    return error


async def _ask_ray(handle: actors.Handle, name: str) -> ActorDiedError:
    async def ping_until_dead() -> ActorDiedError:
        while True:
            try:
                await actors.call_at_once(handle, calls.ping)
            except ActorDiedError as error:
                return error.with_traceback(None)
            except RayError:
                pass
            await asyncio.sleep(_RETRY_SECONDS)

    with contextlib.suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(ping_until_dead(), _CAUSE_SECONDS)
    error = ActorDiedError()
    error.actor_id = actors.actor_id(handle)
    error.error_msg = f"The process of actor {name} ({error.actor_id}) died while in a graph."
    return error
