"""Watches one graph from the supervisor: opens it, handles deaths and stalls, and cleans up."""

import asyncio
import contextlib
import functools
import math
import time
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError

from ray_asyncdag._ray import actors
from ray_asyncdag.channels import shared_memory
from ray_asyncdag.compiler.plan import Bindings
from ray_asyncdag.errors import GraphClosedError, IpcTrialError
from ray_asyncdag.runtime import options
from ray_asyncdag.runtime.background import call_on, cancel_all, supervisor
from ray_asyncdag.runtime.driver import causes, registry
from ray_asyncdag.runtime.driver.live_graph import LiveGraph
from ray_asyncdag.runtime.driver.planner import Planner
from ray_asyncdag.runtime.driver.ref_keeper import RefKeeper
from ray_asyncdag.runtime.driver.session import Session
from ray_asyncdag.runtime.driver.stalls import StallLog
from ray_asyncdag.runtime.futures import Future
from ray_asyncdag.runtime.link import Signal

_TICK_SECONDS = 1.0
_IDLE_TICKS_BEFORE_TRIM = 10
_DEATH_NOTICE_SECONDS = 0.2
_RETRY_SECONDS = 0.1
_EXCEPTION_SECONDS = 5
# For this long after `ray.kill`, an execution is still accepted, and then fails.
_KILL_SECONDS = 0.1


