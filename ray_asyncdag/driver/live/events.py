"""The slow paths that the native driver calls back into.

The garbage collector cannot see through native objects, so nothing here may lead back to them
once the graph has ended.
"""

import functools
from collections import deque

from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.base.background import Notifier, logger
from ray_asyncdag.compiler.plan import Plan
from ray_asyncdag.driver.live import selecting
from ray_asyncdag.errors import GraphDeadlockError
from ray_asyncdag.protocol import failures
from ray_asyncdag.protocol.control import HeldRefs


class DriverEvents:
    def __init__(self, graph_id: str, plan: Plan, runs_on_own_actor: bool) -> None:
        self._graph_id = graph_id
        self.select = functools.partial(selecting.select, plan.signature)
        # A restart may number the steps anew, but only in a graph that has no stage.
        self._stages = {step.id: plan.name_of(step.id) for step in plan.routers.values()}
        self._runs_on_own_actor = runs_on_own_actor
        self.held_refs: deque[HeldRefs] = deque()
        self.new_refs = Notifier()

    def blocks_own_graph(self) -> bool:
        return self._runs_on_own_actor and executor().blocks_graph_calls()

    def before_blocking(self) -> None:
        if self.blocks_own_graph():
            raise GraphDeadlockError(
                "This wait would deadlock: the graph calls a method of this very actor, which "
                "cannot start until the method that is waiting returns. Keep the ref and get it "
                "in a later call, or await it in an async actor."
            )

    def describe_loss(self, step: int, has_replica_died: bool) -> Exception:
        return failures.of_loss(self._stages[step], has_replica_died)

    def log_unretrieved(self, execution: int, report: failures.Report | Exception) -> None:
        method, text, *_ = ("A stage", str(report)) if isinstance(report, Exception) else report
        logger.error(
            "%s raised in execution %d of graph %s, and the exception was never retrieved:\n%s",
            method,
            execution,
            self._graph_id,
            text,
        )
