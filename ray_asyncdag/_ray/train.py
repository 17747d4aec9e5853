"""Runs a Ray Train backend on a worker group. Only this imports ray.train, which is slow."""

import contextlib
import functools
import importlib
import os
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import ray


def start_backend(group: Any, config: Any, ranks: list[Any]) -> Callable[[], object]:
    """Returns the function that stops it."""
    with contextlib.suppress(ImportError):
        base = importlib.import_module("ray.train._internal.base_worker_group")
        base.BaseWorkerGroup.register(type(group))
    backend = config.backend_cls()
    ray.get([group.execute_single_async(r.world_rank, _set_context, vars(r)) for r in ranks])
    if backend.share_cuda_visible_devices and group.get_resources_per_worker().get("GPU"):
        gpus: dict[int, set[str]] = defaultdict(set)
        for own, ids in zip(ranks, group.execute(ray.get_gpu_ids), strict=True):
            gpus[own.node_rank].update(map(str, ids))
        visible = {node: ",".join(sorted(ids)) for node, ids in gpus.items()}
        ray.get(
            [
                group.execute_single_async(r.world_rank, _show_gpus, visible[r.node_rank])
                for r in ranks
            ]
        )
    backend.on_start(group, config)
    backend.on_training_start(group, config)
    return functools.partial(backend.on_shutdown, group, config)


def _show_gpus(ids: str) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ids


def _set_context(ranks: dict[str, int]) -> None:
    """Backends ask `ray.train.get_context()` for ranks, and need nothing else of it."""
    module = "ray.train.v2._internal.execution.train_fn_utils"
    context = types.SimpleNamespace(
        **{f"get_{name}": lambda v=value: v for name, value in ranks.items()}
    )
    utilities: Any = types.SimpleNamespace(get_context=lambda: context, is_distributed=lambda: True)
    importlib.import_module(module).set_train_fn_utils(utilities)
