"""Who moves a pool on: whoever waits for it, and the watcher only when nobody does."""

import asyncio
import concurrent.futures
import contextvars
import functools
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

from ray_asyncdag._native import STREAM
from ray_asyncdag.base.background import (
    Notifier,
    Tasks,
    call_on,
    finish_despite_interrupt,
    running_loop,
    watcher,
)
from ray_asyncdag.base.deadline import Deadline
from ray_asyncdag.driver.live import submitting
from ray_asyncdag.driver.live.result import Result
from ray_asyncdag.driver.live.sleeper import Sleeper
from ray_asyncdag.pool.dispatcher import Dispatcher
from ray_asyncdag.pool.requests import Call, Request

# The watcher stands back for this long after a waiter has tended the pool.
_STAND_BACK_SECONDS = 0.001
# It stays this long for the next backlog, since starting it costs as much as many requests.
_IDLE_SECONDS = 0.2


class Tending:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self.dispatcher = dispatcher
        # None while the watcher is not looking after the pool.
        self._news: Notifier | None = None
        self._has_waiter_tended = False
        self._sending = Tasks()

    def submit(self, request: Request, counts_as_backlog: bool) -> None:
        try:
            self.dispatcher.submit(request, counts_as_backlog)
            if request.is_captured or self.dispatcher.listened:
                self.call_watcher()
        except BaseException:
            self.call_watcher()
            raise

    def tend(self) -> None:
        """For a waiter. It may go away at any time, so the watcher has to know of what is left."""
        dispatcher, self._has_waiter_tended = self.dispatcher, True
        try:
            with dispatcher.lock:
                had_backlog = bool(dispatcher.backlog)
                dispatcher.tend()
            if had_backlog or dispatcher.backlog or dispatcher.listened:
                self.call_watcher()
        except BaseException:
            self.call_watcher()
            raise

    def sleeper(self, old: Sleeper | None = None) -> Sleeper:
        """The old one, unless the replicas have changed."""
        graphs = [replica.live for replica in self.dispatcher.all_replicas]
        if old is not None and old.graphs == graphs:
            return old
        if old is not None:
            old.close()
        return Sleeper(graphs)

    def wait_until(self, is_over: Callable[[], bool], timeout: float | None = None) -> bool:
        deadline, sleeper = Deadline(timeout), None
        try:
            while True:
                seen = (sleeper := self.sleeper(sleeper)).progress()
                self.tend()
                if (has_ended := is_over()) or (left := deadline.left()) == 0:
                    return has_ended
                due = self.dispatcher.seconds_until_due()
                sleeper.sleep(seen, due if left is None else min(due, left))
        finally:
            if sleeper is not None:
                sleeper.close()

    async def until_any_call_ends(self) -> None:
        """Or until the pool may have other work."""
        woken = asyncio.Event()
        timer = asyncio.get_running_loop().call_later(
            self.dispatcher.seconds_until_due(), woken.set
        )
        calls = [call for each in self.dispatcher.all_replicas for call in each.calls]
        watched = [(c.result.owner.live.listeners.here(), c.result) for c in calls if c.result]

        def wake(_: object) -> None:
            woken.set()

        try:
            for listener, result in watched:
                listener.watch(result, wake, contextvars.Context())
            await woken.wait()
        finally:
            timer.cancel()
            for listener, result in watched:
                listener.unwatch(result, wake)

    def call_watcher(self) -> None:
        with self.dispatcher.lock:
            if self._news is None:
                watcher.spawn(self._look_after(news := Notifier()))
                self._news = news
            self._news.notify()

    async def _look_after(self, notifier: Notifier) -> None:
        dispatcher, news = self.dispatcher, notifier.subscribe()
        while True:
            if self._has_waiter_tended and not dispatcher.listened:
                self._has_waiter_tended = False
                await asyncio.sleep(_STAND_BACK_SECONDS)
                continue
            news.clear()
            with dispatcher.lock:
                dispatcher.tend()
                is_needed = self._watch_calls(news)
            self._run_callbacks()
            timer = asyncio.get_running_loop().call_later(
                dispatcher.seconds_until_due() if dispatcher.backlog else _IDLE_SECONDS, news.set
            )
            await news.wait()
            timer.cancel()
            with dispatcher.lock:
                if self._news is not notifier:
                    return
                if not is_needed and not self._watch_calls(news):
                    self._news = None
                    return

    def _watch_calls(self, news: asyncio.Event) -> bool:
        """Returns whether the pool needs the watcher."""
        dispatcher = self.dispatcher
        is_needed = bool(dispatcher.backlog or dispatcher.listened or self._sending)
        for call in [call for replica in dispatcher.all_replicas for call in replica.calls]:
            if call.waits_for_memory and not call.is_watched:
                call.is_watched = is_needed = True
                self._sending.start(self._send_when_it_fits(call, news))
            elif call.result is not None and not call.is_watched:
                for request in call.batch:
                    request.tell_of_change()
                if is_needed:
                    call.is_watched = True
                    call.result.call_when_done(lambda _: news.set())
        return is_needed

    async def _send_when_it_fits(self, call: Call, news: asyncio.Event) -> None:
        try:
            with call.in_its_traces():
                execution = await submitting.submit_async(
                    call.replica.live, *call.arguments(), call.kind
                )
        except Exception as error:
            with self.dispatcher.lock:
                self.dispatcher.refuse(call, error)
        else:
            with self.dispatcher.lock:
                call.answers.append(execution)
                call.waits_for_memory = call.is_watched = False
                self.dispatcher.start(call)
        news.set()

    def _run_callbacks(self) -> None:
        dispatcher = self.dispatcher
        while dispatcher.to_tell:
            if (request := dispatcher.to_tell.popleft()).done():
                with dispatcher.lock:
                    callbacks = list(dispatcher.listened.get(request, ()))
                for callback in callbacks:
                    callback(request)
                with dispatcher.lock:
                    if dispatcher.listened.get(request) == callbacks:
                        del dispatcher.listened[request]


