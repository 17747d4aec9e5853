"""Takes a DAG through the compiler and onto its actors."""

import errno
from collections.abc import Callable
from typing import TypeVar

import ray
from ray.dag import DAGNode

from ray_asyncdag._ray import actors
from ray_asyncdag.channels import codec
from ray_asyncdag.compiler.passes import read_dag
from ray_asyncdag.runtime import forking
from ray_asyncdag.runtime.actor import membership
from ray_asyncdag.runtime.background import supervisor
from ray_asyncdag.runtime.driver.live_graph import LiveGraph
from ray_asyncdag.runtime.driver.planner import Planner
from ray_asyncdag.runtime.driver.roster import Roster
from ray_asyncdag.runtime.driver.supervision import Supervision
from ray_asyncdag.runtime.options import Options

_Handle = TypeVar("_Handle")


def start_graph(
    dag: DAGNode, options: Options, handle_for: Callable[[LiveGraph], _Handle]
) -> _Handle:
    """The handle exists before the graph runs, so dropping it ends the graph after any Ctrl-C."""
    try:
        return _start_graph(dag, options, handle_for)
    except OSError as error:
        cause = getattr(error, "cause", error)
        if cause.errno != errno.EMFILE or "ulimit" in str(error):
            raise
        who = "This process" if cause is error else "An actor"
        raise OSError(errno.EMFILE, f"{who} has no descriptor left; raise `ulimit -n`") from error


def _start_graph(
    dag: DAGNode, options: Options, handle_for: Callable[[LiveGraph], _Handle]
) -> _Handle:
    plan, bindings = read_dag(dag)
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running. Call ray.init() and create the actors again.")
    codec.set_up()
    forking.guard()
    own_seat = bindings.seats_by_actor_id.get(actors.own_actor_id() or "")
    if own_seat is not None:
        _prepare_own_actor(bindings.actors[own_seat])
    roster = Roster(bindings.actors, plan.seat_names, own_seat)
    planner = Planner(plan, bindings, options)
    everybody = dict.fromkeys(roster.handles, (True,))
    sites = supervisor.run(roster.ask(membership.survey, everybody)) if planner.needs_gpus else {}
    graph = LiveGraph(planner.plan_for(sites), bindings, options, roster)
    handle = handle_for(graph)
    Supervision(graph, bindings, planner).start()
    return handle


def _prepare_own_actor(handle: actors.Handle) -> None:
    host = membership.host()
    had_lock = host.lock is not None
    host.learn_from_plain_call()
    if host.lock is not None and not had_lock:
        # The call that is compiling began before there was a lock to take.
        host.lock.acquire()
        actors.call_in_turn(handle, membership.release_lock)
