"""`ray.wait` for the refs of any number of graphs."""

import contextlib
import select
from collections.abc import Sequence
from typing import Any, TypeVar

import ray

from ray_asyncdag.runtime import options
from ray_asyncdag.runtime.driver.listener import EACH_WRITE
from ray_asyncdag.runtime.driver.live_graph import Deadline, LiveGraph
from ray_asyncdag.runtime.driver.output import Output

_Ref = TypeVar("_Ref")

# Ray's refs cannot ring a doorbell, so a list that has both kinds is polled.
_OBJECT_POLL_SECONDS = 0.002
_LONGEST_SLEEP_SECONDS = 0.1


def wait(
    refs: Sequence[_Ref],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[_Ref], list[_Ref]]:
    """Split refs into `num_returns` ready ones and the rest, each in the order given.

    A failed execution counts as ready, nothing is consumed, and ObjectRefs may be mixed in.
    After a timeout there may be fewer ready ones.
    """
    _check(refs, num_returns)
    deadline = Deadline(options.seconds("timeout", timeout))
    ours = [ref for ref in refs if isinstance(ref, Output)]
    objects: list[Any] = [ref for ref in refs if not isinstance(ref, Output)]
    graphs = list({ref._graph._live for ref in ours})
    with contextlib.closing(_Sleeper(graphs)) as sleeper:
        while True:
            seen = [graph.driver.progress for graph in graphs]
            is_last_look = deadline.left() == 0
            done = {id(ref) for ref in ours if ref._execution.wait(ref._position, 0)}
            if objects:
                count = len(objects)
                finished, _ = ray.wait(
                    objects, num_returns=count, timeout=0, fetch_local=fetch_local
                )
                finished_set = set(finished)
                done.update(id(ref) for ref in objects if ref in finished_set)
            if len(done) >= min(num_returns, len(refs)) or is_last_look:
                break
            longest = _OBJECT_POLL_SECONDS if objects else _LONGEST_SLEEP_SECONDS
            left = deadline.left()
            sleeper.sleep(seen, longest if left is None else min(left, longest))
    ready = [ref for ref in refs if id(ref) in done][:num_returns]
    for ref in ready:
        if isinstance(ref, Output):
            ref._graph._live.driver.mark_fetched(ref._execution.index + 1)
    chosen = set(map(id, ready))
    return ready, [ref for ref in refs if id(ref) not in chosen]


def _check(refs: Sequence[Any], num_returns: int) -> None:
    if not isinstance(refs, list | tuple):
        raise TypeError(f"wait() expected a list of refs, got {type(refs).__name__}.")
    if len(set(refs)) != len(refs):
        raise ValueError("wait() requires a list of unique refs.")
    if refs and not 0 < num_returns <= len(refs):
        raise ValueError(f"num_returns must be from 1 to {len(refs)}, not {num_returns}.")


class _Sleeper:
    def __init__(self, graphs: list[LiveGraph]) -> None:
        self._graphs = graphs
        self._epoll: select.epoll | None = None

    def sleep(self, seen: list[int], seconds: float) -> None:
        if len(self._graphs) == 1 and self._graphs[0].driver.is_open:
            self._graphs[0].driver.wait_for_progress(seen[0], seconds)
            return
        if self._epoll is None:
            self._epoll = select.epoll()
            for graph in self._graphs:
                if (eventfd := graph.listeners.eventfd) is not None:
                    self._epoll.register(eventfd, EACH_WRITE)
        drivers = [graph.driver for graph in self._graphs]
        if not any(
            driver.linger_or_arm(each, drivers) for driver, each in zip(drivers, seen, strict=True)
        ):
            self._epoll.poll(seconds)

    def close(self) -> None:
        if self._epoll is not None:
            self._epoll.close()
