"""Takes a DAG through the compiler and onto its actors."""

import contextlib
import errno
from collections.abc import Callable, Iterator

import ray

from ray_asyncdag._ray import actors
from ray_asyncdag.actor import calls
from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.base.background import supervisor
from ray_asyncdag.codec import hooks
from ray_asyncdag.compiler.passes import add_trace_context
from ray_asyncdag.compiler.plan import Bindings, Plan
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.driver.options import Options
from ray_asyncdag.driver.session.actor_set import ActorSet
from ray_asyncdag.driver.session.planner import Planner
from ray_asyncdag.driver.supervision.supervising import Supervision
from ray_asyncdag.protocol import forking


@contextlib.contextmanager
def _naming_ulimit() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = getattr(error, "cause", error)
        if cause.errno != errno.EMFILE or "ulimit" in str(error):
            raise
        who = "This process" if cause is error else "An actor"
        raise OSError(errno.EMFILE, f"{who} has no descriptor left; raise `ulimit -n`") from error


@_naming_ulimit()
def start_graph[OwnerT](
    plan: Plan,
    bindings: Bindings,
    options: Options,
    owner_for: Callable[[LiveGraph], OwnerT],
    is_in_background: bool = False,
) -> OwnerT:
    """The owner exists before the graph runs, so dropping it ends the graph after any Ctrl-C."""
    if not plan.is_ordered and options.on_error == "stop":
        raise ValueError(
            'on_error="stop" needs an ordered graph, in which it is clear which executions came '
            "before the failure. Leave it out, or use no stage, no stream and no ordered=False."
        )
    if not ray.is_initialized():
        raise RuntimeError("Ray is not running. Call ray.init() and create the actors again.")
    hooks.set_up()
    forking.set_up()
    # An actor that compiles in the background can take the calls that set it up, like any other.
    own_id = None if is_in_background else actors.own_actor_id()
    own_process = bindings.process_by_actor_id.get(own_id or "")
    if own_process is not None:
        _prepare_own_actor(bindings.actors[own_process])
    actor_set = ActorSet(bindings.actors, plan.names, own_process)
    planner = Planner(add_trace_context(plan) if options.trace else plan, bindings, options)
    everybody = dict.fromkeys(actor_set.handles, (True,))
    locations = supervisor.run(actor_set.ask(calls.survey, everybody)) if planner.needs_gpus else {}
    graph = LiveGraph(planner.plan_for(locations), bindings, options, actor_set)
    graph.belong_to(owner := owner_for(graph))
    Supervision(graph, planner).start()
    return owner


def _prepare_own_actor(handle: actors.Handle) -> None:
    had_lock = executor().lock is not None
    executor().learn_from_plain_call()
    if (lock := executor().lock) is not None and not had_lock:
        # The call that is compiling began before there was a lock to take.
        lock.acquire()
        actors.call_in_turn(handle, calls.release_lock)
