"""Which GPU is this process's own, and what it can do."""

import functools
import importlib
from typing import TYPE_CHECKING, Any

from ray_asyncdag._ray import accelerators

if TYPE_CHECKING:
    import torch

_positions = functools.cache(accelerators.own_gpu_positions)


def device() -> "torch.device":
    """The one that Ray assigned, or with none or several, the thread's current one."""
    import torch

    positions = _positions()
    return torch.device(
        "cuda", positions[0] if len(positions) == 1 else torch.cuda.current_device()
    )


def survey() -> tuple[str | None, str | None, str | None]:
    """The assigned GPU's UUID, and what rules out NCCL and CUDA IPC."""
    if not _positions():
        return None, None, None
    # Before CuPy, so that both use the NCCL library that torch brings.
    import torch

    if not torch.cuda.is_available():
        return None, None, None
    uuid = str(torch.cuda.get_device_properties(device()).uuid)
    ipc_problem = None if driver_calls() else "cuda-bindings is not installed"
    try:
        nccl = importlib.import_module("cupy.cuda.nccl")
    except ImportError:
        return uuid, "CuPy is not installed", ipc_problem
    return uuid, None if nccl.available else "CuPy finds no NCCL library", ipc_problem


@functools.cache
def driver_calls() -> Any:
    """The module `cuda_driver`, or None without the package that it needs."""
    try:
        return importlib.import_module("ray_asyncdag.channels.devices.cuda_driver")
    except ImportError:
        return None
