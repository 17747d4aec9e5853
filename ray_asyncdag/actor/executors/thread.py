"""Runs the graph calls of a plain or threaded actor, on one thread for all its graphs."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag._ray import this_actor
from ray_asyncdag._ray.this_actor import Method
from ray_asyncdag.actor import profilers, thread_settings
from ray_asyncdag.actor.cpu_wait import CpuWait
from ray_asyncdag.actor.executors.pending import Items, ThreadedCall, ThreadLimit, as_generator
from ray_asyncdag.actor.tensors import in_transit

OnEnd = Callable[[BaseException | None], None]


class ThreadExecutor:
    can_suspend = False
    pending_types = (ThreadedCall,)
    cpu_wait: CpuWait | None = None

    def __init__(self) -> None:
        self.lock: _native.ActorLock | None = None
        self.concurrency = count if (count := this_actor.max_concurrency()) > 1 else None
        self._limit = ThreadLimit(count, threading.Semaphore(count)) if count > 1 else None
        self._mutex = threading.Lock()
        self._programs: dict[_native.Program, OnEnd] = {}
        self._thread: threading.Thread | None = None
        self._settings_seen: thread_settings.Settings = {}
        self._settings_to_apply: thread_settings.Settings = {}

    def learn_from_plain_call(self) -> None:
        """Call where the actor's plain calls run."""
        if self.is_own_thread():
            return
        # Ray uses the main thread for exactly those actors that run one call at a time.
        if self.lock is None and threading.current_thread() is threading.main_thread():
            lock = self.lock = _native.ActorLock()
            this_actor.surround_plain_calls(lambda: _holding(lock))
            this_actor.wrap_ray_call(_unlocked)
        settings = thread_settings.capture()
        with self._mutex:
            # What graph calls have set stays, unless plain calls changed it since.
            self._settings_to_apply |= thread_settings.changes(self._settings_seen, settings)
            self._settings_seen = settings

    def method(
        self, method: Method, name: str, is_ordered: bool, starts_in_order: bool = False
    ) -> Method:
        if is_ordered or (limit := self._limit) is None:
            return method
        return lambda *args, **kwargs: ThreadedCall(
            functools.partial(method, *args, **kwargs), limit
        )

    def generator(self, method: Method, name: str) -> Method:
        limit = self._limit
        return lambda *args, **kwargs: Items(
            as_generator(method(*args, **kwargs)), bool(limit), limit
        )

    def wake(self, program: _native.Program) -> None:
        program.wake()

    def blocks_graph_calls(self) -> bool:
        """Whether no graph call can start while the calling thread waits."""
        return self.is_own_thread() or (self.lock is not None and self.lock.is_mine)

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def run(self, instance: object, program: _native.Program, on_end: OnEnd) -> None:
        with self._mutex:
            for running in self._programs:
                running.interrupt()
            self._programs[program] = on_end
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="ray_asyncdag-graph", daemon=True
                )
                self._thread.start()

    def _serve(self) -> None:
        self.cpu_wait = CpuWait()
        with profilers.around_graph_calls():
            while self._serve_current_programs():
                pass

    def _serve_current_programs(self) -> bool:
        with self._mutex:
            programs = list(self._programs)
            settings, self._settings_to_apply = self._settings_to_apply, {}
            if not programs:
                # The next thread carries on where this one leaves off.
                self._settings_to_apply = thread_settings.capture() | settings
                self._thread = None
                return False
        crash = None
        try:
            thread_settings.apply(settings)
            _native.serve_on_thread(programs)
        except BaseException as error:
            crash = error
        for program in programs:
            if crash or program.is_over:
                with self._mutex:
                    on_end = self._programs.pop(program)
                on_end(crash)
        return True


def _unlocked(ray_call: Method) -> Method:
    """The engine's own calls come this way too, and must neither wait nor cause snapshots."""

    def call(instance: object, /, fn: Method, *args: Any, **kwargs: Any) -> Any:
        if not str(getattr(fn, "__module__", "")).startswith("ray_asyncdag.actor."):
            in_transit.protect(may_wait=True)
        return ray_call(instance, fn, *args, **kwargs)

    return call


@contextlib.contextmanager
def _holding(lock: _native.ActorLock) -> Iterator[None]:
    # A call in another concurrency group is meant to run beside the others.
    if takes_lock := threading.current_thread() is threading.main_thread():
        lock.acquire()
    try:
        in_transit.protect(may_wait=True)
        yield
    finally:
        if takes_lock:
            lock.release()
