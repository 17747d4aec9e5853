"""Puts back, on a Ray that has lost its Compiled Graph, what programs and this engine expect."""

import functools
import importlib
import importlib.util
import sys
import types
from typing import Any, Protocol

import ray

from ray_asyncdag._ray import private
from ray_asyncdag._ray.compiled_graph import names, own, own_nodes

IS_GONE = importlib.util.find_spec("ray.experimental.compiled_dag_ref") is None


class Closable(Protocol):
    def teardown(self, kill_actors: bool) -> None: ...


_closables: dict[str, Closable] = {}


def tear_down_at_shutdown(closable: Closable) -> None:
    """Have `ray.shutdown()`, which also runs at exit, call teardown while Ray still works.

    Ray holds it weakly, and forgets it at each shutdown.
    """
    table = _closables if IS_GONE else private(ray, "dag.compiled_dag_node._compiled_dags")
    table["ray_asyncdag"] = closable


def restore_if_gone() -> None:
    """It only adds what is missing, so it does nothing on a Ray that has Compiled Graph."""
    if not IS_GONE:
        return
    for name, homes in names.HOMES.items():
        for home in homes:
            vars(_module(home)).setdefault(name, names.find(name))
    node = _module("ray.dag").DAGNode
    for method in (own_nodes.with_tensor_transport, experimental_compile):
        if not hasattr(node, method.__name__):
            setattr(node, method.__name__, method)
    ray.get = _taking_our_refs(ray.get)
    worker = private(ray, "_private.worker")
    worker.disconnect = _tearing_down_first(private(worker, "disconnect"))


def experimental_compile(*args: Any, **kwargs: Any) -> Any:
    raise RuntimeError(
        f"Ray {ray.__version__} has no Compiled Graph. Call ray_asyncdag.install() first, or use "
        "ray_asyncdag.compile(dag)."
    )


def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        parent, _, child = name.rpartition(".")
        module = sys.modules[name] = types.ModuleType(name)
        setattr(_module(parent), child, module)
        return module


def _taking_our_refs(ray_get: Any) -> Any:
    @functools.wraps(ray_get)
    def get(object_refs: Any, *, timeout: float | None = None, **options: Any) -> Any:
        refs: Any = object_refs
        if isinstance(object_refs, own.CompiledDAGRef):
            return refs.get(timeout)
        if isinstance(refs, list) and any(isinstance(ref, own.CompiledDAGRef) for ref in refs):
            return [get(ref, timeout=timeout) for ref in refs]
        return ray_get(refs, timeout=timeout, **options)

    return get


def _tearing_down_first(disconnect: Any) -> Any:
    @functools.wraps(disconnect)
    def tear_down_and_disconnect(*args: Any, **kwargs: Any) -> Any:
        while _closables:
            _closables.popitem()[1].teardown(kill_actors=False)
        return disconnect(*args, **kwargs)

    return tear_down_and_disconnect
