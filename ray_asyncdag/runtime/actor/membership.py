"""An actor's life in one graph. The public functions are what the driver calls through Ray."""

import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ray_asyncdag import _native
from ray_asyncdag._ray import this_actor
from ray_asyncdag.channels import codec, network, shared_memory
from ray_asyncdag.channels.devices import own_gpu
from ray_asyncdag.compiler.plan import DRIVER, Step
from ray_asyncdag.compiler.tensor_plan import Site
from ray_asyncdag.runtime import encryption, forking
from ray_asyncdag.runtime.actor import profilers
from ray_asyncdag.runtime.actor.events import HeldRefs, ProgramEvents
from ray_asyncdag.runtime.actor.loop_host import LoopHost
from ray_asyncdag.runtime.actor.lowering import lower
from ray_asyncdag.runtime.actor.share import Share
from ray_asyncdag.runtime.actor.thread_host import ThreadHost
from ray_asyncdag.runtime.background import supervisor
from ray_asyncdag.runtime.link import Link, Signal
from ray_asyncdag.runtime.specs import ProgramSpec, Shape

if TYPE_CHECKING:
    from ray_asyncdag.runtime.actor.device_groups import DeviceGroups

_memberships: dict[str, "_Membership"] = {}


@dataclass(frozen=True)
class Invitation:
    session_id: str
    address: shared_memory.Address
    shape: Shape
    first_execution: int
    stops_on_error: bool
    compiling_seat: int | None
    # For an actor on another host than the driver's: where to call it, and under which name.
    call_back: tuple[network.Endpoint, int, network.Terms] | None


@functools.cache
def host() -> ThreadHost | LoopHost:
    return LoopHost() if this_actor.is_async() else ThreadHost()


def survey(instance: object, wants_gpu: bool) -> Site:
    return Site(shared_memory.host_key(), *(own_gpu.survey() if wants_gpu else ()))


def join(instance: object, invitation: Invitation, share: Share) -> dict[int, Any]:
    """Returns the offers of the CUDA IPC groups that this actor leads."""
    codec.set_up()
    forking.guard()
    profilers.check()
    if share.seat != invitation.compiling_seat:
        host().learn_from_plain_call()
    with contextlib.ExitStack() as unless_joined:
        groups, offers, steps = None, {}, None
        if share.tensors is not None:
            from ray_asyncdag.runtime.actor import device_groups, tensor_steps

            groups = device_groups.DeviceGroups(share.tensors, share.seat, share.name)
            unless_joined.callback(groups.close, False, lambda: None)
            offers = groups.offer_trials()
            steps = tensor_steps.TensorSteps(
                share.tensors, groups.transports, host().can_suspend, host().lock is not None
            )

        def function_for(step: Step) -> Callable[..., Any]:
            if step.action is not None and steps is not None:
                return steps.function_for(step)
            return host().method(instance, step.method)

        spec = lower(share, function_for, invitation.stops_on_error)
        membership = _memberships[invitation.session_id] = _Membership(
            invitation, share, spec, groups
        )
        unless_joined.callback(membership.end)
        if steps is not None:
            steps.memory = membership.memory
        membership.start(instance)
        unless_joined.pop_all()
    return offers


def _groups_of(session_id: str) -> "DeviceGroups":
    if (membership := _memberships.get(session_id)) is None or membership.groups is None:
        raise ConnectionError("The graph ended while its groups formed.")
    return membership.groups


def run_trials(instance: object, session_id: str, offers: dict[int, Any]) -> list[Any]:
    return _groups_of(session_id).run_trials(offers)


def make_offers(instance: object, session_id: str) -> dict[int, Any]:
    return _groups_of(session_id).make_offers()


def open_groups(instance: object, session_id: str, offers: dict[int, Any]) -> None:
    _groups_of(session_id).open(offers, _memberships[session_id].events.crash)


def activity(instance: object, session_id: str) -> tuple[int, int, int] | None:
    membership = _memberships.get(session_id)
    return membership.activity() if membership else None


def _program_of(session_id: str) -> _native.Program | None:
    membership = _memberships.get(session_id)
    return membership.program if membership else None


def counts(instance: object, session_id: str) -> tuple[Any, Any] | None:
    program = _program_of(session_id)
    return program.counts() if program else None


def start_recording(instance: object, session_id: str, spans: int) -> None:
    if program := _program_of(session_id):
        program.start_recording(spans)


def stop_recording(instance: object, session_id: str) -> tuple[bytes, int]:
    program = _program_of(session_id)
    return program.stop_recording() if program else (b"", 0)


def clock(instance: object) -> int:
    return time.monotonic_ns()


def last_words(instance: object, session_id: str) -> str:
    membership = _memberships.get(session_id)
    return membership.events.last_words if membership else ""


def surrender_refs(instance: object, session_id: str) -> list[HeldRefs]:
    """Returning refs from a Ray call is what makes the driver a borrower that their owners know."""
    membership = _memberships.get(session_id)
    return membership.events.surrender_refs() if membership else []


def borrow_refs(instance: object, refs: list[Any]) -> None:
    """Ray reports which of a call's refs the actor still holds when that call ends."""


def release_lock(instance: object) -> None:
    if lock := host().lock:
        lock.release()


def ping(instance: object) -> None:
    """Fails with Ray's own account of the cause if the actor is dead."""


class _Membership:
    def __init__(
        self, invitation: Invitation, share: Share, spec: ProgramSpec, groups: "DeviceGroups | None"
    ) -> None:
        self.groups = groups
        self._session_id = invitation.session_id
        self._seat = share.seat
        # On its own host, the driver also runs the gateway, which has the last seat.
        self._drivers_seats = [] if invitation.call_back else [DRIVER, invitation.shape.seats - 1]
        self._is_closing = False
        self._has_open_groups = groups is not None
        seats = share.bells
        with shared_memory.visit(invitation.address, share.seat, 2 + len(seats)) as handed:
            connection, (region, budget, *eventfds) = handed
            self.memory = _native.Memory(region, budget, invitation.shape, share.seat)
            if invitation.call_back is not None:
                connection.close()
                connection = supervisor.run(network.dial(*invitation.call_back, encryption.wrap))
            self._link = Link(connection)
            self.events = ProgramEvents(share, self.memory, self._link, self._report_if_idle)
            self.program: _native.Program | None = _native.Program(
                self.memory,
                dict(zip(seats, eventfds, strict=True)),
                spec,
                invitation.first_execution,
                host().lock,
                host().can_suspend,
                self.events,
            )

    def activity(self) -> tuple[int, int, int]:
        execution, step, activity = self.memory.activity_of(self._seat)
        return execution, step, activity.value

    def start(self, instance: object) -> None:
        assert self.program is not None
        program = self.events.finishers.program = self.program
        # First, since it is what may run out of descriptors.
        supervisor.spawn(self._follow_driver())
        host().run(instance, program, self._on_program_end)

    def end(self) -> None:
        _memberships.pop(self._session_id, None)
        self.events.surrender_refs()
        self.events.finishers.program = None
        self.memory.close()
        self._link.close()

    async def _follow_driver(self) -> None:
        try:
            async for signal, seat in self._link.signals():
                if signal is Signal.SEAT_IS_GONE:
                    self.memory.mark_left([seat])
                else:
                    self._stop(is_orderly=signal is Signal.CLOSE)
            # The driver has left or died.
            self._stop(is_orderly=False)
            self.memory.mark_left(self._drivers_seats)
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
            self._link.send(Signal.IDLE)
