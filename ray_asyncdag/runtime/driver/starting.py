"""Takes a DAG through the compiler and onto its actors."""

import dataclasses
import errno
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.dag import DAGNode

from ray_asyncdag._ray import accelerators, actors
from ray_asyncdag.channels import codec
from ray_asyncdag.compiler.passes import finish_plan, read_dag
from ray_asyncdag.compiler.plan import Bindings, Plan
from ray_asyncdag.compiler.routing import GivenCommunicator, Setting
from ray_asyncdag.compiler.tensor_plan import Site
from ray_asyncdag.errors import IpcTrialError
from ray_asyncdag.runtime import forking
from ray_asyncdag.runtime.actor import membership
from ray_asyncdag.runtime.background import logger, supervisor
from ray_asyncdag.runtime.driver.live_graph import LiveGraph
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
    setting = _setting_for(bindings, options, _survey_gpus(plan, roster))
    while True:
        graph = LiveGraph(finish_plan(plan, setting), bindings, options, roster)
        handle = handle_for(graph)
        try:
            Supervision(graph, bindings).start()
        except IpcTrialError as error:
            writer, reader, cause = getattr(error, "cause", error).args
            logger.info("CUDA IPC does not work from %s: %s", plan.seat_names[writer], cause)
            gpus = setting.sites[writer].gpu, setting.sites[reader].gpu
            setting = dataclasses.replace(setting, failed_ipc=setting.failed_ipc | {gpus})
        else:
            return handle


def _prepare_own_actor(handle: actors.Handle) -> None:
    host = membership.host()
    had_lock = host.lock is not None
    host.learn_from_plain_call()
    if host.lock is not None and not had_lock:
        # The call that is compiling began before there was a lock to take.
        host.lock.acquire()
        actors.call_in_turn(handle, membership.release_lock)


def _survey_gpus(plan: Plan, roster: Roster) -> dict[int, Site]:
    is_needed = any(step.action for step in plan.steps) or any(
        hint.transport != "shm" for hint in plan.hints.values()
    )
    if not is_needed:
        return {}
    return supervisor.run(roster.ask(membership.survey, dict.fromkeys(roster.handles, (True,))))


def _setting_for(bindings: Bindings, options: Options, sites: dict[int, Site]) -> Setting:
    default = options.default_communicator
    default_number = None if default == "create" else bindings.number_of(default)

    def describe(communicator: Any) -> GivenCommunicator:
        handles = sorted(communicator.get_actor_handles(), key=communicator.get_rank)
        if list(map(communicator.get_rank, handles)) != list(range(communicator.get_world_size())):
            raise ValueError(
                f"The ranks of {type(communicator).__name__} do not match its actors and its "
                "world size. Each rank from 0 must belong to exactly one actor."
            )
        return GivenCommunicator(
            tuple(bindings.seats_by_actor_id.get(actors.actor_id(handle)) for handle in handles),
            communicator.get_transport_name() == "cpu",
            accelerators.is_rays_cpu_communicator(communicator),
        )

    return Setting(
        sites=sites,
        uses_gloo=options.tensor_backend == "gloo",
        communicators=tuple(map(describe, bindings.communicators)),
        default_communicator=default_number,
        may_create_groups=default is not None,
        has_registered_class=accelerators.registered_context() is not None,
    )
