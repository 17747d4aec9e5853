"""One process's connection to one actor, which all its direct handles to that actor share.

Callers submit to the graph themselves whenever they can. The link's own thread does all that has
to wait: it compiles the graph, again after a restart, and sends the queued calls in order.
"""

import dataclasses
import os
import queue
import threading
import weakref
from collections import deque

from ray_asyncdag._native import PLAIN, STREAM
from ray_asyncdag._ray import actors
from ray_asyncdag.base import tracing
from ray_asyncdag.base.background import finish_despite_interrupt, start_thread
from ray_asyncdag.base.locks import Lock
from ray_asyncdag.codec import hooks
from ray_asyncdag.compiler.one_call import plan_one_call
from ray_asyncdag.compiler.plan import ANY_METHOD
from ray_asyncdag.direct_calls.queued import QueuedCall
from ray_asyncdag.direct_calls.refs import Borrower, DirectRef
from ray_asyncdag.driver import options
from ray_asyncdag.driver.live import submitting
from ray_asyncdag.driver.supervision.starting import start_graph
from ray_asyncdag.errors import GraphClosedError, GraphMemoryError
from ray_asyncdag.transport import shared_memory

_links: "weakref.WeakValueDictionary[str, Link]" = weakref.WeakValueDictionary()
_lock = Lock()


class Use:
    """A link stays open while one of these lives, and until its calls have finished."""

    def __init__(self, handle: actors.Handle) -> None:
        # Arguments are captured before the link has compiled anything.
        hooks.set_up()
        with _lock:
            self.link = _links.get(key := actors.actor_id(handle)) or Link(handle)
            self.link.uses.add(self)
            _links[key] = self.link
        weakref.finalize(self, self.link.wake).atexit = False


class Link:
    def __init__(self, handle: actors.Handle) -> None:
        self.uses = weakref.WeakSet[Use]()
        self.borrower: Borrower | None = None
        # A call stays here until it has been submitted, so that no later one overtakes it.
        self.backlog: deque[QueuedCall] = deque()
        self._handle, self._pid = handle, os.getpid()
        self._owner: Borrower | None = None
        self._may_be_retried: list[QueuedCall] = []
        self._bytes, self._most_bytes = 0, shared_memory.default_limit()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def enqueue(self, call: QueuedCall) -> None:
        if os.getpid() != self._pid:
            raise GraphClosedError("A direct handle does not work in a forked child process.")
        with _lock:
            if self._bytes + call.size > self._most_bytes:
                raise GraphMemoryError(
                    f"The direct calls that wait for {actors.class_name(self._handle)} would pass "
                    f"{self._most_bytes:,} bytes. Wait for some results before making more calls."
                )
            self._thread = self._thread or start_thread("direct", self._serve)
            self._bytes += call.size
            self.backlog.append(call)
        finish_despite_interrupt(self.wake)

    def wake(self) -> None:
        """Any thread or finalizer may call this."""
        self._wakes.put(None)
        if (borrower := self.borrower) is not None:
            borrower.live.driver.wake()

    def _serve(self) -> None:
        while True:
            while not self._wakes.empty():
                self._wakes.get()
            driver = self.borrower.live.driver if self.borrower else None
            seen = driver.progress if driver else 0
            self._settle_or_retry()
            if self.backlog and self._send_first():
                continue
            with _lock:
                is_busy = self.backlog or self._may_be_retried or (driver and driver.unfinished)
                if not self.uses and not is_busy:
                    del _links[actors.actor_id(self._handle)]
                    self._disconnect()
                    return
            if driver and driver.unfinished and (self._may_be_retried or not self.uses):
                driver.wait_for_progress(seen, None)
            elif not self._may_be_retried:
                self._wakes.get()

    def _send_first(self) -> bool:
        """False if it has to wait for an argument."""
        call = self.backlog[0]
        try:
            if not call.later.ref.done():
                if not (is_ready := call.is_ready(self.wake)):
                    return is_ready is None
                if not self._submit(call):
                    return True
        except Exception as error:
            call.later.settle(error.with_traceback(None))
        with _lock:
            self._bytes -= self.backlog.popleft().size
        return True

    def _submit(self, call: QueuedCall) -> bool:
        """False if the connection has changed, so that retries may have to go first."""
        if (borrower := self.borrower) is None:
            borrower = self._connect()
        arguments, kind = (call.request(),), STREAM if call.is_stream else PLAIN
        try:
            with tracing.sending(call.trace):
                execution = submitting.submit(borrower.live, arguments, {}, kind)
        except GraphClosedError:
            if borrower.live.life.is_torn_down:
                raise
            borrower.live.life.has_ended.result()
            self._disconnect()
            return False
        ref = call.later.attempt = DirectRef(borrower, execution, call.later.method)
        if call.retries_left and not call.later.ref.done():
            self._may_be_retried.append(call)
        elif not call.later.settle(ref):
            ref.cancel()
        return True

    def _settle_or_retry(self) -> None:
        again, running = [], []
        for call in self._may_be_retried:
            ref = call.later.attempt
            assert ref is not None
            if not ref.done():
                running.append(call)
            elif call.retries.cover(ref.error()):
                call.retries_left -= 1
                again.append(call)
            else:
                call.later.settle(ref)
        self._may_be_retried = running
        with _lock:
            self._bytes += sum(call.size for call in again)
            self.backlog.extendleft(reversed(again))

    def _connect(self) -> Borrower:
        # Like a plain call, a direct one has no limit on its time, whatever graphs have.
        chosen = dataclasses.replace(
            options.parse(name=actors.class_name(self._handle), stall_warning_s=None),
            submit_timeout=None,
            get_timeout=None,
            max_inflight_executions=None,
        )
        plan = plan_one_call(self._handle, ANY_METHOD)
        self._owner = start_graph(*plan, chosen, Borrower, is_in_background=True)
        self.borrower = Borrower(self._owner.live)
        return self.borrower

    def _disconnect(self) -> None:
        """The graph ends with its owner, and results that are kept must not keep its actor."""
        if (owner := self._owner) is not None:
            handles = owner.live.actors.handles
            owner.live.life.has_ended.add_done_callback(lambda _: handles.clear())
        self.borrower = self._owner = None
