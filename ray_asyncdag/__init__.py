"""A fast drop-in engine for Ray Compiled Graph programs. Importing it patches nothing."""

from ray_asyncdag.errors import (
    GraphClosedError,
    GraphDeadlockError,
    GraphDiedError,
    GraphMemoryError,
)
from ray_asyncdag.installation import install, uninstall
from ray_asyncdag.runtime.driver.future import CompiledDAGFuture
from ray_asyncdag.runtime.driver.graph import CompiledDAG, compile
from ray_asyncdag.runtime.driver.ref import CompiledDAGRef
from ray_asyncdag.runtime.driver.waiting import wait

__all__ = [
    "CompiledDAG",
    "CompiledDAGFuture",
    "CompiledDAGRef",
    "GraphClosedError",
    "GraphDeadlockError",
    "GraphDiedError",
    "GraphMemoryError",
    "compile",
    "install",
    "uninstall",
    "wait",
]
