"""This process's live graphs, for what concerns all of them: memory, barriers, exit and fork."""

import concurrent.futures
import contextlib
import functools
import os
import time
from collections.abc import Iterator

from ray_asyncdag._ray import actors, compiled_graph
from ray_asyncdag.base import callbacks
from ray_asyncdag.base.background import supervisor
from ray_asyncdag.base.deadline import Deadline
from ray_asyncdag.codec import object_refs
from ray_asyncdag.driver import options
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.errors import GraphClosedError

# Actors that this process owns end with it anyway, so running methods get only a moment.
_SHUTDOWN_SECONDS = 3.0
# What the supervisor may need beyond a graph's deadline, to settle refs and say goodbye.
_CLOSING_SECONDS = 5.0
_CALLBACK_SECONDS = 1.0

live_graphs: set[LiveGraph] = set()


def add(graph: LiveGraph) -> None:
    live_graphs.add(graph)
    compiled_graph.tear_down_at_shutdown(_shutdown())


def trim_others(graph: LiveGraph) -> None:
    if graph.options.max_memory is None:
        for other in list(live_graphs):
            if other is not graph and other.options.max_memory is None:
                other.driver.drain()
                other.session.trim()


def before_plain_call(handle: actors.Handle) -> None:
    for graph in list(live_graphs):
        if (
            graph.driver.barrier > graph.driver.retired
            and graph.session.plan.is_ordered
            and actors.actor_id(handle) in graph.process_by_actor_id
            and not supervisor.is_current()
            and not graph.events.blocks_own_graph()
        ):
            graph.wait_for_barrier(graph.options.get_timeout)


@contextlib.contextmanager
def around_kill(handle: actors.Handle) -> Iterator[None]:
    """`ray.kill` returns before the actor is dead, and it would run what is submitted meanwhile."""
    actor = actors.actor_id(handle)
    sessions = {
        each: each.session for each in list(live_graphs) if actor in each.process_by_actor_id
    }
    for graph in sessions:
        graph.life.note_kill()
    yield
    for graph, session in sessions.items():
        graph.life.note_kill()
        if graph.session is session:
            graph.life.halt()


class _Shutdown:
    def teardown(self, kill_actors: bool) -> None:
        """Kills nobody: detached and borrowed actors are not this process's to end."""
        graphs = list(live_graphs)
        timeout = options.teardown_timeout(default=_SHUTDOWN_SECONDS)
        end = time.monotonic() + timeout
        for graph in graphs:
            graph.begin_teardown(max(0.0, end - time.monotonic()))
        wait_until_ended(graphs)
        object_refs.let_go_of_all()


def wait_until_ended(graphs: list[LiveGraph]) -> None:
    if not graphs or supervisor.is_current():
        return
    limit = max(graph.life.deadline for graph in graphs) + _CLOSING_SECONDS - time.monotonic()
    deadline = Deadline(min(max(limit, 0), 1e9))
    with contextlib.suppress(concurrent.futures.TimeoutError):
        for graph in graphs:
            graph.life.has_ended.result(deadline.left())
            callbacks.wait_for(graph.life.unfinished_callbacks, _CALLBACK_SECONDS)


def _disown_in_child() -> None:
    while live_graphs:
        graph = live_graphs.pop()
        message = f"Graph {graph.name} belongs to the process that this one was forked from."
        graph.life.disown(GraphClosedError(message))


@functools.cache
def _shutdown() -> _Shutdown:
    # Runs after forking.set_up()'s handler, which has already cut the child off from the memory.
    os.register_at_fork(after_in_child=_disown_in_child)
    return _Shutdown()
