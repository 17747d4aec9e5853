"""What Ray knows about this process's memory."""

import ray
import ray._common.utils
import ray._private.utils

from ray_asyncdag._ray import private


def memory_of_container() -> int:
    """The host's memory in bytes, or the cgroup's limit if that is lower."""
    moved = hasattr(ray._common.utils, "get_system_memory")
    return int(private(ray, f"{'_common' if moved else '_private'}.utils.get_system_memory")())
