"""Keeps a stage's replicas attached to one of its nodes, through deaths, restarts and changes."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from ray.exceptions import ActorUnavailableError, RayError

from ray_asyncdag._ray import actors
from ray_asyncdag.base.background import Tasks, cancel_all, logger
from ray_asyncdag.compiler.stages import Replica, StageReplicas
from ray_asyncdag.driver.session.attachment import Attachment, StageNode
from ray_asyncdag.protocol.control import Signal
from ray_asyncdag.protocol.topology import MOST_REPLICAS

_RETRY_SECONDS = 0.1
_DRAIN_CHECK_SECONDS = 0.005
# The ObjectRefs in a replica's last messages are passed on within this time.
_REFS_SECONDS = 0.1
# After `exit_actor` a process lives on for a moment, and may still read its arrays.
_EXIT_SECONDS = 1.0


@dataclass
class _Member:
    task: "asyncio.Task[None] | None" = None
    attachment: Attachment | None = None
    is_removed: bool = False
    # It is set once the replica takes calls, or has failed to join with `error`.
    has_joined: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None


class ReplicaGroup:
    """Everything here runs on the supervisor."""

    def __init__(
        self, node: StageNode, stage: StageReplicas, on_crash: Callable[[Attachment], None]
    ) -> None:
        self.node = node
        # By slot. They include those that are joining, and those that have not let go of theirs.
        self.attachments: dict[int, Attachment] = {}
        self._stage, self._on_crash = stage, on_crash
        self._members: dict[Replica, _Member] = {}
        self._tasks = Tasks()

    async def start(self, waits_for_replicas: bool) -> None:
        self._stage.groups.add(self)
        members = list(map(self._admit, self._stage.replicas))
        await self._tell_router()
        for member in members if waits_for_replicas else ():
            await _until_joined(member)

    def add(self, replica: Replica) -> "asyncio.Task[None]":
        member = self._admit(replica)
        self._tasks.start(self._tell_router())
        return asyncio.create_task(_until_joined(member))

    def remove(self, replica: Replica) -> "asyncio.Task[None] | None":
        """The task ends once the replica holds no execution."""
        if (member := self._members.pop(replica, None)) is None:
            return None
        member.is_removed = True
        if member.attachment is not None and member.attachment.is_open:
            member.attachment.has_news.set()
        elif member.task is not None:
            member.task.cancel()
        self._tasks.start(self._tell_router())
        return member.task

    def look_for_silent_deaths(self) -> None:
        for slot, each in self.attachments.items():
            if (
                each.is_open
                and each.actors
                and actors.has_lost_its_process(each.actors.handles[slot])
            ):
                each.connections.give_up_on(slot)

    async def stop(self) -> None:
        """The session then stops and closes the attachments that are left."""
        self._stage.groups.discard(self)
        self._members.clear()
        while self._tasks:
            await cancel_all(self._tasks)
            await asyncio.sleep(0)

    def _admit(self, replica: Replica) -> _Member:
        member = self._members[replica] = _Member()
        member.task = self._tasks.start(self._keep(replica, member))
        member.task.add_done_callback(lambda _: member.has_joined.set())
        return member

    async def _tell_router(self) -> None:
        # If its host is lost, the graph ends anyway.
        with contextlib.suppress(RayError, ConnectionError):
            await self.node.call_router("expect_replicas", bool(self._members))

    async def _keep(self, replica: Replica, member: _Member) -> None:
        """Until the replica has been removed, or Ray says that it is dead for good."""
        try:
            while not member.is_removed:
                try:
                    await self._serve(replica, member)
                except (ActorUnavailableError, ConnectionError) as error:
                    if isinstance(error, ConnectionError) and not member.has_joined.is_set():
                        raise
                    await asyncio.sleep(_RETRY_SECONDS)
        except Exception as error:
            if member.has_joined.is_set():
                logger.warning("%s has left its stage: %s", replica.name, error)
            else:
                member.error = error
            if self._members.get(replica) is member:
                del self._members[replica]
                with contextlib.suppress(ValueError):
                    self._stage.replicas.remove(replica)
            await self._tell_router()

    async def _serve(self, replica: Replica, member: _Member) -> None:
        slots = self.node.topology.slots_of(self.node.step.process)
        if (slot := next((each for each in slots if each not in self.attachments), None)) is None:
            raise ValueError(
                f"A stage has room for {MOST_REPLICAS} replicas, and that includes removed ones "
                "that still hold its arrays. Remove some, or end their actors."
            )
        each = member.attachment = self.attachments[slot] = Attachment(self.node, slot, replica)
        try:
            await each.open(replica)
            member.has_joined.set()
            while not each.faults and not member.is_removed:
                await each.has_news.wait()
                each.has_news.clear()
            while not each.faults and await self.node.call_router("drain", slot):
                await asyncio.sleep(_DRAIN_CHECK_SECONDS)
        finally:
            member.attachment = None
            if each.faults.crashed:
                self._on_crash(each)
            elif self in self._stage.groups:
                self._tasks.start(self._detach(each))

    async def _detach(self, each: Attachment) -> None:
        was_open, has_died, each.is_open = each.is_open, bool(each.faults), False
        with contextlib.suppress(RayError, ConnectionError):
            if was_open and not has_died:
                await asyncio.sleep(_REFS_SECONDS)
            each.actors = None
            each.connections.send(Signal.RELEASE)
            await self.node.call_routers("drop_replica", each.slot, has_died)
            while was_open and each.is_near and not each.faults:
                await each.has_news.wait()
                each.has_news.clear()
            await each.connections.close()
            await asyncio.sleep(_EXIT_SECONDS if has_died else 0)
            await self.node.call_routers("free_slot", each.slot)
            del self.attachments[each.slot]


async def _until_joined(member: _Member) -> None:
    await member.has_joined.wait()
    if member.error is not None:
        raise member.error
