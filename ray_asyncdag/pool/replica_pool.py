"""Balances requests over replicas, on compiled channels."""

import asyncio
import concurrent.futures
import functools
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from typing import Any

from ray.actor import ActorHandle
from ray.dag import InputNode

from ray_asyncdag._ray import serialization
from ray_asyncdag.api import mapping
from ray_asyncdag.api.graph import CompiledDAG, compile
from ray_asyncdag.base.checks import whole_number
from ray_asyncdag.base.futures import Future, UsersFuture
from ray_asyncdag.pool.dispatcher import Dispatcher, Limits, PoolStats
from ray_asyncdag.pool.pipeline import PoolPipeline
from ray_asyncdag.pool.requests import Replica, Request


def _call_method(name: str, instance: object, call: tuple[Any, Any]) -> Any:
    return getattr(instance, name)(*call[0], **call[1])


class ReplicaPool:
    """Sends each request to the replica with the least to do.

    Replicas are actors with the name of their `method`, or compiled graphs. With `max_batch_size`,
    a replica is called with a list of requests and returns a list of their results. A request
    whose replica dies is tried `max_retries` more times. Past `max_backlog` waiting requests,
    `submit` raises BacklogFullError.
    """

    def __init__(
        self,
        replicas: Sequence[Any],
        method: str | None = None,
        *,
        max_in_flight: int = 2,
        max_backlog: int | None = None,
        max_retries: int = 0,
        max_batch_size: int | None = None,
        batch_wait_s: float = 0.0,
    ) -> None:
        if not batch_wait_s >= 0 or (batch_wait_s and max_batch_size is None):
            raise ValueError("batch_wait_s must be 0 or more seconds, and needs max_batch_size.")
        limits = Limits(
            in_flight=whole_number("max_in_flight", max_in_flight),
            backlog=None if max_backlog is None else whole_number("max_backlog", max_backlog, 0),
            retries=whole_number("max_retries", max_retries, 0),
            batch_size=None
            if max_batch_size is None
            else whole_number("max_batch_size", max_batch_size),
            batch_wait=batch_wait_s,
        )
        self._method = method
        self._dispatcher = Dispatcher(limits)
        if not (replicas := list(replicas)):
            raise ValueError("A ReplicaPool needs at least one replica.")
        try:
            for replica in replicas:
                self.add(replica)
        except BaseException:
            self.close()
            raise

    def add(self, replica: Any) -> None:
        if isinstance(replica, CompiledDAG):
            self._dispatcher.add(Replica(replica, replica, is_ours=False))
            return
        if not isinstance(replica, ActorHandle) or self._method is None:
            raise TypeError(
                "Replicas must be compiled graphs, or actor handles with the name of a method: "
                f'ReplicaPool(actors, "predict"). Got {type(replica).__name__}.'
            )
        # Fails for a method that the actor does not have.
        getattr(replica, self._method)
        # Ray's `bind` pickles the handle, which would keep the actor alive for good.
        with InputNode() as call, serialization.collecting_refs():
            dag: Any = replica.__ray_call__.bind(
                functools.partial(_call_method, self._method), call
            )
        self._dispatcher.add(Replica(replica, compile(dag), is_ours=True))

    def remove(self, replica: Any) -> None:
        """Sends it nothing more, and waits for the requests that it has."""
        self._dispatcher.remove(replica)

    def submit(self, /, *args: Any, **kwargs: Any) -> "concurrent.futures.Future[Any]":
        """Never blocks. A future that is cancelled before its request is sent never runs."""
        future = UsersFuture()
        future.unfinished = self._dispatcher.unfinished_callbacks
        self._dispatcher.submit(Request((args, kwargs), future), counts_as_backlog=True)
        return future

    async def submit_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the result. Cancelling it has the same effect as for `submit`."""
        future: Future[Any] = Future()
        self._dispatcher.submit(Request((args, kwargs), future), counts_as_backlog=True)
        return await asyncio.wrap_future(future)

    def map(
        self, items: Iterable[Any], *, ordered: bool = True, progress: bool = False
    ) -> Iterator[Any]:
        """Yields each item's result. It keeps the replicas busy, and ignores `max_backlog`."""
        return mapping.map_items(PoolPipeline(self._dispatcher, ordered), items, progress)

    def amap(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        progress: bool = False,
    ) -> AsyncIterator[Any]:
        """Like `map`, for `async for`."""
        return mapping.map_items_async(PoolPipeline(self._dispatcher, ordered), items, progress)

    def stats(self) -> PoolStats:
        return self._dispatcher.stats()

    def close(self, cancel_waiting: bool = False) -> None:
        """Finishes the requests that were submitted, and ends the graphs that it compiled."""
        self._dispatcher.close(cancel_waiting)

    def __enter__(self) -> "ReplicaPool":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.close(cancel_waiting=kind is not None)

    async def __aenter__(self) -> "ReplicaPool":
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        await asyncio.to_thread(self.__exit__, kind)
