"""The one owner of a graph's state. Only this stops executions, or decides that a graph is over.

Any thread may report an event, and none of them blocks. An event that does not apply in the current
state leaves that state as it is. The supervisor does the slow work that a change calls for.
"""

import enum
import math
import time
from collections.abc import Callable

from ray_asyncdag import _native
from ray_asyncdag.base import callbacks
from ray_asyncdag.base.background import Notifier, finish_despite_interrupt, watcher
from ray_asyncdag.base.futures import Future
from ray_asyncdag.base.locks import Lock
from ray_asyncdag.errors import GraphClosedError, fresh_copy


class State(enum.Enum):
    STARTING = "its actors are joining the first session"
    RUNNING = "it takes executions"
    BROKEN = "its session has been halted, and the cause is being looked for"
    RESTARTING = "its actors are joining a new session"
    FINISHING = "it takes no more executions, but those that it has may finish"
    CLOSING = "all its results have settled, and running methods may finish"
    ENDED = "it holds nothing any more"


TRANSITIONS = {
    State.STARTING: {State.RUNNING, State.CLOSING},
    State.RUNNING: {State.BROKEN, State.FINISHING, State.CLOSING},
    State.BROKEN: {State.RESTARTING, State.FINISHING, State.CLOSING},
    State.RESTARTING: {State.RUNNING, State.CLOSING},
    State.FINISHING: {State.CLOSING},
    State.CLOSING: {State.ENDED},
    State.ENDED: set(),
}


class Lifecycle:
    """Others read its fields, and never write them."""

    def __init__(self, driver: _native.Driver, restarts: bool) -> None:
        self.state = State.STARTING
        # Why it takes no more executions. It is set from FINISHING on, and the first cause stays.
        self.cause: GraphClosedError | None = None
        # How long the supervisor waits for running methods.
        self.deadline = math.inf
        self.is_torn_down = self.kills_actors = False
        # When `ray.kill` was last called for one of its actors.
        self.killed_at = -math.inf
        self.changes = Notifier()
        self.has_ended: Future[None] = Future()
        self.has_ended.set_running_or_notify_cancel()
        self.unfinished_callbacks: set[object] = set()
        self._driver, self._restarts = driver, restarts
        self._lock = Lock()

    def raise_if_closed(self) -> None:
        if self.cause is not None:
            raise fresh_copy(self.cause)

    def on_close(self, callback: Callable[[GraphClosedError], object]) -> None:
        async def call_when_closed() -> None:
            changed = self.changes.subscribe()
            while self.cause is None:
                await changed.wait()
                changed.clear()
            callbacks.run(callback, fresh_copy(self.cause), unfinished=self.unfinished_callbacks)
            self.unfinished_callbacks.discard(waiting)

        self.unfinished_callbacks.add(waiting := call_when_closed())
        watcher.spawn(waiting)

    def _move(self, state: State, cause: GraphClosedError | None = None) -> bool:
        with self._lock:
            if is_allowed := state in TRANSITIONS[self.state]:
                self.cause, self.state = self.cause or cause, state
        self.changes.notify()
        return is_allowed

    def open(self) -> bool:
        """A session is ready. False if the graph was closed meanwhile."""
        return self._move(State.RUNNING)

    def note_kill(self) -> None:
        self.killed_at = time.monotonic()

    def halt(self) -> None:
        """The session cannot go on, so no further step may start."""
        self._driver.halt()
        self._move(State.BROKEN)

    def lose_session(self, error: Exception, cause: GraphClosedError, deadline: float) -> None:
        """The results that are pending get `error`. Without restarts, later callers get `cause`."""
        if self._restarts and self._move(State.RESTARTING):
            self._driver.abandon(0, error)
        else:
            self.close(cause, deadline, error)

    def finish(self, cause: GraphClosedError, first_abandoned: int | None = None) -> None:
        self._move(State.FINISHING, cause)
        if first_abandoned is not None:
            self._driver.abandon(first_abandoned, self.cause or cause)

    def close(
        self, cause: GraphClosedError, deadline: float, error: Exception | None = None
    ) -> None:
        """The results that are pending get `error`, which by default is the cause."""

        def close_now() -> None:
            self._driver.halt()
            # The supervisor leaves the graph's memory once it sees the new state.
            self._driver.drain()
            self.deadline = min(self.deadline, deadline)
            self._move(State.CLOSING, cause)
            self._driver.abandon(0, error or cause)

        finish_despite_interrupt(close_now)

    def tear_down(self, cause: GraphClosedError, deadline: float, kills_actors: bool) -> None:
        """As in Ray, this also takes away the results of refs that were never read."""
        self.is_torn_down |= self.cause is None
        self.kills_actors |= kills_actors
        self.close(cause, deadline)

    def end(self) -> None:
        """The supervisor has given everything back."""
        if self._move(State.ENDED):
            self._driver.disconnect()
            self.has_ended.set_result(None)

    def disown(self, cause: GraphClosedError) -> None:
        """For a forked child, which has no supervisor and must not wake its parent's."""
        self._lock, self.changes, self.has_ended = Lock(), Notifier(), Future()
        self.unfinished_callbacks.clear()
        self.close(cause, deadline=0)
        self.state = State.ENDED
        self.has_ended.set_result(None)
