"""Wakes whatever waits for a graph on an event loop. It needs no task, so nothing can cancel it."""

import asyncio
import contextlib
import contextvars
import io
import select
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from ray_asyncdag import _native
from ray_asyncdag.base.background import call_on, running_loop

# The doorbell's eventfd is never read. Each listener hears each write through an epoll of its own.
EACH_WRITE = select.EPOLLIN | select.EPOLLET
_POLL_SECONDS = 0.001
_FEW = 8


# The open listeners of each loop, so that none lingers while another has news.
_on_loop: "weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.WeakSet[Listener]]" = (
    weakref.WeakKeyDictionary()
)


class Watched(Protocol):
    @property
    def index(self) -> int | None:
        """The execution whose news alone can make it done, if there is one."""

    def done(self) -> bool:
        """May turn true only with the driver's progress, or before `Listeners.look_again`."""


Callback = Callable[[Any], object]


class Condition:
    def __init__(self, holds: Callable[[], bool], index: int | None) -> None:
        self.done, self.index = holds, index


class Listener:
    """Serves one graph on one loop, and is used only on that loop's thread."""

    def __init__(
        self, driver: _native.Driver, eventfd: int | None, loop: asyncio.AbstractEventLoop
    ):
        self.loop = loop
        # Coroutines that wait to submit, in order of arrival.
        self.submitters: deque[asyncio.Event] = deque()
        self.driver = driver
        self.watched: dict[Any, list[tuple[Callback, contextvars.Context]]] = {}
        # A thousand may wait at once, so only the new ones and those with news are looked at.
        self._unsorted: dict[Any, None] = {}
        self._by_index: dict[int, dict[Any, None]] = {}
        self._changes_seen, self._requests_to_look = driver.changes, 0
        self._looks_at_all = self._is_scheduled = False
        self._is_reading = False
        # Not a caller's, which a callback may need to enter.
        self._context = contextvars.Context()
        self._neighbours = _on_loop.setdefault(loop, weakref.WeakSet())
        self._epoll = None
        if eventfd is not None:
            with contextlib.suppress(OSError):
                # The loop's own timers are too coarse to wake it just before a result is due.
                self._timer = io.FileIO(_native.open_timer())
                (epoll := select.epoll()).register(eventfd, EACH_WRITE)
                epoll.register(self._timer, EACH_WRITE)
                self._epoll = epoll
                self._neighbours.add(self)

    def watch(self, watched: Watched, callback: Callback, context: contextvars.Context) -> None:
        self._unsorted[watched] = None
        self.watched.setdefault(watched, []).append((callback, context))
        if not self._is_scheduled:
            self.schedule()

    def unwatch(self, watched: Watched, callback: Callback) -> int:
        callbacks = self.watched.get(watched, [])
        before = len(callbacks)
        callbacks[:] = [entry for entry in callbacks if entry[0] != callback]
        if not callbacks:
            self._forget(watched)
        return before - len(callbacks)

    def _forget(self, watched: Any) -> None:
        self.watched.pop(watched, None)
        self._unsorted.pop(watched, None)
        if self._by_index and (others := self._by_index.get(watched.index)):
            others.pop(watched, None)
            if not others:
                del self._by_index[watched.index]

    async def until(self, holds: Callable[[], bool], index: int | None = None) -> None:
        """Always suspends. `holds` may change only with the driver's progress."""
        condition: Any = Condition(holds, index)
        future = self.loop.create_future()

        def wake(_: object) -> None:
            if not future.done():
                future.set_result(None)

        self.watch(condition, wake, contextvars.Context())
        try:
            await future
        finally:
            self._forget(condition)

    def look_at_all(self, at_once: bool = False) -> None:
        self._looks_at_all, self._requests_to_look = True, self._requests_to_look + 1
        self.poll() if at_once else self.schedule()

    def schedule(self) -> None:
        if not self._is_scheduled:
            self.loop.call_soon(self.poll, context=self._context)
            self._is_scheduled = True

    def poll(self) -> None:
        self._is_scheduled = False
        _native.start_turn()
        is_parked = False
        try:
            seen = self.driver.progress
            if self.watched and not self._notify_done():
                if self.driver.linger_or_arm(seen, self._other_drivers(), True):
                    self._notify_done()
                else:
                    self._park()
                    is_parked = True
        finally:
            if self.watched and not is_parked:
                self.schedule()

    def _other_drivers(self) -> list[_native.Driver]:
        if len(self._neighbours) <= 1:
            return []
        return [each.driver for each in self._neighbours if each.watched and each is not self]

    def _find_done(self) -> list[Any]:
        self.driver.drain()
        seen, self._changes_seen = self._changes_seen, self.driver.changes
        if len(self.watched) <= _FEW and not self._by_index:
            return [watched for watched in self.watched if watched.done()]
        changed = None if self._looks_at_all else self.driver.changed_since(seen)
        # Ctrl-C may come before all that are done have been told.
        self._looks_at_all = True
        if changed is None:
            candidates = dict.fromkeys(self.watched)
        else:
            news = (watched for index in changed for watched in self._by_index.get(index, ()))
            candidates = dict.fromkeys([*news, *self._unsorted])
        for watched in [each for each in self._unsorted if each.index is not None]:
            self._by_index.setdefault(watched.index, {})[watched] = None
            del self._unsorted[watched]
        return [watched for watched in candidates if watched.done()]

    def _notify_done(self) -> bool:
        requests = self._requests_to_look
        done = self._find_done()
        if done:
            _native.note_woken(len(done))
        for watched in done:
            # One at a time, so that Ctrl-C in one callback loses no other.
            for _ in range(len(callbacks := self.watched.get(watched, []))):
                if callbacks:
                    callback, context = callbacks[0]
                    try:
                        context.run(callbacks.pop(0)[0], watched)
                    except (Exception, asyncio.CancelledError) as error:
                        message = f"Exception in callback {callback!r}"
                        self.loop.call_exception_handler({"message": message, "exception": error})
            if not self.watched.get(watched):
                self._forget(watched)
        self._looks_at_all = requests != self._requests_to_look
        return bool(done)

    def _park(self) -> None:
        if self._epoll is None:
            # The process had no descriptor to spare.
            self._is_scheduled = True
            self.loop.call_later(_POLL_SECONDS, self.poll, context=self._context)
            return
        _native.set_alarm(self._timer.fileno())
        if not self._is_reading:
            self.loop.add_reader(self._epoll.fileno(), self._on_ring, self._epoll)
            self._is_reading = True

    def _on_ring(self, epoll: select.epoll) -> None:
        timer = self._timer.fileno()
        is_alarm = epoll.poll(0, 2) == [(timer, select.EPOLLIN)]
        if not is_alarm or (self.watched and self.driver.await_expected()):
            self.poll()
        else:
            _native.set_alarm(timer)

    def close(self) -> None:
        """Call once everything has settled, or once the loop is closed."""
        epoll, self._epoll = self._epoll, None
        if epoll is not None:
            if self._is_reading and not self.loop.is_closed():
                self.loop.remove_reader(epoll.fileno())
            epoll.close()
            self._timer.close()
            self._neighbours.discard(self)
        if self.watched and not self.loop.is_closed():
            self.look_at_all()


