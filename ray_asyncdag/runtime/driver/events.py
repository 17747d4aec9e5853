"""The slow paths that the native driver calls back into.

The garbage collector cannot see through native objects, so nothing here may lead back to them
once the graph has ended.
"""

import functools
from collections import deque
from collections.abc import Callable

from ray_asyncdag.compiler.plan import Signature
from ray_asyncdag.errors import GraphDeadlockError
from ray_asyncdag.runtime import failures
from ray_asyncdag.runtime.actor import membership
from ray_asyncdag.runtime.actor.events import HeldRefs
from ray_asyncdag.runtime.background import logger
from ray_asyncdag.runtime.driver import selecting


class DriverEvents:
    def __init__(self, graph_id: str, signature: Signature, runs_on_own_actor: bool) -> None:
        self._graph_id = graph_id
        self.select = functools.partial(selecting.select, signature)
        self._runs_on_own_actor = runs_on_own_actor
        self.held_refs: deque[HeldRefs] = deque()
        self.on_refs: Callable[[], None] = lambda: None

    def blocks_own_graph(self) -> bool:
        return self._runs_on_own_actor and membership.host().blocks_graph_calls()

    def before_blocking(self) -> None:
        if self.blocks_own_graph():
            raise GraphDeadlockError(
                "This wait would deadlock: the graph calls a method of this very actor, which "
                "cannot start until the method that is waiting returns. Keep the ref and get it "
                "in a later call, or await it in an async actor."
            )

    def log_unretrieved(self, execution: int, report: failures.Report) -> None:
        method, text, *_ = report
        logger.error(
            "%s raised in execution %d of graph %s, and the exception was never retrieved:\n%s",
            method,
            execution,
            self._graph_id,
            text,
        )
