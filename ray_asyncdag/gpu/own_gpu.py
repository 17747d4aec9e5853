"""Which GPU is this process's own, and what it can do."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from ray_asyncdag._ray import accelerators

if TYPE_CHECKING:
    import torch

assigned_positions = functools.cache(accelerators.own_gpu_positions)


def device() -> "torch.device":
    """The one that Ray assigned, or with none or several, the thread's current one."""
    import torch

    positions = assigned_positions()
    return torch.device(
        "cuda", positions[0] if len(positions) == 1 else torch.cuda.current_device()
    )


def survey() -> tuple[str | None, str | None, str | None]:
    """What tells the assigned GPU from all others, and what rules out NCCL and CUDA IPC."""
    if not assigned_positions():
        return None, None, None
    import torch

    from ray_asyncdag.gpu import nccl_library

    if not torch.cuda.is_available():
        return None, None, None
    identity = str(torch.cuda.get_device_properties(device()).uuid)
    ipc_problem = None if driver_calls() else "cuda-bindings is not installed"
    return identity, nccl_library.problem(), ipc_problem


@functools.cache
def driver_calls() -> Any:
    """The module `cuda_driver`, or None without the package that it needs."""
    try:
        return importlib.import_module("ray_asyncdag.gpu.cuda_driver")
    except ImportError:
        return None
