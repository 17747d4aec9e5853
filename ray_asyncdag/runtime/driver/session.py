"""One set of shared memory and links to a graph's actors, from joining to leaving.

A graph has one session, or with `restart=True` a new one after each death. Everything here runs
on the supervisor.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag.channels import pinning, shared_memory
from ray_asyncdag.compiler.plan import DRIVER, Plan
from ray_asyncdag.runtime.actor import membership
from ray_asyncdag.runtime.actor.share import Share
from ray_asyncdag.runtime.background import cancel_all, logger
from ray_asyncdag.runtime.driver.roster import Roster
from ray_asyncdag.runtime.link import Link, Signal
from ray_asyncdag.runtime.specs import Shape

_GOODBYE_SECONDS = 1.0
_DEADLINE_CHECK_SECONDS = 0.05


@dataclass(frozen=True)
class Blueprint:
    """What stays the same from one session to the next."""

    plan: Plan
    shares: dict[int, Share]
    roster: Roster
    shape: Shape
    stops_on_error: bool


class Session:
    def __init__(
        self, blueprint: Blueprint, on_signal: Callable[["Session", int, Signal | None], None]
    ) -> None:
        """`on_signal` gets None when an actor's link has closed."""
        self.id = uuid.uuid4().hex
        self.memory: _native.Memory | None = None
        self._blueprint = blueprint
        self._on_signal = on_signal
        self._links: dict[int, Link] = {}
        self._readers: dict[int, asyncio.Task[None]] = {}
        self._is_idle: dict[int, asyncio.Event] = {}

    async def open(self, driver: _native.Driver, eventfd: int, budget_file: int) -> None:
        """Call close() afterwards, whether or not this succeeds."""
        blueprint = self._blueprint
        with contextlib.ExitStack() as files:
            region = files.enter_context(shared_memory.new_region()).fileno()
            self.memory = _native.Memory(region, budget_file, blueprint.shape, DRIVER)
            eventfds = {DRIVER: eventfd}
            for seat in blueprint.shares:
                eventfds[seat] = files.enter_context(shared_memory.new_eventfd()).fileno()

            def descriptors_for(seat: int) -> list[int]:
                seats = blueprint.shares[seat].seats_to_ring()
                return [region, budget_file, *(eventfds[seat] for seat in seats)]

            handover = shared_memory.Handover(descriptors_for)
            invitation = membership.Invitation(
                self.id,
                handover.address,
                blueprint.shape,
                driver.submitted,
                blueprint.stops_on_error,
                blueprint.roster.own_seat,
            )
            serving = asyncio.create_task(handover.serve())
            try:
                joins = {seat: (invitation, share) for seat, share in blueprint.shares.items()}
                offers = await blueprint.roster.ask(membership.join, joins)
            finally:
                await cancel_all([serving])
                handover.close()
                for seat, connection in handover.connections.items():
                    self._links[seat] = Link(connection)
                    self._is_idle[seat] = asyncio.Event()
                    self._readers[seat] = asyncio.create_task(self._read(seat))
            await self._open_groups(
                {id: offer for led in offers.values() for id, offer in led.items()}
            )
            driver.connect(self.memory, eventfds)

    async def _open_groups(self, offers: dict[int, Any]) -> None:
        """Only now that every actor is known to be alive."""
        arguments = {
            seat: (self.id, {group.id: offers[group.id] for group in share.tensors.groups})
            for seat, share in self._blueprint.shares.items()
            if share.tensors is not None
        }
        await self._blueprint.roster.ask(membership.open_groups, arguments, at_once=True)

    async def _read(self, seat: int) -> None:
        async for signal in self._links[seat].signals():
            if signal is Signal.IDLE:
                self._is_idle[seat].set()
            else:
                self._on_signal(self, seat, signal)
        self._is_idle[seat].set()
        self._on_signal(self, seat, None)

    def give_up_on(self, seat: int) -> None:
        """For an actor that has died although its link is still open."""
        self._is_idle[seat].set()
        self._readers[seat].cancel()

    async def stop_actors(self, deadline: Callable[[], float], is_orderly: bool) -> None:
        """Waits for running methods. The deadline may move while it does."""
        if self.memory is None:
            return
        self.memory.leave()
        for link in self._links.values():
            link.send(Signal.CLOSE if is_orderly else Signal.ABORT)
        for is_idle in self._is_idle.values():
            while not is_idle.is_set() and time.monotonic() < deadline():
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(is_idle.wait(), _DEADLINE_CHECK_SECONDS)
        plan = self._blueprint.plan
        places = [
            self.memory.activity_of(s) for s, idle in self._is_idle.items() if not idle.is_set()
        ]
        if running := [
            plan.name_of(s) for _, s, doing in places if doing is _native.Activity.RUNNING
        ]:
            logger.warning(
                "Teardown did not wait any longer for %s, still running. Pass kill_actors=True "
                "to end such actors, or raise RAY_CGRAPH_teardown_timeout.",
                ", ".join(running),
            )

    async def close(self) -> None:
        for link in self._links.values():
            link.finish_sending()
        if self._readers:
            await asyncio.wait(self._readers.values(), timeout=_GOODBYE_SECONDS)
        unresponsive = {seat for seat, reader in self._readers.items() if not reader.done()}
        await cancel_all(list(self._readers.values()))
        for link in self._links.values():
            link.close()
        memory, self.memory = self.memory, None
        if memory is not None:
            memory.leave()
            memory.mark_left([seat for seat in self._blueprint.shares if seat not in unresponsive])
            memory.refund_budget()
            memory.close()
            pinning.unpin_all(memory)
