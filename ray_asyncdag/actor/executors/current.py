"""An actor has one executor for all its graphs."""

from ray_asyncdag._ray import this_actor
from ray_asyncdag.actor.executors.loop import LoopExecutor
from ray_asyncdag.actor.executors.thread import ThreadExecutor

# Calls of a threaded actor may race to make it, and all then take the first.
_made: list[ThreadExecutor | LoopExecutor] = []


def executor() -> ThreadExecutor | LoopExecutor:
    if not _made:
        _made.append(LoopExecutor() if this_actor.is_async() else ThreadExecutor())
    return _made[0]
