"""The nodes that a service adds to Ray's: `stage`, `when` and `iterate`."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ray.dag import DAGNode, MultiOutputNode

from ray_asyncdag._ray import actors, nodes
from ray_asyncdag.base.background import supervisor
from ray_asyncdag.base.batches import Balancing
from ray_asyncdag.base.checks import optional_name, seconds
from ray_asyncdag.compiler.stages import Replica, StageReplicas
from ray_asyncdag.protocol.topology import MOST_REPLICAS


def when(condition: DAGNode, then: Any, otherwise: Any = None) -> Any:
    """A node with the value of `then` if the condition's value is true, and else of `otherwise`.

    Each branch is a node or a constant. Nodes that feed only the other branch do not run.
    """
    if not isinstance(condition, DAGNode) or isinstance(condition, MultiOutputNode):
        raise TypeError(
            f"The condition of `when` must be one node, not {type(condition).__name__}. "
            "For a value that is known already, use Python's own `if`."
        )
    return nodes.routed_node(nodes.Router(None), "choose", (condition, then, otherwise), {})


def iterate(stream: DAGNode) -> Any:
    """Bind this to give an async method one async iterator, in place of a call for each item."""
    if not isinstance(stream, DAGNode):
        raise TypeError(f"iterate() takes the node of a stream, not {type(stream).__name__}.")
    return nodes.IterateNode(stream)


def stage(
    methods: Any,
    *,
    name: str | None = None,
    max_in_flight: int | None = None,
    max_batch_size: int | None = None,
    batch_wait_s: float = 0.0,
    max_retries: int = 0,
) -> "Stage":
    """One actor method, or a list of them as replicas. Each call goes to the least busy one.

    With `max_batch_size`, the method gets a list for each argument that is a node, and returns a
    list of results. An execution whose replica dies is tried `max_retries` more times.
    """
    balancing = Balancing.checked(max_in_flight, max_batch_size, batch_wait_s, max_retries)
    listed = methods if isinstance(methods, list | tuple) else [methods]
    return Stage(listed, balancing, optional_name(name))


class Stage:
    """Made by `stage`. A change of its replicas reaches every graph that it is bound in."""

    def __init__(self, methods: Sequence[Any], balancing: Balancing, name: str | None) -> None:
        if not methods:
            raise ValueError("A stage needs at least one method, as in stage([actor.method]).")
        first, self._num_returns = _replica_of(methods[0])
        self._method = first.method
        self._shared = StageReplicas(
            name or f"stage({actors.class_name(first.handle)})", balancing, [], first.generates
        )
        for method in methods:
            self._shared.replicas.append(self._new_replica(method))

    def bind(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like `actor.method.bind`."""
        router = nodes.Router(self._shared)
        return nodes.routed_node(router, self._method, args, kwargs, self._num_returns)

    def add(self, method: Any) -> None:
        """Returns once the new replica takes calls."""
        supervisor.run(self._add(method))

    def remove(self, method: Any, timeout: float | None = None) -> None:
        """Sends it nothing more, and waits for the executions that it holds.

        After a TimeoutError it still leaves, once they have finished.
        """
        supervisor.run(self._remove(_replica_of(method)[0], seconds("timeout", timeout)))

    async def add_async(self, method: Any) -> None:
        await asyncio.to_thread(self.add, method)

    async def remove_async(self, method: Any, timeout: float | None = None) -> None:
        await asyncio.to_thread(self.remove, method, timeout)

    def _new_replica(self, method: Any) -> Replica:
        replica, num_returns = _replica_of(method)
        replica.check_is_not_this_actor()
        name = f"{replica.name}.{replica.method}"
        if replica in self._shared.replicas:
            raise ValueError(f"{name} is in the stage already. Each replica needs its own actor.")
        if num_returns != self._num_returns:
            raise ValueError(f"{name} must have num_returns={self._num_returns}, like its stage.")
        if replica.generates != self._shared.generates:
            raise ValueError(
                f"{name} and the stage's other methods must all be generators, or none."
            )
        if len(self._shared.replicas) >= MOST_REPLICAS:
            raise ValueError(f"A stage has {MOST_REPLICAS} replicas at most. Use several graphs.")
        return replica

    async def _add(self, method: Any) -> None:
        self._shared.replicas.append(replica := self._new_replica(method))
        await asyncio.gather(*[group.add(replica) for group in self._shared.groups])

    async def _remove(self, replica: Replica, timeout: float | None) -> None:
        if replica not in self._shared.replicas:
            raise ValueError(f"{replica.name} is not in the stage. It may have died.")
        self._shared.replicas.remove(replica)
        leaving = [task for group in self._shared.groups if (task := group.remove(replica))]
        if leaving and (await asyncio.wait(leaving, timeout=timeout))[1]:
            raise TimeoutError(
                f"{replica.name} still held executions after {timeout} s. It gets no more, and "
                "leaves when they have finished or its actor is killed."
            )

    def __repr__(self) -> str:
        names = ", ".join(f"{each.name}.{each.method}" for each in self._shared.replicas)
        return f"stage([{names}])"


def _replica_of(method: Any) -> tuple[Replica, int]:
    if not (parts := actors.parts_of(method)):
        raise TypeError(
            f"A stage takes methods of running actors, not {type(method).__name__}. "
            "Write it like stage([a.predict, b.predict]), with no call and no bind."
        )
    handle, name, num_returns = parts
    count = max(num_returns, 1) if isinstance(num_returns, int) else 1
    generates = count == 1 and actors.is_generator(handle, name)
    return Replica(actors.actor_id(handle), name, handle, generates), count
