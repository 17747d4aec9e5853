"""Waits for room when a graph is full: of executions, or of memory."""

import asyncio
import gc
import math
import time
from typing import Any

from ray_asyncdag._native import PLAIN, Execution
from ray_asyncdag._ray.compiled_graph import RayChannelTimeoutError
from ray_asyncdag.base.deadline import Deadline
from ray_asyncdag.driver.live import registry
from ray_asyncdag.driver.live.listener import Listener
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.protocol import failures

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# With nothing in flight, an actor may still be about to let go of its last input.
_MEMORY_PAUSES = (0.001, 0.01, 0.1)


class _Attempt:
    """One submit, tried as often as it takes."""

    def __init__(self, graph: LiveGraph, args: Args, kwargs: Kwargs, kind: int) -> None:
        self._graph = graph
        self._call = args, kwargs, kind
        self._pauses = list(_MEMORY_PAUSES)
        self.seen_progress = 0
        # How long to sleep before the next try, or None to wait for progress.
        self.pause: float | None = None

    def run(self) -> Execution | None:
        graph, driver = self._graph, self._graph.driver
        self.seen_progress, self.pause = driver.progress, None
        graph.life.raise_if_closed()
        was_idle = not driver.unfinished
        outcome = driver.submit(*self._call)
        if outcome == 0 and graph.life.killed_at > -math.inf and not graph.options.restart:
            # As in Ray, it is the result that reports the death.
            outcome = driver.submit_in_vain()
            graph.life.raise_if_closed()
        if isinstance(outcome, Execution):
            return outcome
        memory = graph.session.memory
        if outcome and memory is not None and driver.is_open:
            if outcome > memory.limit or not self._pauses:
                raise failures.out_of_memory("The input", outcome, memory)
            registry.trim_others(graph)
            if was_idle:
                self.pause = self._pauses.pop(0)
                if len(self._pauses) == 1:
                    gc.collect()
        return None


def submit(graph: LiveGraph, args: Args, kwargs: Kwargs, kind: int = PLAIN) -> Execution:
    outcome = graph.driver.submit(args, kwargs, kind)
    return wait_and_submit(graph, args, kwargs, kind) if isinstance(outcome, int) else outcome


def wait_and_submit(graph: LiveGraph, args: Args, kwargs: Kwargs, kind: int) -> Execution:
    graph.raise_if_paused_here(blocks_thread=True)
    attempt = _Attempt(graph, args, kwargs, kind)
    timeout = graph.options.submit_timeout
    deadline = Deadline(timeout)
    while (execution := attempt.run()) is None:
        if attempt.pause is not None:
            time.sleep(attempt.pause)
        elif not graph.driver.wait_for_progress(attempt.seen_progress, deadline.left()):
            graph.life.raise_if_closed()
            raise RayChannelTimeoutError(
                f"Graph {graph.name} had no room for another execution within {timeout} s. "
                "Raise _submit_timeout or RAY_CGRAPH_submit_timeout, or submit less at once."
            )
    return execution


async def submit_async(
    graph: LiveGraph, args: Args, kwargs: Kwargs, kind: int = PLAIN
) -> Execution:
    """Coroutines of one loop submit in order of arrival. One that is cancelled here never runs."""
    listener = graph.listeners.here()
    queue = listener.submitters
    if not queue:
        outcome = graph.driver.submit_within_turn(args, kwargs, kind)
        if not isinstance(outcome, int):
            return outcome
    graph.raise_if_paused_here(blocks_thread=False)
    my_turn = asyncio.Event()
    queue.append(my_turn)
    try:
        if queue[0] is my_turn:
            await listener.until(lambda: True)
        while queue[0] is not my_turn:
            await my_turn.wait()
            my_turn.clear()
        return await _submit_first_in_line(graph, listener, _Attempt(graph, args, kwargs, kind))
    finally:
        was_first = queue[0] is my_turn
        queue.remove(my_turn)
        if was_first and queue and not queue[0].is_set():
            # Waking all that fit lets them submit within one pass of the loop.
            for position in range(min(len(queue), max(1, graph.driver.room))):
                queue[position].set()


async def _submit_first_in_line(
    graph: LiveGraph, listener: Listener, attempt: _Attempt
) -> Execution:
    while (execution := attempt.run()) is None:
        if attempt.pause is not None:
            await asyncio.sleep(attempt.pause)
        else:
            await listener.until(lambda: graph.driver.progress != attempt.seen_progress)
    return execution
