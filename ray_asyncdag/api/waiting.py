"""`ray.wait` for the refs of any number of graphs, mixed with ObjectRefs and standard futures."""

import abc
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import ray

from ray_asyncdag.api.output import Output
from ray_asyncdag.api.submitted import SubmittedFuture
from ray_asyncdag.base.checks import seconds
from ray_asyncdag.base.deadline import Deadline
from ray_asyncdag.driver.live.live_graph import LiveGraph
from ray_asyncdag.driver.live.result import Result
from ray_asyncdag.driver.live.sleeper import Sleeper

# Ray's refs cannot ring a doorbell, so a list that has both kinds is polled.
_OBJECT_POLL_SECONDS = 0.002
_LONGEST_SLEEP_SECONDS = 0.1


class StandIn(abc.ABC):
    """A ref that may have no execution yet."""

    @abc.abstractmethod
    def awaited(self) -> "Result | Future[Any]": ...


def wait[RefT](
    refs: Sequence[RefT],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[RefT], list[RefT]]:
    """Split refs into `num_returns` ready ones and the rest, each in the order given.

    A failed execution counts as ready, and nothing is consumed. After a timeout there may be fewer
    ready ones.
    """
    _check(refs, num_returns)
    deadline = Deadline(seconds("timeout", timeout))
    sources = {id(ref): _source_of(ref) for ref in refs}
    results = {key: each for key, each in sources.items() if isinstance(each, Result)}
    futures = {key: each for key, each in sources.items() if isinstance(each, Future)}
    objects: list[Any] = [ref for ref in refs if not isinstance(ref, Result | Future | StandIn)]
    graphs = list({result.owner.live for result in results.values()})
    with _sleeper_for(graphs, list(futures.values())) as sleeper:
        while True:
            seen = sleeper.progress()
            is_last_look = deadline.left() == 0
            done = {key for key, result in results.items() if result.wait(0)}
            done.update(key for key, future in futures.items() if future.done())
            if objects:
                _, pending = ray.wait(
                    objects, num_returns=len(objects), timeout=0, fetch_local=fetch_local
                )
                done.update(map(id, set(objects).difference(pending)))
            if len(done) >= min(num_returns, len(refs)) or is_last_look:
                break
            longest = _OBJECT_POLL_SECONDS if objects else _LONGEST_SLEEP_SECONDS
            left = deadline.left()
            sleeper.sleep(seen, longest if left is None else min(left, longest))
    ready = [ref for ref in refs if id(ref) in done][:num_returns]
    for ref in ready:
        if isinstance(ref, Result):
            ref.owner.live.driver.mark_fetched(ref.execution.index + 1)
    chosen = set(map(id, ready))
    return ready, [ref for ref in refs if id(ref) not in chosen]


def _source_of(ref: object) -> object:
    """Looking at a submitted future's Result needs no second thread."""
    if isinstance(ref, StandIn):
        return ref.awaited()
    source = ref.source if isinstance(ref, SubmittedFuture) else None
    return source if isinstance(source, Result) else ref


def _check(refs: Sequence[Any], num_returns: int) -> None:
    if not isinstance(refs, list | tuple):
        raise TypeError(f"wait() expected a list of refs, got {type(refs).__name__}.")
    if len({_source_of(r) if isinstance(r, Future) else r for r in refs}) != len(refs):
        raise ValueError("wait() requires a list of unique refs.")
    if refs and not 0 < num_returns <= len(refs):
        raise ValueError(f"num_returns must be from 1 to {len(refs)}, not {num_returns}.")


# A callback cannot be removed, so each future gets only one, however often it is waited for.
_sleepers: "weakref.WeakKeyDictionary[Future[Any], list[Sleeper]]" = weakref.WeakKeyDictionary()


def _wake_sleepers(future: "Future[Any]") -> None:
    for sleeper in list(_sleepers.get(future, ())):
        sleeper.wake()


@contextlib.contextmanager
def _sleeper_for(graphs: list[LiveGraph], futures: "list[Future[Any]]") -> Iterator[Sleeper]:
    with contextlib.closing(Sleeper(graphs)) as sleeper:
        for future in futures:
            if future not in _sleepers:
                # A submitted future's own method would run it behind the user's callbacks.
                Future.add_done_callback(future, _wake_sleepers)
            _sleepers.setdefault(future, []).append(sleeper)
        try:
            yield sleeper
        finally:
            for future in futures:
                _sleepers[future].remove(sleeper)


def extend_rays_wait(ray_wait: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ray_wait)
    def ray_wait_too(ray_waitables: Any, **options: Any) -> Any:
        if isinstance(ray_waitables, list) and any(
            isinstance(r, Output | StandIn) for r in ray_waitables
        ):
            return wait(ray_waitables, **options)
        return ray_wait(ray_waitables, **options)

    return ray_wait_too
