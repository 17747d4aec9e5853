"""Balances plain Ray calls over actors, and gives a real ObjectRef for each at once.

While a slot is free, the caller makes the call itself. Ray has no ref that can be filled in later,
so when none is, the ref is that of a call to a relay actor, which gets the slots until the backlog
has cleared.
"""

import itertools
import time
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_asyncdag._ray import actors as ray_actors
from ray_asyncdag.base.background import start_thread
from ray_asyncdag.base.checks import whole_number
from ray_asyncdag.base.locks import Lock
from ray_asyncdag.cluster.relay import ActorFn, Ref, Relay, call_checked, has_living_peer

_TIDYING_SECONDS = 0.2
_LOOK_SECONDS, _BACKLOG_LOOK_SECONDS = 0.003, 0.01
_LOOKED_AT_ONCE = 32


@dataclass(frozen=True)
class SchedulerStats:
    submitted: int
    unfinished: int
    # In the order of the actors.
    calls: tuple[int, ...]
    is_dead: tuple[bool, ...]


class RayActorScheduler:
    """Each actor has `queue_max_size` slots. A call takes the one that has been free longest.

    `actor_fn(actor, *args, **kwargs)` makes the call and returns its ref. It runs in the caller
    or in the relay, so it must be picklable and keep no state of its own.
    """

    def __init__(self, actors: Sequence[Any], actor_fn: ActorFn, queue_max_size: int = 2) -> None:
        self._actors = list(actors)
        if not self._actors or not all(isinstance(a, ActorHandle) for a in self._actors):
            raise ValueError(f"actors must be a non-empty list of actor handles, not {actors!r}.")
        if not callable(actor_fn):
            raise TypeError(f"actor_fn must be a function, not {type(actor_fn).__name__}.")
        self._actor_fn = actor_fn
        self._slots = [*range(len(self._actors))] * whole_number("queue_max_size", queue_max_size)
        self._free: deque[int] = deque(self._slots)
        self._direct: dict[Ref, int] = {}
        self._relayed: deque[Ref] = deque()
        self._calls: Counter[int] = Counter()
        self._submitted = self._backlogs = 0
        self._lock = Lock()
        self._is_tidying = False
        self._next_look = 0.0
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        relay = ray.remote(Relay).options(
            num_cpus=0, scheduling_strategy=here, enable_task_events=False
        )
        self._relay: Any = relay.remote(self._actors, actor_fn)

    def submit(self, /, *args: Any, **kwargs: Any) -> Ref:
        """Never blocks. Whatever goes wrong in the call, the ref yields the error."""
        with self._lock:
            if self._relay is None:
                raise RuntimeError("This scheduler is closed. Make a new one.")
            # Looking costs a tenth of a small call, and not looking keeps large results alive.
            if time.monotonic() > self._next_look or not (self._free or self._relayed):
                self._collect_finished()
            try:
                if self._relayed or (index := self._take_slot()) is None:
                    ref = self._through_relay(args, kwargs)
                else:
                    ref = self._directly(index, args, kwargs)
            except BaseException:
                # Ctrl-C may have come while a slot was neither free nor in use.
                self._free = deque(
                    (Counter(self._slots) - Counter(self._direct.values())).elements()
                )
                raise
            self._submitted += 1
            if not self._is_tidying:
                start_thread("scheduler", self._tidy)
                self._is_tidying = True
            return ref

    def _take_slot(self) -> int | None:
        while self._free:
            index = self._free.popleft()
            is_dead = self._calls[index] and ray_actors.is_dead(self._actors[index])
            if not is_dead or not has_living_peer(self._actors, index):
                return index
        return None

    def _directly(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ref:
        try:
            ref = call_checked(self._actor_fn, self._actors[index], args, kwargs)
        except Exception as error:
            self._free.appendleft(index)
            return self._relay.fail.remote([error])
        self._calls[index] += 1
        if ref in self._direct:
            self._free.append(index)
        else:
            self._direct[ref] = index
        return ref

    def _through_relay(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ref:
        if not self._relayed:
            self._backlogs += 1
            self._relay.lend.remote(self._backlogs, [(i, ref) for ref, i in self._direct.items()])
        self._relayed.append(self._relay.run.remote(self._backlogs, (args, kwargs)))
        return self._relayed[-1]

    def _collect_finished(self) -> None:
        """Slots come back from the relay by themselves: without a backlog it holds none."""
        while self._relayed:
            oldest = list(itertools.islice(self._relayed, _LOOKED_AT_ONCE))
            finished = set(_finished(oldest))
            while self._relayed and self._relayed[0] in finished:
                self._relayed.popleft()
            if len(finished) < len(oldest):
                break
        pause = _BACKLOG_LOOK_SECONDS if self._relayed else _LOOK_SECONDS
        self._next_look = time.monotonic() + pause
        if self._direct and not self._relayed:
            self._free.extend(map(self._direct.pop, _finished(list(self._direct))))

    def _tidy(self) -> None:
        """Lets go of finished refs, which would otherwise keep their results alive."""
        while True:
            time.sleep(_TIDYING_SECONDS)
            with self._lock:
                if ray.is_initialized():
                    self._collect_finished()
                if not ray.is_initialized() or not (self._direct or self._relayed):
                    self._is_tidying = False
                    return

    def stats(self) -> SchedulerStats:
        with self._lock:
            self._collect_finished()
            refs, calls, relay = [*self._direct, *self._relayed], Counter(self._calls), self._relay
        if relay is not None:
            calls += ray.get(ray_actors.call_at_once(relay, Relay.calls))
        return SchedulerStats(
            submitted=self._submitted,
            unfinished=len(refs) - len(_finished(refs)),
            calls=tuple(calls[index] for index in range(len(self._actors))),
            is_dead=tuple(map(ray_actors.is_dead, self._actors)),
        )

    def close(self) -> None:
        """Takes no more calls, and waits for those submitted. The actors stay as they are."""
        with self._lock:
            refs = [*self._direct, *self._relayed]
        if refs:
            ray.wait(refs, num_returns=len(refs), fetch_local=False)
        with self._lock:
            relay, self._relay = self._relay, None
        if relay is not None:
            self._calls += ray.get(ray_actors.call_at_once(relay, Relay.calls))

    def __enter__(self) -> "RayActorScheduler":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _finished(refs: list[Ref]) -> list[Ref]:
    return ray.wait(refs, num_returns=len(refs), timeout=0, fetch_local=False)[0] if refs else []
