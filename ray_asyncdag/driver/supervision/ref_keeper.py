"""Keeps the ObjectRefs and ActorHandles inside messages alive until their readers hold them.

Ray learns of a borrower only through the arguments and results of its own calls. So the driver
collects each message's refs from the writer, and once the message has been read it passes them to
each reader in an empty call. All of this happens on the supervisor, off the hot path, and in
batches, since one such call costs as much as twenty executions.
"""

import asyncio
import functools
import time
from collections import defaultdict
from typing import Any

from ray.exceptions import ActorDiedError, RayError

from ray_asyncdag._ray import actors
from ray_asyncdag.actor import calls
from ray_asyncdag.base.background import Tasks, cancel_all, logger
from ray_asyncdag.compiler.plan import DRIVER
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.driver.session.session import Session
from ray_asyncdag.driver.supervision.unread_refs import UnreadRefs
from ray_asyncdag.protocol.control import HeldRefs

_CLOSING_SECONDS = 2
_BATCH_SECONDS = 0.025


class RefKeeper:
    """Serves one session."""

    def __init__(self, graph: LiveGraph, session: Session, has_own: asyncio.Event) -> None:
        """`has_own` is set when the driver has put refs in a message."""
        self._graph, self._session, self._has_own = graph, session, has_own
        self._tasks = Tasks()
        self._next_batch: dict[int, float] = defaultdict(float)
        self._collecting: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._unread = UnreadRefs(graph.driver, session)
        self._watching: asyncio.Task[None] | None = None
        self._following = asyncio.create_task(self._follow_driver())

    def collect_from(self, actor: int) -> None:
        if address := self._session.address_of(actor):
            self._tasks.start(self._collect(actor, *address))

    async def close(self) -> None:
        await cancel_all([self._following])
        self._pass_on_own()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while self._tasks and (left := deadline - time.monotonic()) > 0:
            await asyncio.wait(self._tasks, timeout=left)
        await cancel_all(self._tasks)

    async def _until_next_batch(self, writer: int) -> None:
        await asyncio.sleep(self._next_batch[writer] - time.monotonic())
        self._next_batch[writer] = time.monotonic() + _BATCH_SECONDS

    async def _follow_driver(self) -> None:
        while True:
            await self._has_own.wait()
            await self._until_next_batch(DRIVER)
            self._has_own.clear()
            self._pass_on_own()

    def _pass_on_own(self) -> None:
        own = self._graph.events.held_refs
        self._pass_on(DRIVER, [own.popleft() for _ in range(len(own))])

    async def _collect(self, process: int, handle: actors.Handle, session_id: str) -> None:
        """The actor does not say again that it has refs, so this tries until it gets them."""
        held = None
        # One call at a time keeps the actor's messages in order.
        async with self._collecting[process]:
            while held is None:
                await self._until_next_batch(process)
                try:
                    held = await actors.call_at_once(handle, calls.hand_over_refs, session_id)
                except ActorDiedError:
                    # That is noticed and reported elsewhere.
                    return
                except RayError as error:
                    logger.debug("Collecting refs from %s failed: %s", handle, error)
            self._pass_on(process, held)

    def _pass_on(self, writer: int, held: list[HeldRefs]) -> None:
        self._unread.add(writer, held)
        if held:
            self._lend_what_was_read()
        if self._unread and (self._watching is None or self._watching.done()):
            self._watching = self._tasks.start(self._watch_unread())

    async def _watch_unread(self) -> None:
        while self._unread:
            await asyncio.sleep(_BATCH_SECONDS)
            self._lend_what_was_read()

    def _lend_what_was_read(self) -> None:
        readers_of = functools.cache(self._readers_of)
        finished = self._unread.take_finished()
        for execution, edge, refs in finished:
            if DRIVER in readers_of(edge):
                # The driver decodes a result only when its user asks for it.
                self._graph.driver.keep_with(execution, refs)
        for_actors: dict[int, set[Any]] = defaultdict(set)
        for _, edge, refs in finished + self._unread.take_read_items():
            for process in readers_of(edge) - {DRIVER}:
                for_actors[process].update(refs)
        if for_actors:
            self._tasks.start(self._lend(for_actors))

    async def _lend(self, for_actors: dict[int, set[Any]]) -> None:
        lending = [
            actors.call_at_once(address[0], calls.borrow_refs, list(refs))
            for process, refs in for_actors.items()
            if (address := self._session.address_of(process))
        ]
        await asyncio.gather(*lending, return_exceptions=True)

    def _readers_of(self, edge: int) -> set[int]:
        """A router passes the message on, to any replica or to all the readers of a `when`."""
        session, found = self._session, set[int]()
        for reader in session.plan.edges[edge].readers:
            if group := session.stages.get(reader):
                found.update(group.attachments)
            elif reader in session.plan.routers:
                found.update(*(self._readers_of(e.id) for e in session.topology.outputs[reader]))
            else:
                found.add(reader)
        return found
