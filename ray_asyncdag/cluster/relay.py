"""The actor that holds a RayActorScheduler's backlog, and makes each call once a slot is free."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayTaskError

from ray_asyncdag._ray import actors as ray_actors

ActorFn = Callable[..., Any]
Ref = Any


def call_checked(
    actor_fn: ActorFn, actor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Ref:
    ref = actor_fn(actor, *args, **kwargs)
    if not isinstance(ref, ray.ObjectRef):
        raise TypeError(
            f"actor_fn must return one ObjectRef, not {type(ref).__name__}. "
            "Write it like `lambda actor, x: actor.method.remote(x)`."
        )
    return ref


def has_living_peer(actors: Sequence[Any], index: int) -> bool:
    """With every actor dead the slots stay, so that calls fail with Ray's own error."""
    return any(not ray_actors.is_dead(actor) for i, actor in enumerate(actors) if i != index)


class Relay:
    def __init__(self, actors: list[Any], actor_fn: ActorFn) -> None:
        self._actors, self._actor_fn = actors, actor_fn
        self._calls: Counter[int] = Counter()
        self._free: asyncio.Queue[int] = asyncio.Queue()
        self._backlog = 0
        self._turn = asyncio.Lock()

    def _free_slots(self, backlog: int) -> "asyncio.Queue[int]":
        """An async actor's calls may start out of order, so any of them may begin a backlog."""
        if backlog > self._backlog:
            self._backlog, self._free = backlog, asyncio.Queue()
        return self._free

    async def lend(self, backlog: int, slots: list[tuple[int, Ref]]) -> None:
        """Each slot comes with the ref of the call that occupies it."""
        free = self._free_slots(backlog)
        for index, ref in slots:
            waiting = asyncio.wrap_future(ref.future())
            waiting.add_done_callback(functools.partial(self._release_lent, free, index))

    async def run(self, backlog: int, call: tuple[Any, Any]) -> Any:
        free = self._free_slots(backlog)
        # Queue.get() lets a newcomer overtake those that wait.
        async with self._turn:
            index = await free.get()
        self._calls[index] += 1
        failure = None
        try:
            return await call_checked(self._actor_fn, self._actors[index], *call)
        except Exception as error:
            failure = error
            raise
        finally:
            self._release(free, index, failure)

    def _release_lent(
        self, free: "asyncio.Queue[int]", index: int, done: "asyncio.Future[Any]"
    ) -> None:
        self._release(free, index, done.exception())

    def _release(self, free: "asyncio.Queue[int]", index: int, error: BaseException | None) -> None:
        has_died = isinstance(error, ActorDiedError) and not isinstance(error, RayTaskError)
        if not has_died or not has_living_peer(self._actors, index):
            free.put_nowait(index)

    async def fail(self, boxed_error: list[Exception]) -> None:
        raise boxed_error[0]

    def calls(self) -> Counter[int]:
        return self._calls.copy()
