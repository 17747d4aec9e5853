"""A compiled graph as the driver's threads share it, and the ways in which they can end it.

The supervisor keeps this object alive until the graph has ended. It must not refer to the user's
CompiledDAG, whose collection is one of those ways.
"""

import contextlib
import math
import time
import uuid
import weakref
from collections.abc import Callable
from typing import Any

from ray.exceptions import RayChannelTimeoutError

from ray_asyncdag import _native
from ray_asyncdag.channels import shared_memory
from ray_asyncdag.compiler.plan import Bindings, Plan
from ray_asyncdag.errors import GraphClosedError, GraphDeadlockError, fresh_copy
from ray_asyncdag.runtime.background import finish_despite_interrupt
from ray_asyncdag.runtime.driver.events import DriverEvents
from ray_asyncdag.runtime.driver.listener import Listeners
from ray_asyncdag.runtime.driver.lowering import lower
from ray_asyncdag.runtime.driver.roster import Roster
from ray_asyncdag.runtime.futures import Future
from ray_asyncdag.runtime.options import Options
from ray_asyncdag.runtime.topology import Topology


class LiveGraph:
    def __init__(self, plan: Plan, bindings: Bindings, options: Options, roster: Roster) -> None:
        self.id = uuid.uuid4().hex
        self.plan = plan
        self.options = options
        self.roster = roster
        self.outline = bindings.outline
        self.handles = roster.handles
        self.seats_by_actor_id = bindings.seats_by_actor_id

        spec = lower(plan, bindings, options)
        self.window = spec.window
        self.events = DriverEvents(self.id, plan.signature, roster.own_seat is not None)
        self.driver = _native.Driver(spec, self.events)
        self.eventfd = shared_memory.new_eventfd()
        self.listeners = Listeners(self.driver, self.eventfd.fileno())
        self.memory: _native.Memory | None = None
        # The latest Timeline, held weakly.
        self.timeline: Callable[[], object] = lambda: None

        self.closed_with: GraphClosedError | None = None
        self.kills_actors = False
        # When `ray.kill` was last called for one of its actors.
        self.killed_at = -math.inf
        # How long the supervisor waits for running methods once the graph is closed.
        self.deadline = math.inf
        self.wake_supervisor: Callable[[], None] = lambda: None
        self.trim_session: Callable[[], None] = lambda: None
        # Both are those of the latest session.
        self.session_id = ""
        self.topology: Topology
        self.has_ended: Future[None] = Future()
        self.has_ended.set_running_or_notify_cancel()

    def raise_if_closed(self) -> None:
        if self.closed_with is not None:
            raise fresh_copy(self.closed_with)

    def close(self, error: GraphClosedError, deadline: float) -> None:
        """Fails what is unfinished and leaves the rest to the supervisor. Never blocks."""

        def close_now() -> None:
            self.driver.halt()
            # The supervisor leaves the graph's memory once it sees that the graph is closed.
            self.driver.drain()
            self.deadline = min(self.deadline, deadline)
            self.closed_with = self.closed_with or error
            self.driver.abandon(0, error)
            self.wake_supervisor()

        finish_despite_interrupt(close_now)

    def begin_teardown(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        error = GraphClosedError(
            f"Channel closed: graph {self.id} was torn down. Get results before teardown, "
            "and compile the graph again to run it."
        )
        try:
            with contextlib.suppress(RayChannelTimeoutError, GraphDeadlockError):
                self.wait_for_barrier(timeout)
        finally:
            if self.closed_with is None:
                self.driver.seal()
            self.close(error, deadline)

    def end_with(self, handle: object) -> None:
        """Once the user's handle is collected, the graph finishes its executions and ends."""
        self._handle = weakref.ref(handle)
        # A finalizer only leaves a note. If Ctrl-C cuts it short, the next tick notices.
        weakref.finalize(handle, lambda: self.wake_supervisor()).atexit = False

    @property
    def is_collected(self) -> bool:
        return self._handle() is None

    def wait_for_barrier(self, timeout: float | None) -> None:
        """Ray's `execute(x)` blocks if its ref is dropped, and programs rely on that unawares."""
        if self.driver.barrier > self.driver.retired:
            self.wait_until_retired(self.driver.barrier, timeout)

    def wait_until_retired(self, count: int, timeout: float | None) -> None:
        """Waits until the first `count` executions have run all their methods."""
        deadline = Deadline(timeout)
        self.driver.want(count)
        while True:
            seen = self.driver.progress
            if self.driver.retired >= count:
                return
            if not self.driver.wait_for_progress(seen, deadline.left()):
                raise RayChannelTimeoutError(
                    f"Execution {self.driver.retired} of graph {self.id} was still running "
                    f"after {timeout} s."
                )

    async def ask_actors(self, function: Callable[..., Any], *args: Any) -> dict[int, Any]:
        """Runs function(instance, session_id, *args) in each actor, even one that is busy."""
        self.raise_if_closed()
        arguments = dict.fromkeys(self.handles, (self.session_id, *args))
        return await self.roster.ask(function, arguments, at_once=True)

    def trim(self) -> None:
        """Gives memory that is free, but kept for speed, back to the kernel."""
        self.driver.drain()
        self.trim_session()


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._end = None if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        return None if self._end is None else max(0.0, self._end - time.monotonic())
