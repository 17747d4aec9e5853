"""Finds each name of Ray's Compiled Graph: Ray's own while it exists, and otherwise ours."""

import functools
import importlib
from typing import Any

from ray_asyncdag._ray.compiled_graph import own, own_nodes

_CHANNEL, _COLLECTIVE = "ray.experimental.channel", "ray.experimental.collective"
# The modules that programs import each name from.
HOMES = {
    "CompiledDAGRef": ["ray.experimental.compiled_dag_ref"],
    "CompiledDAGFuture": ["ray.experimental.compiled_dag_ref"],
    "RayChannelError": ["ray.exceptions"],
    "RayChannelTimeoutError": ["ray.exceptions"],
    "RayCgraphCapacityExceeded": ["ray.exceptions"],
    "DAGContext": ["ray.dag", "ray.dag.context"],
    "ReduceOp": ["ray.experimental.util.types"],
    "Communicator": [_CHANNEL, f"{_CHANNEL}.communicator"],
    "CPUCommunicator": [_CHANNEL, f"{_CHANNEL}.cpu_communicator"],
    "register_accelerator_context": [f"{_CHANNEL}.accelerator_context"],
    "allgather": [_COLLECTIVE],
    "allreduce": [_COLLECTIVE],
    "reducescatter": [_COLLECTIVE],
}


@functools.cache
def find(name: str) -> Any:
    """One at a time, since actors need few of them, and some modules take long to import."""
    if name not in HOMES:
        raise AttributeError(name)
    try:
        return getattr(importlib.import_module(HOMES[name][0]), name)
    except (ImportError, AttributeError):
        return getattr(own_nodes if HOMES[name] == [_COLLECTIVE] else own, name)
