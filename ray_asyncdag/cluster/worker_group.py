"""A fixed set of ranked actors, placed all or nothing."""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.actor import ActorClass
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_asyncdag._ray import cluster, train
from ray_asyncdag.base.checks import whole_number
from ray_asyncdag.cluster.placement import place
from ray_asyncdag.cluster.workers import Workers, use_context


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
        self._placement = place(count, resources, placement_strategy, timeout)
        try:
            self.ranks = self._start(count, actor_class or Worker, actor_args, actor_kwargs or {})
            if backend is not None:
                self._stop_backend = train.start_backend(self, backend, self.ranks)
                self.execute(use_context, backend.train_func_context)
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
                self.execute(use_context, contextlib.nullcontext)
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
