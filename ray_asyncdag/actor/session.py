"""An actor's life in one session, from joining it until the driver has left."""

from typing import TYPE_CHECKING

from ray_asyncdag import _native
from ray_asyncdag.actor.events import ProgramEvents
from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.base.background import supervisor
from ray_asyncdag.compiler.plan import DRIVER
from ray_asyncdag.protocol.actor_plan import ActorPlan, JoinRequest
from ray_asyncdag.protocol.control import ControlConnection, Signal
from ray_asyncdag.protocol.topology import Spec
from ray_asyncdag.transport import network, shared_memory

if TYPE_CHECKING:
    from ray_asyncdag.actor.tensors.device_groups import DeviceGroups

sessions: dict[str, "ActorSession"] = {}


class ActorSession:
    def __init__(
        self, request: JoinRequest, plan: ActorPlan, spec: Spec, groups: "DeviceGroups | None"
    ) -> None:
        self.groups = groups
        self._session_id = request.session_id
        self.process = plan.process
        # On its own host, the driver also runs the gateway, which has the last number.
        gateway = request.shape["processes"] - 1
        self._gone_with_driver = [] if request.call_back else [DRIVER, gateway]
        self._is_closing = False
        self._has_open_groups = groups is not None
        with shared_memory.fetch_files(
            request.address, plan.process, 2 + len(plan.bells)
        ) as handed:
            connection, (region, budget, *eventfds) = handed
            self.memory = _native.Memory(region, budget, request.shape, plan.process)
            if request.call_back is not None:
                connection.close()
                connection = supervisor.run(network.dial(*request.call_back))
            self._control = ControlConnection(connection)
            self.events = ProgramEvents(plan, self.memory, self._control, self._report_if_idle)
            self.program: _native.Program | None = _native.Program(
                self.memory,
                dict(zip(plan.bells, eventfds, strict=True)),
                spec,
                request.first_execution,
                executor().lock,
                executor().can_suspend,
                self.events,
            )

    def start(self, instance: object) -> None:
        assert self.program is not None
        program = self.events.finishers.program = self.program
        # First, since it is what may run out of descriptors.
        supervisor.spawn(self._follow_driver())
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
                else:
                    self._stop(is_orderly=signal is Signal.CLOSE)
            # The driver has left or died.
            self._stop(is_orderly=False)
            self.memory.mark_left(self._gone_with_driver)
        finally:
            self.end()

    def _stop(self, is_orderly: bool) -> None:
        if self._is_closing:
            return
        self._is_closing = True
        self.memory.leave()
        if (program := self.program) is not None:
            program.interrupt()
        self.events.finishers.close()
        if self.groups is not None:
            self.groups.close(is_orderly, self._on_groups_closed)
        self._report_if_idle()

    def _on_groups_closed(self) -> None:
        self._has_open_groups = False
        self._report_if_idle()

    def _on_program_end(self, crash: BaseException | None) -> None:
        self.program = None
        if crash is not None:
            self.events.crash(f"the engine failed: {crash!r}")
        self._report_if_idle()

    def _report_if_idle(self) -> None:
        program = self.program
        is_running = self.events.finishers.is_running or (program and program.is_in_method)
        if self._is_closing and not self._has_open_groups and not is_running:
            self._control.send(Signal.IDLE)
