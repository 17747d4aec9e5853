"""Balances requests over replicas, on compiled channels."""

import asyncio
import concurrent.futures
import weakref
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from typing import Any, Generic

from ray.actor import ActorHandle

from ray_asyncdag.api import mapping
from ray_asyncdag.api.graph import CompiledDAG
from ray_asyncdag.api.stream import Stream
from ray_asyncdag.api.submitted import SubmittedFuture
from ray_asyncdag.base import callbacks
from ray_asyncdag.base.background import supervisor
from ray_asyncdag.base.batches import Balancing
from ray_asyncdag.base.checks import optional_name, seconds, whole_number
from ray_asyncdag.base.generic import T
from ray_asyncdag.base.identity import Identity
from ray_asyncdag.compiler.one_call import plan_one_call
from ray_asyncdag.driver import options
from ray_asyncdag.driver.supervision.starting import start_graph
from ray_asyncdag.observe.metrics import Exporter, export_pool
from ray_asyncdag.observe.stats import PoolStats
from ray_asyncdag.pool.dispatcher import Dispatcher
from ray_asyncdag.pool.pipeline import PoolPipeline
from ray_asyncdag.pool.requests import Replica
from ray_asyncdag.pool.streams import start_stream
from ray_asyncdag.pool.tending import TendedRequest, Tending


class ReplicaPool(Generic[T]):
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
        name: str | None = None,
        export_metrics: bool = False,
        max_in_flight: int | None = None,
        max_backlog: int | None = None,
        max_retries: int = 0,
        max_batch_size: int | None = None,
        batch_wait_s: float = 0.0,
    ) -> None:
        balancing = Balancing.checked(max_in_flight, max_batch_size, batch_wait_s, max_retries)
        backlog = None if max_backlog is None else whole_number("max_backlog", max_backlog, 0)
        self._method, self._identity = method, Identity(optional_name(name))
        self._exporter = Exporter() if export_metrics else None
        self._dispatcher = Dispatcher(balancing, backlog)
        self._tending = Tending(self._dispatcher)
        self._unfinished_callbacks: set[object] = set()
        if not (replicas := list(replicas)):
            raise ValueError("A ReplicaPool needs at least one replica.")
        try:
            for replica in replicas:
                self.add(replica)
        except BaseException:
            self.close()
            raise
        if exporter := self._exporter:
            supervisor.spawn(export_pool(exporter, weakref.WeakMethod(self.stats)))

    def add(self, replica: Any) -> None:
        if isinstance(replica, CompiledDAG):
            self._add(Replica(replica, replica, is_ours=False))
            return
        if not isinstance(replica, ActorHandle) or self._method is None:
            raise TypeError(
                "Replicas must be compiled graphs, or actor handles with the name of a method: "
                f'ReplicaPool(actors, "predict"). Got {type(replica).__name__}.'
            )
        # Fails for a method that the actor does not have.
        getattr(replica, self._method)
        chosen = options.parse(name=self._identity.name, restart=True)
        graph: CompiledDAG = start_graph(*plan_one_call(replica, self._method), chosen, CompiledDAG)
        self._add(Replica(replica, graph, is_ours=True))

    def _add(self, replica: Replica) -> None:
        try:
            self._dispatcher.add(replica)
        except ValueError:
            replica.dismiss()
            raise
        self._tending.tend()

    def remove(self, replica: Any, timeout: float | None = None) -> None:
        """Sends it nothing more, and waits for the requests that it has.

        After a TimeoutError it still leaves, once they have finished.
        """
        timeout = seconds("timeout", timeout)
        leaving = self._dispatcher.take_out(replica)
        if not self._tending.wait_until(lambda: not leaving.calls, timeout):
            raise TimeoutError(
                f"The replica still had requests after {timeout} s. It gets no more, and leaves "
                "when they have finished or its actor is killed."
            )
        leaving.dismiss()

    async def add_async(self, replica: Any) -> None:
        await asyncio.to_thread(self.add, replica)

    async def remove_async(self, replica: Any, timeout: float | None = None) -> None:
        await asyncio.to_thread(self.remove, replica, timeout)

    def submit(self, /, *args: Any, **kwargs: Any) -> "concurrent.futures.Future[T]":
        """Never blocks. A future that is cancelled before its request is sent never runs."""
        self._tending.submit(request := TendedRequest(self._tending, args, kwargs), True)
        return SubmittedFuture(request, self._unfinished_callbacks)

    async def submit_async(self, /, *args: Any, **kwargs: Any) -> T:
        """Returns the result. Cancelling it has the same effect as for `submit`."""
        value: T
        self._tending.submit(request := TendedRequest(self._tending, args, kwargs), True)
        try:
            await request.wait_async()
        except asyncio.CancelledError:
            request.cancel_execution()
            raise
        if request.is_cancelled():
            raise asyncio.CancelledError
        value, error = request.outcome()
        if error is not None:
            raise error
        return value

    def stream(self, /, *args: Any, **kwargs: Any) -> Stream[T]:
        """For a generator method, or graphs whose output is a stream. It never blocks."""
        return start_stream(self._tending, args, kwargs)

    def map(
        self, items: Iterable[Any], *, ordered: bool = True, progress: bool = False
    ) -> Iterator[T]:
        """Yields each item's result. It keeps the replicas busy, and ignores `max_backlog`."""
        return mapping.map_items(PoolPipeline(self._tending, ordered), items, progress)

    def amap(
        self,
        items: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        progress: bool = False,
    ) -> AsyncIterator[T]:
        """Like `map`, for `async for`."""
        return mapping.map_items_async(PoolPipeline(self._tending, ordered), items, progress)

    def stats(self) -> PoolStats:
        self._tending.tend()
        return self._dispatcher.stats(str(self._identity))

    def close(self, cancel_waiting: bool = False) -> None:
        """Finishes the requests that were submitted, and ends the graphs that it compiled."""
        dispatcher = self._dispatcher
        with dispatcher.lock:
            dispatcher.is_closed = True
            for request in dispatcher.backlog.waiting() if cancel_waiting else ():
                request.cancel_execution()
        self._tending.wait_until(lambda: not dispatcher.is_busy())
        callbacks.wait_for(self._unfinished_callbacks)
        for replica in dispatcher.all_replicas:
            replica.dismiss()
        dispatcher.forget_replicas()
        if exporter := self._exporter:
            exporter.add_pool(self.stats, is_last=True)

    def __enter__(self) -> "ReplicaPool[T]":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.close(cancel_waiting=kind is not None)

    async def __aenter__(self) -> "ReplicaPool[T]":
        return self

    async def __aexit__(self, kind: object, *exception: object) -> None:
        await asyncio.to_thread(self.__exit__, kind)
