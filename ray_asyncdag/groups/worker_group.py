"""A fixed set of ranked actors, placed all or nothing."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import ray
from ray.actor import ActorClass
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_asyncdag._ray import cluster, train
from ray_asyncdag.checks import whole_number

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Ranks:
    world_rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int

    def as_variables(self) -> dict[str, str]:
        """The names that torchrun uses."""
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"
        return dict(zip(names, map(str, vars(self).values()), strict=True))


class Worker:
    """The actor class of a group that names none."""


def _run(
    instance: object, function: Callable[..., Any], args: Any, kwargs: Any, *resolved: Any
) -> Any:
    """ObjectRefs among the arguments arrive resolved, as in any Ray call."""
    values = iter(resolved)

    def filled(value: Any) -> Any:
        return next(values) if isinstance(value, ray.ObjectRef) else value

    positional = [filled(value) for value in args]
    keywords = {name: filled(value) for name, value in kwargs.items()}
    with _call_context[0]():
        return function(*positional, **keywords)


# In a worker: what its backend wants around the user's functions.
_call_context: list[Callable[[], Any]] = [contextlib.nullcontext]


def _use_context(context: Callable[[], Any]) -> None:
    _call_context[0] = context


class Workers(Sequence[Any]):
    """Some of a group's workers, in rank order. Indexing gives an actor handle."""

    def __init__(self, actors: list[Any], resources: dict[str, float]) -> None:
        self._actors, self._resources = actors, resources

    def __len__(self) -> int:
        return len(self._actors)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "Workers": ...
    def __getitem__(self, index: int | slice) -> Any:
        chosen = self._running()[index]
        return Workers(chosen, self._resources) if isinstance(index, slice) else chosen

    def __iter__(self) -> Iterator[Any]:
        return iter(self._running())

    def _running(self) -> list[Any]:
        if not self._actors:
            raise RuntimeError("This worker group is empty or has been shut down.")
        return self._actors

    def get_resources_per_worker(self) -> dict[str, float]:
        return dict(self._resources)

    def execute(self, func: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> list[_Result]:
        return ray.get(self.execute_async(func, *args, **kwargs))

    def execute_async(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        ranks = range(len(self._running()))
        return [self.execute_single_async(rank, func, *args, **kwargs) for rank in ranks]

    def execute_single(
        self, worker_index: int, func: Callable[..., _Result], /, *args: Any, **kwargs: Any
    ) -> _Result:
        result: _Result = ray.get(self.execute_single_async(worker_index, func, *args, **kwargs))
        return result

    def execute_single_async(
        self, worker_index: int, func: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if not 0 <= worker_index < len(self._running()):
            raise ValueError(f"worker_index must be from 0 to {len(self) - 1}, not {worker_index}.")
        refs = [value for value in (*args, *kwargs.values()) if isinstance(value, ray.ObjectRef)]
        return self._actors[worker_index].__ray_call__.remote(_run, func, args, kwargs, *refs)

    def bind(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """One node a rank. A list of nodes is handed out rank by rank; all else is shared."""
        from ray.dag import DAGNode

        def for_rank(value: Any, rank: int) -> Any:
            if not (
                isinstance(value, list) and value and all(isinstance(v, DAGNode) for v in value)
            ):
                return value
            if len(value) != len(self):
                raise ValueError(
                    f"Got a list of {len(value)} nodes for {len(self)} workers. Give one node for "
                    "each rank, or a tuple to pass all of them to every rank."
                )
            return value[rank]

        return [
            getattr(actor, method).bind(
                *(for_rank(value, rank) for value in args),
                **{name: for_rank(value, rank) for name, value in kwargs.items()},
            )
            for rank, actor in enumerate(self._running())
        ]


class WorkerGroup(Workers):
    """Starts `num_workers` actors, each with `resources_per_worker`, or raises and starts none.

    Workers find their ranks in RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE and NODE_RANK, from
    `__init__` on. `backend` is a Ray Train backend config, such as TorchConfig.
    """

    def __init__(
        self,
        num_workers: int = 1,
        resources_per_worker: Mapping[str, float] | None = None,
        actor_class: Any = None,
        *,
        actor_args: Sequence[Any] = (),
        actor_kwargs: Mapping[str, Any] | None = None,
        backend: Any = None,
        placement_strategy: str = "PACK",
        timeout: float = 300,
    ) -> None:
        resources = dict({"CPU": 1} if resources_per_worker is None else resources_per_worker)
        super().__init__([], resources)
        count = whole_number("num_workers", num_workers)
        self._stop_backend: Callable[[], object] | None = None
        self._placement = _place(count, resources, placement_strategy, timeout)
        try:
            self.ranks = self._start(count, actor_class or Worker, actor_args, actor_kwargs or {})
            if backend is not None:
                self._stop_backend = train.start_backend(self, backend, self.ranks)
                self.execute(_use_context, backend.train_func_context)
        except BaseException:
            self.shutdown()
            raise

    def _start(
        self, count: int, kind: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[Ranks]:
        remote: Any = kind if isinstance(kind, ActorClass) else ray.remote(kind)
        node_of = ray.util.placement_group_table(self._placement)["bundles_to_node_id"]
        nodes = list(dict.fromkeys(node_of[bundle] for bundle in range(count)))
        # Neighbouring ranks share a host, as tensor parallelism wants.
        bundles = sorted(range(count), key=lambda bundle: nodes.index(node_of[bundle]))
        sizes, seen, all_ranks = Counter(node_of.values()), Counter[str](), []
        custom = {k: v for k, v in self._resources.items() if k not in ("CPU", "GPU", "memory")}
        for rank, bundle in enumerate(bundles):
            node = node_of[bundle]
            ranks = Ranks(rank, count, seen[node], sizes[node], nodes.index(node))
            seen[node] += 1
            all_ranks.append(ranks)
            options = remote.options(
                num_cpus=self._resources.get("CPU", 0),
                num_gpus=self._resources.get("GPU", 0),
                memory=self._resources.get("memory"),
                resources=custom,
                runtime_env=cluster.runtime_env_with(remote, ranks.as_variables()),
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._placement, bundle),
            )
            self._actors.append(options.remote(*args, **kwargs))
        self.execute(os.getpid)
        return all_ranks

    def shutdown(self) -> None:
        """Ends the workers and frees their resources."""
        stop_backend, self._stop_backend = self._stop_backend, None
        try:
            if stop_backend is not None and ray.is_initialized():
                self.execute(_use_context, contextlib.nullcontext)
                stop_backend()
        finally:
            actors, self._actors = self._actors, []
            placement, self._placement = self._placement, None
            if placement is not None and ray.is_initialized():
                for actor in actors:
                    ray.kill(actor)
                remove_placement_group(placement)

    def __enter__(self) -> "WorkerGroup":
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


def _place(count: int, resources: dict[str, float], strategy: str, timeout: float) -> Any:
    for name, amount in resources.items():
        if isinstance(amount, bool) or not isinstance(amount, int | float) or not amount >= 0:
            raise ValueError(f"resources_per_worker[{name!r}] must be 0 or more, not {amount!r}.")
    # Ray refuses an empty bundle.
    bundle = {name: amount for name, amount in resources.items() if amount} or {"memory": 1}
    group = placement_group([bundle] * count, strategy)
    try:
        if not cluster.can_grow():
            _check_fits(count, bundle, strategy)
        if not group.wait(timeout):
            free = {name: ray.available_resources().get(name, 0) for name in bundle}
            raise TimeoutError(
                f"{count} workers with {bundle} each were not placed within {timeout} s. Only "
                f"{free} is free. End what holds the rest, add nodes, or raise `timeout`."
            )
    except BaseException:
        remove_placement_group(group)
        raise
    return group


def _check_fits(count: int, bundle: dict[str, float], strategy: str) -> None:
    totals = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    # Ray counts resources in ten-thousandths.
    room = [
        min(int(total.get(name, 0) / amount + 1e-6) for name, amount in bundle.items())
        for total in totals
    ]
    most = {"STRICT_PACK": max(room), "STRICT_SPREAD": sum(map(bool, room))}.get(
        strategy, sum(room)
    )
    if most < count:
        whole = {name: sum(total.get(name, 0) for total in totals) for name in bundle}
        raise ValueError(
            f"{count} workers with {bundle} each can never fit: the cluster's {len(totals)} nodes "
            f"have {whole} in all, which is room for {most}. Ask for less, or add nodes first."
        )
