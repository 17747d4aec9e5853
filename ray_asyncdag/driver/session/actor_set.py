"""Calls the same function in several of a graph's actors."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray

from ray_asyncdag._ray import actors, cluster, this_actor
from ray_asyncdag.base.background import logger

_EXPLAIN_AFTER_SECONDS = 10.0


@dataclass(frozen=True)
class ActorSet:
    handles: dict[int, actors.Handle]
    names: Sequence[str] | Mapping[int, str]
    # Set if the graph is compiled by one of its own actors.
    own_process: int | None

    async def ask(
        self,
        function: Callable[..., Any],
        arguments: Mapping[int, tuple[Any, ...]],
        at_once: bool = False,
    ) -> dict[int, Any]:
        """Runs function(instance, *arguments[process]) in each actor, until the first error."""
        calls: dict[int, asyncio.Future[Any]] = {}
        try:
            for process, given in arguments.items():
                calls[process] = self._start(process, function, given, at_once)
            pending = set(calls.values())
            for timeout in (_EXPLAIN_AFTER_SECONDS, None):
                if not pending:
                    break
                done, pending = await asyncio.wait(
                    pending, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION
                )
                for call in done:
                    call.result()
                if pending and not at_once:
                    self._explain_waiting(
                        [process for process, call in calls.items() if call in pending]
                    )
            return {process: call.result() for process, call in calls.items()}
        finally:
            for call in calls.values():
                call.add_done_callback(lambda done: done.cancelled() or done.exception())

    def _start(
        self, process: int, function: Callable[..., Any], arguments: tuple[Any, ...], at_once: bool
    ) -> "asyncio.Future[Any]":
        if process != self.own_process:
            call = actors.call_at_once if at_once else actors.call_in_turn
            return asyncio.wrap_future(call(self.handles[process], function, *arguments).future())

        # It is too busy compiling to take a call. Like the others, it gets its own copies.
        def call_here() -> Any:
            return function(this_actor.instance(), *ray.get(ray.put(arguments)))

        return asyncio.ensure_future(asyncio.to_thread(call_here))

    def _explain_waiting(self, processes: list[int]) -> None:
        """It does not raise, since nodes may yet join, as they could for Ray's own compile."""
        reasons = []
        for process in processes:
            needs = cluster.resources_awaited(actors.actor_id(self.handles[process]))
            if needs is None:
                reasons.append(f"{self.names[process]} is still in __init__ or an earlier call")
                continue
            free = {name: ray.available_resources().get(name, 0) for name in needs}
            reasons.append(
                f"{self.names[process]} is not placed: it needs {needs}, and {free} is free"
            )
        logger.warning("Compiling is waiting: %s.", "; ".join(reasons))