class Supervision:
    def __init__(self, graph: LiveGraph, bindings: Bindings, planner: Planner) -> None:
        self._graph = graph
        self._driver = graph.driver
        self._bindings, self._planner = bindings, planner
        self._budget = shared_memory.budget_for(graph.options.max_memory)
        self._opened: Future[None] = Future()
        self._wake = asyncio.Event()
        self._helpers: set[asyncio.Task[Any]] = set()
        self._dead_seats: list[int] = []
        self._crashed_seats: list[int] = []
        self._cut_hosts: list[tuple[int, int]] = []
        self._has_begun = self._has_stopped = False
        self._drain_until = 0

    def start(self) -> None:
        """Returns once every actor has joined."""
        graph = self._graph
        try:
            supervisor.spawn(self._run())
            self._opened.result()
        except BaseException:
            graph.close(GraphClosedError("The graph was not compiled."), time.monotonic())
            # So that the actors are free for another attempt.
            registry.wait_until_ended([graph] if self._has_begun else [])
            raise

    async def _run(self) -> None:
        graph = self._graph
        self._has_begun = True
        graph.wake_supervisor = functools.partial(
            call_on, asyncio.get_running_loop(), self._wake.set
        )
        try:
            registry.add(graph)
            self._keeper = RefKeeper(
                graph.plan,
                graph.handles,
                self._driver,
                graph.listeners.here(),
                graph.events.held_refs,
            )
            graph.events.on_refs = self._keeper.note_own
            while graph.closed_with is None:
                await self._run_session()
        except BaseException as error:
            if not self._opened.done():
                self._opened.set_exception(error)
            elif isinstance(error, ActorDiedError):
                self._close(causes.ended_by_death("An actor", error))
            else:
                self._close(GraphClosedError(f"Channel closed: graph {graph.id} failed: {error}"))
        finally:
            if not self._opened.done():
                self._opened.set_exception(GraphClosedError("Ray shut down during compile."))
            self._close(GraphClosedError("The graph was not compiled."))
            self._clean_up()

    def _clean_up(self) -> None:
        graph = self._graph
        graph.events.on_refs = lambda: None
        graph.events.held_refs.clear()
        graph.wake_supervisor = lambda: None
        self._driver.disconnect()
        self._driver.report_unclaimed_failures()
        graph.listeners.close()
        graph.eventfd.close()
        vars(self).pop("_keeper", None)
        del self._budget
        registry.remove(graph)
        graph.has_ended.set_result(None)

    def _close(self, error: GraphClosedError) -> None:
        self._graph.close(error, time.monotonic() + options.teardown_timeout())

    async def _run_session(self) -> None:
        graph = self._graph
        session = Session(graph, self._on_signal)
        self._dead_seats.clear()
        self._crashed_seats.clear()
        self._cut_hosts.clear()
        try:
            if await self._open(session):
                await self._watch(session)
        finally:
            self._driver.halt()
            self._driver.drain()
            await cancel_all(self._helpers)
            limit = time.monotonic() + options.teardown_timeout()
            await session.stop_actors(
                lambda: limit if graph.deadline == math.inf else graph.deadline,
                is_orderly=not self._is_broken(),
            )
            await self._keeper.close()
            graph.memory, graph.trim_session = None, lambda: None
            await session.close()

    async def _open(self, session: Session) -> bool:
        graph = self._graph
        opening = asyncio.create_task(session.open(self._bindings, self._planner, self._budget))
        opening.add_done_callback(lambda _: self._wake.set())
        while not opening.done() and graph.closed_with is None:
            await self._next_wake()
        await cancel_all([opening])
        if graph.closed_with is not None:
            return False
        if isinstance(error := opening.exception(), IpcTrialError):
            self._planner.avoid_ipc(*error.args)
            return False
        passing = (
            (ActorUnavailableError, ConnectionError)
            if self._opened.done()
            else ActorUnavailableError
        )
        if isinstance(error, passing):
            # If Ray gives up on restarting or reaching it, a later attempt raises ActorDiedError.
            await asyncio.sleep(_RETRY_SECONDS)
            return False
        opening.result()
        self._keeper.plan = graph.plan
        graph.session_id, graph.topology = session.id, session.topology
        graph.memory, graph.trim_session = session.memory, session.trim
        if not self._opened.done():
            self._opened.set_result(None)
        return True

    async def _next_wake(self) -> None:
        await self._wake.wait()
        self._wake.clear()

    async def _watch(self, session: Session) -> None:
        self._help(self._tick(session))
        while self._graph.closed_with is None or self._has_stopped:
            if self._is_broken():
                await self._handle_breakage(session)
                return
            if self._has_stopped or self._graph.is_collected:
                if self._driver.retired == self._driver.submitted:
                    self._close(GraphClosedError("The graph was garbage collected."))
                    return
                self._driver.want(self._driver.submitted)
                self._keep_draining()
            await self._next_wake()

    def _is_broken(self) -> bool:
        return bool(self._dead_seats or self._crashed_seats or self._cut_hosts)

    def _help(self, coroutine: Any) -> None:
        task = asyncio.create_task(coroutine)
        self._helpers.add(task)
        task.add_done_callback(self._helpers.discard)
        task.add_done_callback(lambda _: self._wake.set())

    def _on_signal(self, session: Session, seat: int, signal: Signal | None, subject: int) -> None:
        graph = self._graph
        if signal is Signal.HOLDS_REFS:
            self._keeper.collect_from(seat, session.id)
        elif signal is None:
            self._dead_seats.append(seat)
            self._wake.set()
        elif signal is Signal.LOST_HOST:
            self._cut_hosts.append((session.topology.host_of[seat], subject))
            self._wake.set()
        elif signal is Signal.CRASHED:
            self._crashed_seats.append(seat)
            self._wake.set()
        elif session.memory is None or graph.memory is None:
            return
        elif signal is Signal.STOPPED:
            session.memory.limit_runs(subject)
            self._help(self._stop_at(subject, seat))
        elif signal is Signal.SHORT_OF_MEMORY:
            registry.trim_others(graph)
            self._keep_draining()

    def _keep_draining(self) -> None:
        """Until all that is in flight has retired, since no caller may be doing it."""
        if self._drain_until < (count := self._driver.submitted):
            self._drain_until = count
            self._help(self._graph.listeners.here().until(lambda: self._driver.retired >= count))

    async def _stop_at(self, execution: int, seat: int) -> None:
        """Earlier executions no longer need the actor that failed, so they may finish."""
        graph = self._graph
        # From another host, the exception itself may arrive after the news of it.
        has_arrived = functools.partial(self._driver.is_failed_or_over, execution)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(graph.listeners.here().until(has_arrived), _EXCEPTION_SECONDS)
        if graph.closed_with is None:
            name, report = graph.plan.seat_names[seat], self._driver.first_failure()
            graph.closed_with = causes.stopped_by(graph.id, name, report)
            self._has_stopped = True
        self._driver.abandon(execution, graph.closed_with)

    async def _handle_breakage(self, session: Session) -> None:
        graph = self._graph
        self._driver.halt()
        if not self._dead_seats:
            # A death breaks transfers and connections at once, and shows on its link just after.
            await asyncio.sleep(_DEATH_NOTICE_SECONDS)
        cause: ActorDiedError
        if self._dead_seats:
            seat = self._dead_seats[0]
            cause = await causes.of_death(graph.roster, session, seat)
            closure = causes.ended_by_death(graph.plan.seat_names[seat], cause)
        elif self._cut_hosts:
            cause = closure = causes.of_lost_connection(session, self._cut_hosts[0])
        else:
            self._close(await causes.of_crash(graph.roster, session, self._crashed_seats[0]))
            return
        if not graph.options.restart:
            await asyncio.sleep(max(0.0, graph.killed_at + _KILL_SECONDS - time.monotonic()))
            graph.closed_with = graph.closed_with or closure
        self._driver.abandon(0, cause)

    async def _tick(self, session: Session) -> None:
        graph, driver = self._graph, self._driver
        idle_ticks, last_progress, stall_log = 0, -1, StallLog(graph.id, graph.plan)
        look = functools.partial(session.activities, list(graph.plan.actor_seats))
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            driver.drain()
            driver.report_unclaimed_failures()
            graph.listeners.forget_closed_loops()
            await stall_log.check(driver, look)
            idle_ticks = idle_ticks + 1 if driver.progress == last_progress else 0
            last_progress = driver.progress
            if graph.is_collected:
                self._wake.set()
            if idle_ticks:
                graph.listeners.wake_all()
            if idle_ticks == _IDLE_TICKS_BEFORE_TRIM:
                session.trim()
            if idle_ticks and driver.retired < driver.submitted:
                self._look_for_silent_deaths(session)

    def _look_for_silent_deaths(self, session: Session) -> None:
        """A child that a far actor forked from native code keeps that actor's link open."""
        for seat, handle in self._graph.handles.items():
            if actors.has_lost_its_process(handle):
                session.give_up_on(seat)
                self._on_signal(session, seat, None, 0)
