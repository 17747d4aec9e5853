"""Threads that do a graph's slow work off the hot path, and exist only while there is some."""

import asyncio
import contextlib
import contextvars
import logging
import queue
import selectors
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from ray_asyncdag.base.locks import Lock

logger = logging.getLogger("ray_asyncdag")


class BackgroundLoop:
    """An event loop on a daemon thread that ends with its last coroutine."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.forget_thread()

    def forget_thread(self) -> None:
        self._lock = Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._due: deque[Coroutine[Any, Any, None]] = deque()
        self._tasks = Tasks()

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.AbstractEventLoop:
        """Returns the loop, which runs at least until the coroutine ends."""
        with self._lock:
            if self._loop is None:
                loop = _new_loop()
                # If Ctrl-C comes before the coroutine is due, this ends the thread.
                loop.call_soon(self._tend, loop, context=contextvars.Context())
                threading.Thread(target=_run, args=(loop,), name=self._name, daemon=True).start()
                self._loop = loop
            loop = self._loop

            def start() -> None:
                if coroutine not in self._due:
                    self._due.append(coroutine)
                loop.call_soon_threadsafe(self._tend, loop, context=contextvars.Context())

            finish_despite_interrupt(start)
            return loop

    def run[ResultT](self, coroutine: Coroutine[Any, Any, ResultT]) -> ResultT:
        """Waits for the coroutine, and cancels it if that wait is interrupted."""
        # Unlike a Future, this has no lock that Ctrl-C could leave taken.
        outcome: queue.SimpleQueue[asyncio.Task[ResultT]] = queue.SimpleQueue()
        is_over = asyncio.Event()

        async def run_to_outcome() -> None:
            task = asyncio.create_task(coroutine)
            task.add_done_callback(lambda _: is_over.set())
            await is_over.wait()
            await cancel_all([task])
            outcome.put(task)

        loop = self.spawn(run_to_outcome())
        try:
            return outcome.get().result()
        finally:
            call_on(loop, is_over.set)

    def is_current(self) -> bool:
        return threading.current_thread().name == self._name

    def _tend(self, loop: asyncio.AbstractEventLoop) -> None:
        with self._lock:
            while loop is self._loop and self._due:
                self._tasks.start(self._due.popleft()).add_done_callback(self._finish)
            if loop is self._loop and not self._tasks:
                self._loop = None
            if loop is not self._loop:
                loop.call_soon(loop.stop)

    def _finish(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.error("%s failed.", self._name, exc_info=error)
        contextvars.Context().run(self._tend, task.get_loop())


def start_thread(name: str, function: Callable[..., object], *args: Any) -> threading.Thread:
    """All our threads are daemons, so that a stuck method cannot keep its process from exiting."""
    thread = threading.Thread(target=function, args=args, name=f"ray_asyncdag-{name}", daemon=True)
    thread.start()
    return thread


def _new_loop() -> asyncio.AbstractEventLoop:
    # A loop that cannot open its own sockets would leave its selector open.
    with contextlib.ExitStack() as unless_made:
        loop = asyncio.SelectorEventLoop(unless_made.enter_context(selectors.DefaultSelector()))
        unless_made.pop_all()
    return loop


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def call_on(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: Any) -> None:
    """Like call_soon_threadsafe, but does nothing once the loop is closed. Safe in finalizers."""
    try:
        loop.call_soon_threadsafe(function, *args)
    except RuntimeError:
        if not loop.is_closed():
            raise


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Notifier:
    """Wakes coroutines on any loop. Any thread or finalizer may notify."""

    def __init__(self) -> None:
        self._subscribers: list[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = []

    def subscribe(self) -> asyncio.Event:
        """Each notification sets the event. Clear it first, and then look at what has changed."""
        self._subscribers.append((asyncio.get_running_loop(), event := asyncio.Event()))
        return event

    def notify(self) -> None:
        for loop, event in self._subscribers:
            if not event.is_set():
                call_on(loop, event.set)


class Tasks(set["asyncio.Task[Any]"]):
    """Holds tasks until they end, since their loop does so only weakly."""

    def start[ResultT](self, coroutine: Coroutine[Any, Any, ResultT]) -> "asyncio.Task[ResultT]":
        self.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self.discard)
        return task

    def start_now(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Runs it until it first suspends. Most never do, and so cost no pass of the loop."""
        task = asyncio.Task(coroutine, loop=asyncio.get_running_loop(), eager_start=True)
        if not task.done():
            self.add(task)
            task.add_done_callback(self.discard)


def finish_despite_interrupt(action: Callable[[], object]) -> None:
    """For a change that must not stop half way, and that does no harm when it is repeated."""
    try:
        action()
    except BaseException:
        action()
        raise


async def cancel_all(tasks: "Iterable[asyncio.Task[Any]]") -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


supervisor = BackgroundLoop("ray_asyncdag-supervisor")
# It delivers the results that no caller waits for. Decoding them may take long, and the supervisor
# has to notice deaths meanwhile.
watcher = BackgroundLoop("ray_asyncdag-watcher")
