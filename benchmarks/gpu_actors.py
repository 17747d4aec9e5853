"""Places actors so that NCCL works between them even on a host with too few GPUs."""

import os
from typing import Any

import torch

# NCCL refuses two ranks on one GPU only if it takes them for one host. This gives real NCCL over
# loopback TCP: good for ordering, dtypes and aborts, but no guide to the speed of NVLink.
_OVER_LOOPBACK = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


def _variables(rank: int, ranks: int) -> dict[str, str]:
    gpus = torch.cuda.device_count()
    if gpus >= ranks:
        return {}
    return _OVER_LOOPBACK | ({} if rank < gpus else {"NCCL_HOSTID": f"rank-{rank}"})


def options_for_gpu_actor(rank: int, ranks: int) -> dict[str, Any]:
    """The first ranks each ask for over half a GPU, so no two of them get the same one."""
    share = 0.51 if rank < torch.cuda.device_count() else 0.1
    return {"num_gpus": share, "runtime_env": {"env_vars": _variables(rank, ranks)}}


def variables_for_probe(rank: int, ranks: int) -> dict[str, str]:
    """Like a Ray actor, a process with these sees only its own GPU."""
    if not (gpus := torch.cuda.device_count()):
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
    return _variables(rank, ranks) | {"CUDA_VISIBLE_DEVICES": visible[rank % gpus]}
