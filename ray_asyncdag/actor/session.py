"""An actor's life in one session, from joining it until the driver has left."""

import asyncio
import contextlib
from typing import TYPE_CHECKING

from ray_asyncdag import _native
from ray_asyncdag.actor import running
from ray_asyncdag.actor.events import ProgramEvents
from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.base.background import Tasks, cancel_all, supervisor
from ray_asyncdag.compiler.plan import DRIVER
from ray_asyncdag.protocol.actor_plan import ActorPlan, JoinRequest
from ray_asyncdag.protocol.control import ControlConnection, Signal
from ray_asyncdag.protocol.topology import Spec
from ray_asyncdag.transport import network, shared_memory

if TYPE_CHECKING:
    from ray_asyncdag.actor.tensors.device_groups import DeviceGroups

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.005, 5.0

sessions: dict[str, "ActorSession"] = {}


class ActorSession:
    def __init__(
        self, request: JoinRequest, plan: ActorPlan, spec: Spec, groups: "DeviceGroups | None"
    ) -> None:
        self.groups = groups
        self._session_id, self._identity = request.session_id, request.identity
        self.process = plan.process
        # The driver also runs its host's gateway, whose number comes before the replicas'.
        gateway = request.shape["first_replica"] - 1
        self._gone_with_driver = [] if request.call_back else [DRIVER, gateway]
        self._is_closing = False
        self._tasks = Tasks()
        self._has_open_groups = groups is not None
        fetching = shared_memory.fetch_files(request.address, plan.process, 2 + len(plan.bells))
        with fetching as handed, contextlib.ExitStack() as unless_made:
            connection, (region, budget, *eventfds) = handed
            self.memory = _native.Memory(region, budget, request.shape, plan.process)
            unless_made.callback(self.memory.close)
            if request.call_back is not None:
                connection.close()
                connection = supervisor.run(network.dial(*request.call_back))
            self._control = ControlConnection(connection)
            unless_made.callback(self._control.close)
            self.events = ProgramEvents(
                plan, request.identity, self.memory, self._control, self._report_if_idle
            )
            self.program: _native.Program | None = _native.Program(
                self.memory,
                dict(zip(plan.bells, eventfds, strict=True)),
                spec,
                request.first_execution,
                executor().lock,
                self.events,
            )
            unless_made.pop_all()

    def start(self, instance: object) -> None:
        assert self.program is not None
        program = self.events.finishers.program = self.program
        try:
            # First, since it is what may run out of descriptors.
            supervisor.spawn(self._follow_driver())
        except BaseException:
            # The program refers back to this object, and the garbage collector cannot see that.
            self.program = None
            raise
        running.programs[program] = self._identity
        executor().run(instance, program, self._on_program_end)

    def end(self) -> None:
        sessions.pop(self._session_id, None)
        self.events.hand_over_refs()
        self.events.finishers.program = None
        self.memory.close()
        self._control.close()

    async def _follow_driver(self) -> None:
        try:
            async for signal, process in self._control.signals():
                if signal is Signal.PROCESS_IS_GONE:
                    self.memory.mark_left([process])
                elif signal is Signal.RELEASE:
                    self._gone_with_driver = []
                    self._tasks.start(self._leave_when_empty_handed())
                else:
                    self._stop(is_orderly=signal is Signal.CLOSE)
            # The driver has left or died.
            self._stop(is_orderly=False)
            self.memory.mark_left(self._gone_with_driver)
        finally:
            await cancel_all(self._tasks)
            self.end()

    async def _leave_when_empty_handed(self) -> None:
        """The graph goes on, so the blocks of the arrays that a replica keeps stay leased."""
        self._end_program()
        pause = _FIRST_PAUSE_SECONDS
        while self.program is not None or self.memory.holds_blocks:
            await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
        self.memory.leave()
        self._control.finish_sending()

    def _end_program(self) -> None:
        if (program := self.program) is not None:
            program.stop()
        self.events.finishers.close()

    def _stop(self, is_orderly: bool) -> None:
        if self._is_closing:
            return
        self._is_closing = True
        self.memory.leave()
        self._end_program()
        if self.groups is not None:
            self.groups.close(is_orderly, self._on_groups_closed)
        self._report_if_idle()

    def _on_groups_closed(self) -> None:
        self._has_open_groups = False
        self._report_if_idle()

    def _on_program_end(self, crash: BaseException | None) -> None:
        assert self.program is not None
        del running.programs[self.program]
        self.program = None
        if crash is not None:
            self.events.crash(f"the engine failed: {crash!r}")
        self._report_if_idle()

    def _report_if_idle(self) -> None:
        program = self.program
        is_running = self.events.finishers.is_running or (program and program.is_in_method)
        if self._is_closing and not self._has_open_groups and not is_running:
            self._control.send(Signal.IDLE)
