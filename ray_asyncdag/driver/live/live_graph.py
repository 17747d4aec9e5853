"""A compiled graph as the driver's threads share it.

The supervisor keeps this object alive until the graph has ended. So it must not refer to its owner,
the user's CompiledDAG, whose collection ends the graph.
"""

import asyncio
import contextlib
import threading
import time
import weakref

from ray_asyncdag import _native
from ray_asyncdag._ray.compiled_graph import RayChannelTimeoutError
from ray_asyncdag.base.background import running_loop
from ray_asyncdag.base.deadline import Deadline
from ray_asyncdag.compiler.plan import Bindings, Plan
from ray_asyncdag.driver.live.background_watch import BackgroundWatch
from ray_asyncdag.driver.live.events import DriverEvents
from ray_asyncdag.driver.live.lifecycle import Lifecycle
from ray_asyncdag.driver.live.listener import Listeners
from ray_asyncdag.driver.options import Options
from ray_asyncdag.driver.session.actor_set import ActorSet
from ray_asyncdag.driver.session.lowering import lower
from ray_asyncdag.driver.session.session import Session
from ray_asyncdag.errors import GraphClosedError, GraphDeadlockError
from ray_asyncdag.transport import shared_memory


class LiveGraph:
    def __init__(self, plan: Plan, bindings: Bindings, options: Options, actors: ActorSet) -> None:
        # Messages use the user's name for it, if there is one.
        self.id, self.name = options.identity.id, str(options.identity)
        self.options, self.actors = options, actors
        self.outline, self.process_by_actor_id = bindings.outline, bindings.process_by_actor_id
        # In place of an output's position, this stands for the graph's whole result.
        self.whole_result = _native.ALL_OUTPUTS if plan.returns_list else 0
        self.events = DriverEvents(self.name, plan, actors.own_process is not None)
        self.driver = _native.Driver(lower(plan, bindings, options), self.events)
        self.life = Lifecycle(self.driver, options.restart)
        # For each pause, the thread and the task that made it.
        self._pausers = weakref.WeakKeyDictionary[_native.Pause, tuple[int, object]]()
        self.eventfd = shared_memory.new_eventfd()
        self.listeners = Listeners(self.driver, self.eventfd.fileno())
        self.background_watch = BackgroundWatch(self.listeners, self.life)
        # The latest one that has opened. Until the first has, this one only holds the plan.
        self.session = Session(plan, actors, options, self.life.changes.notify)

    def run_on(self, session: Session) -> bool:
        """False if the graph was closed while the session opened."""
        self.session = session
        return self.life.open()

    def belong_to(self, owner: object) -> None:
        self._owner = weakref.ref(owner)
        # A finalizer only leaves a note. If Ctrl-C cuts it short, the next tick notices.
        weakref.finalize(owner, self.life.changes.notify).atexit = False

    @property
    def has_lost_its_owner(self) -> bool:
        return self._owner() is None

    def begin_teardown(self, timeout: float, kills_actors: bool = False) -> None:
        deadline = time.monotonic() + timeout
        cause = GraphClosedError(
            f"Channel closed: graph {self.name} was torn down. Get results before teardown, "
            "and compile the graph again to run it."
        )
        try:
            with contextlib.suppress(RayChannelTimeoutError, GraphDeadlockError):
                self.wait_for_barrier(timeout)
        finally:
            self.life.tear_down(cause, deadline, kills_actors)

    def clean_up(self) -> None:
        """For the supervisor, once the last session has closed."""
        self.events.held_refs.clear()
        self.driver.report_unread_failures()
        self.listeners.close()
        self.eventfd.close()
        self.life.end()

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
                    f"Execution {self.driver.retired} of graph {self.name} was still running "
                    f"after {timeout} s."
                )

    def pause(self) -> _native.Pause:
        pause = self.driver.pause()
        self._pausers[pause] = threading.get_ident(), _current_task()
        self.driver.want(self.driver.submitted)
        return pause

    def resume(self, pause: _native.Pause) -> None:
        self._pausers.pop(pause, None)
        pause.end()

    def raise_if_paused_here(self, blocks_thread: bool) -> None:
        for thread, task in list(self._pausers.values()):
            if thread == threading.get_ident() and (
                blocks_thread or task in (None, _current_task())
            ):
                raise GraphDeadlockError(
                    "This submit would wait for ever, since the code that makes it has paused the "
                    "graph. Submit after the `paused()` block, and call actors directly inside it."
                )


def _current_task() -> object:
    return running_loop() and asyncio.current_task()