class Listeners:
    """A graph's listeners, one for each loop that has waited for it."""

    def __init__(self, driver: _native.Driver, eventfd: int) -> None:
        self._driver = driver
        self.eventfd: int | None = eventfd
        self._by_loop: dict[asyncio.AbstractEventLoop, Listener] = {}

    def on(self, loop: asyncio.AbstractEventLoop) -> Listener:
        listener = self._by_loop.get(loop)
        if listener is None:
            self.forget_closed_loops()
            listener = self._by_loop[loop] = Listener(self._driver, self.eventfd, loop)
        return listener

    def here(self) -> Listener:
        return self.on(asyncio.get_running_loop())

    def look_again(self) -> None:
        """Any thread may call this."""
        for listener in list(self._by_loop.values()):
            if listener.loop is running_loop():
                listener.look_at_all()
            else:
                call_on(listener.loop, listener.look_at_all)

    def wake_all(self) -> None:
        """Ctrl-C on a loop's thread can lose a wake-up."""
        for listener in list(self._by_loop.values()):
            if listener.watched and listener.loop.is_running():
                call_on(listener.loop, listener.look_at_all, True)

    def forget_closed_loops(self) -> None:
        for loop in list(self._by_loop):
            if loop.is_closed() and (listener := self._by_loop.pop(loop, None)):
                listener.close()

    def close(self) -> None:
        self.eventfd = None
        self.forget_closed_loops()
        for listener in list(self._by_loop.values()):
            call_on(listener.loop, listener.close)
