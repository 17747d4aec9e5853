"""What a method gets for an argument that was bound as `iterate(stream)`."""

import asyncio
from typing import Any

from ray_asyncdag._native import Reason, Received, is_turn_over, start_turn
from ray_asyncdag.actor.finishers import Finishers
from ray_asyncdag.protocol import failures

# A method that always finds an item would never let the loop's other tasks run.
_ITEMS_BETWEEN_TURNS = 16


class ItemIterator:
    def __init__(self, finishers: Finishers, execution: int, step: int, input: int) -> None:
        self._finishers, self._changed, self._count = finishers, asyncio.Event(), 0
        self._place = execution, step, input, self._changed.set

    def __aiter__(self) -> "ItemIterator":
        return self

    async def __anext__(self) -> Any:
        self._count += 1
        if self._count % _ITEMS_BETWEEN_TURNS == 0 and is_turn_over():
            await asyncio.sleep(0)
            start_turn()
        while (program := self._finishers.program) is not None:
            item = program.next_item(*self._place)
            if item is None:
                raise StopAsyncIteration
            if isinstance(item, Received) and item.failure is not Reason.SKIPPED:
                return item.decode() if item.failure is None else _raise(item)
            if item is not False:
                break
            self._changed.clear()
            await self._changed.wait()
        raise asyncio.CancelledError


def _raise(end: Received) -> None:
    if end.failure is Reason.EXCEPTION:
        raise failures.as_error(end.decode())
    raise failures.of_loss("the stream's stage", end.failure is Reason.REPLICA_DIED)
