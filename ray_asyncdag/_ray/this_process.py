"""What Ray knows about this process's memory and its end."""

from typing import Protocol

import ray
import ray._common.utils
import ray._private.utils

from ray_asyncdag._ray import private


class Closable(Protocol):
    def teardown(self, kill_actors: bool) -> None: ...


def tear_down_at_shutdown(closable: Closable) -> None:
    """Have `ray.shutdown()`, which also runs at exit, call teardown while Ray still works.

    Ray holds it weakly, and forgets it at each shutdown.
    """
    private(ray, "dag.compiled_dag_node._compiled_dags")["ray_asyncdag"] = closable


def memory_of_container() -> int:
    """The host's memory in bytes, or the cgroup's limit if that is lower."""
    moved = hasattr(ray._common.utils, "get_system_memory")
    return int(private(ray, f"{'_common' if moved else '_private'}.utils.get_system_memory")())
