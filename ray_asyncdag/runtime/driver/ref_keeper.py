"""Keeps the ObjectRefs and ActorHandles inside messages alive until their readers hold them.

Ray learns of a borrower only through the arguments and results of its own calls. So the driver
collects each message's refs from the writer, and once the execution has run it passes them to
each reader in an empty call. All of this happens on the supervisor, off the hot path, and in
batches, since one such call costs as much as twenty executions.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Coroutine
from typing import Any

from ray.exceptions import ActorDiedError, RayError

from ray_asyncdag import _native
from ray_asyncdag._ray import actors
from ray_asyncdag.compiler.plan import DRIVER, Plan
from ray_asyncdag.runtime.actor import membership
from ray_asyncdag.runtime.actor.events import HeldRefs
from ray_asyncdag.runtime.background import call_on, cancel_all, logger
from ray_asyncdag.runtime.driver.listener import Listener

_CLOSING_SECONDS = 2
_BATCH_SECONDS = 0.025


class RefKeeper:
    def __init__(
        self,
        plan: Plan,
        handles: dict[int, actors.Handle],
        driver: _native.Driver,
        listener: Listener,
        own: deque[HeldRefs],
    ) -> None:
        """The driver adds the refs in its own messages to `own`."""
        self.plan = plan
        self._handles = handles
        self._driver = driver
        self._listener = listener
        self._tasks: set[asyncio.Task[None]] = set()
        self._own = own
        self._is_own_due = False
        self._next_batch: dict[int, float] = defaultdict(float)

    def note_own(self) -> None:
        """Any thread may call this."""
        if not self._is_own_due:
            call_on(self._listener.loop, self._make_own_due)

    def _make_own_due(self) -> None:
        """On the loop, where no Ctrl-C can come between the flag and the task."""
        if not self._is_own_due:
            self._is_own_due = True
            self._start(self._pass_on_own())

    def collect_from(self, seat: int, session_id: str) -> None:
        self._start(self._collect(seat, session_id))

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSING_SECONDS)
        await cancel_all(self._tasks)

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _until_next_batch(self, writer: int) -> None:
        await asyncio.sleep(self._next_batch[writer] - time.monotonic())
        self._next_batch[writer] = time.monotonic() + _BATCH_SECONDS

    async def _pass_on_own(self) -> None:
        try:
            await self._until_next_batch(DRIVER)
        finally:
            self._is_own_due = False
        if held := [self._own.popleft() for _ in range(len(self._own))]:
            await self._pass_on(held)

    async def _collect(self, seat: int, session_id: str) -> None:
        """The actor does not say again that it has refs, so this tries until it gets them."""
        handle, held = self._handles[seat], None
        while held is None:
            await self._until_next_batch(seat)
            try:
                held = await actors.call_at_once(handle, membership.surrender_refs, session_id)
            except ActorDiedError:
                # That is noticed and reported elsewhere.
                return
            except RayError as error:
                logger.debug("Collecting refs from %s failed: %s", handle, error)
        if held:
            await self._pass_on(held)

    async def _pass_on(self, held: list[HeldRefs]) -> None:
        last = max(execution for execution, _, _ in held)
        await self._listener.until(lambda: self._driver.retired > last)
        for_actors: dict[int, set[Any]] = defaultdict(set)
        for execution, edge, refs in held:
            for seat in self.plan.edges[edge].readers:
                if seat == DRIVER:
                    self._driver.keep_with(execution, refs)
                else:
                    for_actors[seat].update(refs)
        calls = [
            actors.call_at_once(self._handles[seat], membership.borrow_refs, list(refs))
            for seat, refs in for_actors.items()
        ]
        await asyncio.gather(*calls, return_exceptions=True)
