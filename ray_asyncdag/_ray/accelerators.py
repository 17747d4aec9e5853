"""What Ray knows about this process's GPUs."""

import ray
import ray._private.accelerators

from ray_asyncdag._ray import private


def _visible_gpus() -> list[str] | None:
    """Each maker has its own variable for this, and Ray knows which. None means all."""
    manager = private(ray._private.accelerators, "get_accelerator_manager_for_resource")("GPU")
    visible: list[str] | None = manager.get_current_process_visible_accelerator_ids()
    return visible


def own_gpu_positions() -> list[int]:
    """Torch's numbers for the GPUs that Ray assigned to this actor."""
    assigned = [str(gpu) for gpu in ray.get_gpu_ids()]
    if not assigned or (visible := _visible_gpus()) is None:
        return [int(gpu) for gpu in assigned]
    return [position for position, gpu in enumerate(visible) if gpu in assigned]
