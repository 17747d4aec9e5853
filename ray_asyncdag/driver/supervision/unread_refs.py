"""The refs inside messages that a reader may have yet to decode."""

import functools
import math
from collections import defaultdict, deque
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag.compiler.plan import Edge
from ray_asyncdag.driver.session.session import Session
from ray_asyncdag.protocol.control import HeldRefs


class UnreadRefs:
    """A message has been read once its execution has finished.

    A stream may never finish. But items are read in order and credit limits how many are unread,
    so an item has also been read once its writer has sent enough later ones.
    """

    def __init__(self, driver: _native.Driver, session: Session) -> None:
        self._driver = driver
        # The session's plan is final only once it has opened.
        self._most_unread = functools.cache(
            lambda edge: _most_unread(session, session.plan.edges[edge])
        )
        # By execution, and then by writer and edge. The oldest message comes first.
        self._refs: dict[int, dict[tuple[int, int], deque[list[Any]]]] = {}

    def __bool__(self) -> bool:
        return bool(self._refs)

    def add(self, writer: int, held: list[HeldRefs]) -> None:
        """Give each writer's messages in the order in which it sent them."""
        for execution, edge, refs in held:
            self._refs.setdefault(execution, defaultdict(deque))[writer, edge].append(refs)

    def take_finished(self) -> list[HeldRefs]:
        self._driver.drain()
        return [
            (execution, edge, refs)
            for execution in list(filter(self._driver.is_finished, self._refs))
            for (_, edge), messages in self._refs.pop(execution).items()
            for refs in messages
        ]

    def take_read_items(self) -> list[HeldRefs]:
        read = []
        for execution in filter(self._driver.has_decoded_taken_items, self._refs):
            for (_, edge), messages in self._refs[execution].items():
                # A reader takes an item just before it decodes it, so one more has to stay.
                while len(messages) > self._most_unread(edge) + 1:
                    read.append((execution, edge, messages.popleft()))
        return read


def _most_unread(session: Session, edge: Edge) -> float:
    """How many of the latest items on the edge some reader may have yet to take."""
    plan = session.plan

    def before(reader: int | None) -> float:
        step = None if reader is None else plan.steps[reader]
        if step and step.streaming and step.streaming.reads_ahead:
            return math.inf
        if step and step.stage:
            # They wait in the router, in the replica, and for an answer that rules out a retry.
            return 3 * _native.CREDIT
        if step and step.is_choice:
            outputs = (e for e in session.topology.outputs[step.process] if e.reading_steps)
            return _native.CREDIT + max((_most_unread(session, e) for e in outputs), default=0)
        return _native.CREDIT

    # A replica's items first wait in its router.
    writer = plan.routers.get(edge.writer)
    in_router = _native.CREDIT if writer and writer.stage else 0
    return in_router + max(map(before, edge.reading_steps), default=math.inf)
