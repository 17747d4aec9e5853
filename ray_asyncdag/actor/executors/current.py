"""An actor has one executor for all its graphs."""

import functools

from ray_asyncdag._ray import this_actor
from ray_asyncdag.actor.executors.loop import LoopExecutor
from ray_asyncdag.actor.executors.thread import ThreadExecutor


@functools.cache
def executor() -> ThreadExecutor | LoopExecutor:
    return LoopExecutor() if this_actor.is_async() else ThreadExecutor()
