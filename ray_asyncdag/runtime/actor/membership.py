"""An actor's life in one graph. The public functions are what the driver calls through Ray."""

import functools
from dataclasses import dataclass
from typing import Any

import ray

from ray_asyncdag import _native
from ray_asyncdag._ray import this_actor
from ray_asyncdag.channels import codec, shared_memory
from ray_asyncdag.compiler.plan import DRIVER
from ray_asyncdag.runtime import forking
from ray_asyncdag.runtime.actor.events import HeldRefs, ProgramEvents
from ray_asyncdag.runtime.actor.loop_host import LoopHost
from ray_asyncdag.runtime.actor.lowering import lower
from ray_asyncdag.runtime.actor.share import Share
from ray_asyncdag.runtime.actor.thread_host import ThreadHost
from ray_asyncdag.runtime.background import logger, supervisor
from ray_asyncdag.runtime.link import Link, Signal
from ray_asyncdag.runtime.specs import Shape

_memberships: dict[str, "_Membership"] = {}


@dataclass(frozen=True)
class Invitation:
    session_id: str
    address: shared_memory.Address
    shape: Shape
    first_execution: int
    stops_on_error: bool


@functools.cache
def host() -> ThreadHost | LoopHost:
    return LoopHost() if this_actor.is_async() else ThreadHost()


def join(instance: object, invitation: Invitation, share: Share) -> None:
    host().learn_from_plain_call()
    _join(instance, invitation, share)


def join_own_graph(invitation: Invitation, share: Share) -> None:
    """For the actor that is compiling, which is too busy to take a call."""
    # Like any other actor, it gets its own copy of the constants.
    _join(this_actor.instance(), invitation, ray.get(ray.put(share)))


def _join(instance: object, invitation: Invitation, share: Share) -> None:
    codec.set_up()
    forking.guard()
    spec = lower(share, functools.partial(host().method, instance), invitation.stops_on_error)
    seats = share.seats_to_ring()
    try:
        with shared_memory.visit(invitation.address, share.seat, 2 + len(seats)) as handed:
            connection, (region, budget, *eventfds) = handed
            memory = _native.Memory(region, budget, invitation.shape, share.seat)
            link = Link(connection)
            events = ProgramEvents(share, memory, link)
            program = _native.Program(
                memory,
                dict(zip(seats, eventfds, strict=True)),
                spec,
                invitation.first_execution,
                host().lock,
                host().can_suspend,
                events,
            )
    except ConnectionRefusedError:
        raise RuntimeError(
            f"{share.name} cannot share memory with the process that compiles the graph. "
            "Place the graph's actors on that process's host, and in its container."
        ) from None
    membership = _memberships[invitation.session_id] = _Membership(memory, link, events, program)
    supervisor.spawn(membership.follow_driver(invitation.session_id))
    host().run(instance, program, membership.on_program_end)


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
        self, memory: _native.Memory, link: Link, events: ProgramEvents, program: _native.Program
    ) -> None:
        self.events = events
        self._memory = memory
        self._link = link
        self._program: _native.Program | None = program
        self._is_closing = False

    async def follow_driver(self, session_id: str) -> None:
        try:
            async for _close in self._link.signals():
                self._stop()
            # The driver has left or died.
            self._stop()
            self._memory.mark_left([DRIVER])
        finally:
            del _memberships[session_id]
            self.events.surrender_refs()
            self._memory.close()
            self._link.close()

    def _stop(self) -> None:
        self._is_closing = True
        self._memory.leave()
        program = self._program
        if program is not None:
            program.interrupt()
        if program is None or not program.is_in_method:
            self._link.send(Signal.IDLE)

    def on_program_end(self, crash: BaseException | None) -> None:
        self._program = None
        if self._is_closing:
            self._link.send(Signal.IDLE)
        elif crash is not None:
            logger.error("This actor can no longer run its graph.", exc_info=crash)
            self._link.send(Signal.CRASHED)
