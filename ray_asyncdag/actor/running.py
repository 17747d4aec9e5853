"""Tells a method which execution it is running for. Calls that do not ask pay nothing."""

import contextvars

from ray_asyncdag._native import Program
from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.base.identity import ExecutionId, Identity

programs: dict[Program, Identity] = {}
# Set for a call that runs as a task, on another thread or deferred.
handed_over = contextvars.ContextVar[tuple[Identity, list[int]] | None]("execution", default=None)


def find() -> tuple[Identity, list[int]] | None:
    if programs and executor().is_own_thread():
        for program, identity in list(programs.items()):
            if program.is_in_method:
                return identity, program.running_executions()
    return handed_over.get()


def current_execution() -> ExecutionId | None:
    """The execution that the calling method runs for, or None outside any, as in a plain call."""
    if (found := find()) is None:
        return None
    identity, indexes = found
    return ExecutionId(identity.id, identity.name, tuple(indexes))
