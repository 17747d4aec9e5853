"""What Ray knows about accelerators, read without importing its channel code."""

import os
import sys
from typing import Any

import ray

_CHANNELS = "ray.experimental.channel"


def registered_context() -> tuple[str, type] | None:
    """The torch module name and class given to `register_accelerator_context` in this process."""
    context = getattr(
        sys.modules.get(f"{_CHANNELS}.accelerator_context"), "_global_custom_context", None
    )
    return context and (context.module_name, context.communicator_cls)


def is_rays_cpu_communicator(communicator: Any) -> bool:
    kind = type(communicator)
    return (kind.__module__, kind.__name__) == (f"{_CHANNELS}.cpu_communicator", "CPUCommunicator")


def own_gpu_positions() -> list[int]:
    """CUDA's numbers for the GPUs that Ray assigned to this actor."""
    assigned = [str(gpu) for gpu in ray.get_gpu_ids()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return [int(gpu) for gpu in assigned]
    return [position for position, gpu in enumerate(visible.split(",")) if gpu in assigned]
