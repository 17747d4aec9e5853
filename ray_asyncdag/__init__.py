"""A fast drop-in engine for Ray Compiled Graph programs. Importing it patches nothing."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_asyncdag._ray.nodes import with_tensor_transport as with_tensor_transport
    from ray_asyncdag.channels.loans import empty as empty
    from ray_asyncdag.deferral import defer as defer
    from ray_asyncdag.errors import BacklogFullError as BacklogFullError
    from ray_asyncdag.errors import GraphClosedError as GraphClosedError
    from ray_asyncdag.errors import GraphDeadlockError as GraphDeadlockError
    from ray_asyncdag.errors import GraphDiedError as GraphDiedError
    from ray_asyncdag.errors import GraphMemoryError as GraphMemoryError
    from ray_asyncdag.errors import NoReplicaError as NoReplicaError
    from ray_asyncdag.errors import UnsupportedRayError as UnsupportedRayError
    from ray_asyncdag.groups.readiness import wait_until_schedulable as wait_until_schedulable
    from ray_asyncdag.groups.replica_pool import ReplicaPool as ReplicaPool
    from ray_asyncdag.groups.scheduler import RayActorScheduler as RayActorScheduler
    from ray_asyncdag.groups.worker_group import WorkerGroup as WorkerGroup
    from ray_asyncdag.installation import install as install
    from ray_asyncdag.installation import uninstall as uninstall
    from ray_asyncdag.runtime.driver.future import CompiledDAGFuture as CompiledDAGFuture
    from ray_asyncdag.runtime.driver.graph import CompiledDAG as CompiledDAG
    from ray_asyncdag.runtime.driver.graph import compile as compile
    from ray_asyncdag.runtime.driver.ref import CompiledDAGRef as CompiledDAGRef
    from ray_asyncdag.runtime.driver.waiting import wait as wait

# Names load on first use. An actor that only serves a graph needs neither the driver's half nor
# ray.dag, and importing them would double the time of its first compile.
_MODULES = {
    "BacklogFullError": "errors",
    "NoReplicaError": "errors",
    "UnsupportedRayError": "errors",
    "with_tensor_transport": "_ray.nodes",
    "defer": "deferral",
    "empty": "channels.loans",
    "wait_until_schedulable": "groups.readiness",
    "ReplicaPool": "groups.replica_pool",
    "RayActorScheduler": "groups.scheduler",
    "WorkerGroup": "groups.worker_group",
    "GraphClosedError": "errors",
    "GraphDeadlockError": "errors",
    "GraphDiedError": "errors",
    "GraphMemoryError": "errors",
    "install": "installation",
    "uninstall": "installation",
    "CompiledDAGFuture": "runtime.driver.future",
    "CompiledDAG": "runtime.driver.graph",
    "compile": "runtime.driver.graph",
    "CompiledDAGRef": "runtime.driver.ref",
    "wait": "runtime.driver.waiting",
}
__all__ = list(_MODULES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
        value = globals()[name] = getattr(module, name)
        return value
