"""This process's live graphs, for what concerns all of them: memory, barriers, exit and fork."""

import concurrent.futures
import contextlib
import functools
import os
import time
from collections.abc import Iterator

from ray_asyncdag._ray import actors, process
from ray_asyncdag.errors import GraphClosedError
from ray_asyncdag.runtime import options
from ray_asyncdag.runtime.background import supervisor
from ray_asyncdag.runtime.driver.live_graph import Deadline, LiveGraph
from ray_asyncdag.runtime.futures import Future

# Actors that this process owns end with it anyway, so running methods get only a moment.
_SHUTDOWN_SECONDS = 3.0
# What the supervisor may need beyond a graph's deadline, to settle refs and say goodbye.
CLOSING_SECONDS = 5.0

_graphs: set[LiveGraph] = set()


def add(graph: LiveGraph) -> None:
    _graphs.add(graph)
    process.tear_down_at_shutdown(_shutdown())


def remove(graph: LiveGraph) -> None:
    _graphs.discard(graph)


def trim_others(graph: LiveGraph) -> None:
    if graph.options.max_memory is None:
        for other in list(_graphs):
            if other is not graph and other.options.max_memory is None:
                other.trim()


def before_plain_call(handle: actors.Handle) -> None:
    for graph in list(_graphs):
        if (
            graph.driver.barrier > graph.driver.retired
            and actors.actor_id(handle) in graph.seats_by_actor_id
            and not supervisor.is_current()
            and not graph.events.blocks_own_graph()
        ):
            graph.wait_for_barrier(graph.options.get_timeout)


@contextlib.contextmanager
def around_kill(handle: actors.Handle) -> Iterator[None]:
    """`ray.kill` returns before the actor is dead, and it would run what is submitted meanwhile."""
    actor = actors.actor_id(handle)
    sessions = {
        graph: graph.session_id for graph in list(_graphs) if actor in graph.seats_by_actor_id
    }
    for graph in sessions:
        graph.killed_at = time.monotonic()
    yield
    for graph, session in sessions.items():
        graph.killed_at = time.monotonic()
        if graph.session_id == session:
            graph.driver.halt()


class _Shutdown:
    def teardown(self, kill_actors: bool) -> None:
        """Kills nobody: detached and borrowed actors are not this process's to end."""
        graphs = list(_graphs)
        timeout = options.teardown_timeout(default=_SHUTDOWN_SECONDS)
        end = time.monotonic() + timeout
        for graph in graphs:
            graph.begin_teardown(max(0.0, end - time.monotonic()))
        wait_until_ended(graphs)


def wait_until_ended(graphs: list[LiveGraph]) -> None:
    if not graphs or supervisor.is_current():
        return
    limit = max(graph.deadline for graph in graphs) + CLOSING_SECONDS - time.monotonic()
    deadline = Deadline(min(max(limit, 0), 1e9))
    with contextlib.suppress(concurrent.futures.TimeoutError):
        for graph in graphs:
            graph.has_ended.result(deadline.left())


def _disown_in_child() -> None:
    while _graphs:
        graph = _graphs.pop()
        graph.wake_supervisor = lambda: None
        graph.has_ended = Future()
        graph.has_ended.set_result(None)
        message = f"Graph {graph.id} belongs to the process that this one was forked from."
        graph.close(GraphClosedError(message), deadline=0)


@functools.cache
def _shutdown() -> _Shutdown:
    # Runs after forking.guard()'s handler, which has already cut the child off from the memory.
    os.register_at_fork(after_in_child=_disown_in_child)
    return _Shutdown()