def _set(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    event.set() if loop is running_loop() else call_on(loop, event.set)


class TendedRequest(Request):
    """What a future or a coroutine waits on. It is the Source of a SubmittedFuture."""

    def __init__(self, tending: Tending, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments, self._tending, self.began = (args, kwargs), tending, monotonic_ns()

    def has_started(self) -> bool:
        return self.was_sent or self.call is not None

    def wait(self, timeout: float | None) -> bool:
        if not self.is_captured and (call := self.call) and (result := call.result):
            is_done = result.wait(timeout)
            self._tending.tend()
            return is_done
        return self.done() or self._tending.wait_until(self.done, timeout)

    def is_awaited(self) -> bool:
        return not self.done()

    def has_news(self, result: Result) -> bool:
        return result.done()

    async def wait_async(self) -> None:
        changed = None
        while self.is_awaited():
            if (call := self.call) and (result := call.result):
                if self.kind == STREAM or not result.execution.is_done_within_turn(result.output):
                    has_news = functools.partial(self.has_news, result)
                    await result.owner.live.listeners.here().until(has_news, result.index)
                self._tending.tend()
            elif changed is None:
                changed = asyncio.Event()
                self.on_change = functools.partial(_set, asyncio.get_running_loop(), changed)
            else:
                await changed.wait()
                changed.clear()

    def call_when_done(self, callback: Callable[[Any], object]) -> None:
        dispatcher = self._tending.dispatcher

        def listen() -> None:
            with dispatcher.lock:
                dispatcher.listened.setdefault(self, []).append(callback)
                dispatcher.to_tell.append(self)
            self._tending.call_watcher()

        finish_despite_interrupt(listen)

    def cancel_execution(self) -> bool:
        with self._tending.dispatcher.lock:
            if is_cancelled := self.is_waiting() and not self.was_sent:
                self._tending.dispatcher.fail(self, concurrent.futures.CancelledError())
        if is_cancelled:
            self._tending.call_watcher()
        return is_cancelled
