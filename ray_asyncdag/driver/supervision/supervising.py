"""Watches one graph from the supervisor: opens its sessions, and reports to its Lifecycle."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Coroutine
from typing import Any

from ray.exceptions import ActorDiedError, ActorUnavailableError

from ray_asyncdag._ray import actors
from ray_asyncdag.base.background import Tasks, cancel_all, logger, supervisor
from ray_asyncdag.base.futures import Future
from ray_asyncdag.driver import options
from ray_asyncdag.driver.live import registry
from ray_asyncdag.driver.live.lifecycle import State
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.driver.session.planner import Planner
from ray_asyncdag.driver.session.session import Session
from ray_asyncdag.driver.supervision import causes
from ray_asyncdag.driver.supervision.ref_keeper import RefKeeper
from ray_asyncdag.driver.supervision.stalls import StallLog
from ray_asyncdag.errors import GraphClosedError, IpcTrialError
from ray_asyncdag.protocol.control import Signal

_TICK_SECONDS = 1.0
_IDLE_TICKS_BEFORE_TRIM = 10
_DEATH_NOTICE_SECONDS = 0.2
_RETRY_SECONDS = 0.1
_EXCEPTION_SECONDS = 5
# For this long after `ray.kill`, an execution is still accepted, and then fails.
_ACCEPTING_SECONDS = 0.1


def _teardown_deadline() -> float:
    return time.monotonic() + options.teardown_timeout()


class Supervision:
    def __init__(self, graph: LiveGraph, planner: Planner) -> None:
        self._graph, self._planner = graph, planner
        self._driver, self._life = graph.driver, graph.life
        self._opened: Future[None] = Future()
        self._helpers = Tasks()
        self._drain_until = 0

    def start(self) -> None:
        """Returns once every actor has joined."""
        try:
            self._spawn()
            self._opened.result()
        except BaseException:
            self._life.close(GraphClosedError("The graph was not compiled."), time.monotonic())
            # This frees the actors for another attempt.
            registry.wait_until_ended([*{self._graph} & registry.live_graphs])
            raise

    def _spawn(self) -> None:
        try:
            supervisor.spawn(self._run())
        except OSError:
            # Without a supervisor, nothing else would close it.
            self._graph.eventfd.close()
            raise

    async def _run(self) -> None:
        graph, life = self._graph, self._life
        self._wake, has_refs = life.changes.subscribe(), graph.events.new_refs.subscribe()
        cause = GraphClosedError("The graph was not compiled.")
        try:
            registry.add(graph)
            while life.cause is None:
                await self._run_session(has_refs)
        except BaseException as error:
            if not self._opened.done():
                self._opened.set_exception(error)
            elif isinstance(error, ActorDiedError):
                cause = causes.ended_by_death("An actor", error)
            else:
                cause = GraphClosedError(f"Channel closed: graph {graph.name} failed: {error}")
        finally:
            if not self._opened.done():
                self._opened.set_exception(GraphClosedError("Ray shut down during compile."))
            life.close(life.cause or cause, _teardown_deadline())
            registry.live_graphs.discard(graph)
            graph.clean_up()

    async def _run_session(self, has_refs: asyncio.Event) -> None:
        graph, life = self._graph, self._life
        session = Session(graph.session.plan, graph.actors, graph.options, life.changes.notify)
        keeper = RefKeeper(graph, session, has_refs)
        try:
            if await self._open(session, keeper) and graph.run_on(session):
                if not self._opened.done():
                    self._opened.set_result(None)
                await self._watch(session)
        finally:
            life.halt()
            self._driver.drain()
            await cancel_all(self._helpers)
            limit = _teardown_deadline()
            running = await session.stop_actors(lambda: min(limit, life.deadline))
            if running and not life.kills_actors:
                logger.warning(
                    "Teardown did not wait any longer for %s, still running. Pass "
                    "kill_actors=True to end such actors, or raise RAY_CGRAPH_teardown_timeout.",
                    ", ".join(running),
                )
            await keeper.close()
            await session.close()

    async def _open(self, session: Session, keeper: RefKeeper) -> bool:
        on_signal = functools.partial(self._on_signal, session, keeper)
        eventfd, is_first = self._graph.eventfd.fileno(), self._life.state is State.STARTING
        opening = self._help(
            session.open(self._planner, self._driver, eventfd, on_signal, is_first)
        )
        while not opening.done() and self._life.cause is None:
            await self._next_wake()
        await cancel_all([opening])
        if self._life.cause is not None:
            return False
        if isinstance(error := opening.exception(), IpcTrialError):
            self._planner.avoid_ipc(*error.args)
            return False
        if isinstance(error, ActorUnavailableError) or (
            isinstance(error, ConnectionError) and self._life.state is State.RESTARTING
        ):
            # If Ray gives up on restarting or reaching it, a later attempt raises ActorDiedError.
            await asyncio.sleep(_RETRY_SECONDS)
            return False
        opening.result()
        return True

    async def _next_wake(self) -> None:
        await self._wake.wait()
        self._wake.clear()

    async def _watch(self, session: Session) -> None:
        life, driver = self._life, self._driver
        self._help(self._tick(session))
        while life.state is not State.CLOSING:
            if session.faults:
                await self._handle_faults(session)
                return
            if life.cause is None and self._graph.has_lost_its_owner:
                life.finish(GraphClosedError("The graph was garbage collected."))
            if life.state is State.FINISHING:
                if not driver.unfinished:
                    return
                driver.want(driver.submitted)
                self._keep_draining()
            await self._next_wake()

    def _help(self, coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = self._helpers.start(coroutine)
        task.add_done_callback(lambda _: self._wake.set())
        return task

    def _on_signal(
        self, session: Session, keeper: RefKeeper, actor: int, signal: Signal, subject: int
    ) -> None:
        if signal is Signal.HOLDS_REFS:
            keeper.collect_from(actor)
        elif signal is Signal.STOPPED and session.memory is not None:
            session.memory.limit_runs(subject)
            self._help(self._stop_at(subject, session.plan.names[actor]))
        elif signal is Signal.SHORT_OF_MEMORY and session.memory is not None:
            registry.trim_others(self._graph)
            self._keep_draining()

    def _keep_draining(self) -> None:
        """Until all that is in flight has retired, since no caller may be doing it."""
        if self._drain_until < (count := self._driver.submitted):
            self._drain_until = count
            self._help(self._graph.listeners.here().until(lambda: self._driver.retired >= count))

    async def _stop_at(self, execution: int, name: str) -> None:
        """Earlier executions no longer need the actor that failed, so they may finish."""
        graph = self._graph
        # From another host, the exception itself may arrive after the news of it.
        has_arrived = functools.partial(self._driver.is_failed_or_over, execution)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(graph.listeners.here().until(has_arrived), _EXCEPTION_SECONDS)
        cause = self._life.cause or causes.stopped_by(
            graph.name, name, self._driver.first_failure()
        )
        self._life.finish(cause, first_abandoned=execution)

    async def _handle_faults(self, session: Session) -> None:
        graph, life, faults = self._graph, self._life, session.faults
        life.halt()
        if not faults.dead:
            # A death breaks transfers at once, and shows on its control connection just after.
            await asyncio.sleep(_DEATH_NOTICE_SECONDS)
        if faults.dead:
            error = await causes.of_death(graph.actors, session, faults.dead[0])
            cause = causes.ended_by_death(session.plan.names[faults.dead[0]], error)
        elif faults.cut_hosts:
            error = cause = causes.of_lost_connection(session, faults.cut_hosts[0])
        else:
            crash = await causes.of_crash(session, faults.crashed[0])
            life.close(crash, _teardown_deadline())
            return
        if not graph.options.restart:
            await asyncio.sleep(max(0.0, life.killed_at + _ACCEPTING_SECONDS - time.monotonic()))
        life.lose_session(error, cause, _teardown_deadline())

    async def _tick(self, session: Session) -> None:
        graph, driver = self._graph, self._driver
        stall_log = StallLog(graph.name, session, graph.options.stall_warning_s)
        idle_ticks, last_progress = 0, -1
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._wake.set()
            driver.drain()
            driver.report_unread_failures()
            graph.listeners.forget_closed_loops()
            await stall_log.check(driver)
            idle_ticks = idle_ticks + 1 if driver.progress == last_progress else 0
            last_progress = driver.progress
            if idle_ticks:
                graph.listeners.wake_all()
            if idle_ticks == _IDLE_TICKS_BEFORE_TRIM:
                session.trim()
            if idle_ticks and driver.unfinished:
                self._look_for_silent_deaths(session)

    def _look_for_silent_deaths(self, session: Session) -> None:
        """A child that a far actor forked from native code keeps that actor's connection open."""
        for actor, handle in self._graph.actors.handles.items():
            if session.connections and actors.has_lost_its_process(handle):
                session.connections.give_up_on(actor)
        for group in session.stages.values():
            group.look_for_silent_deaths()
