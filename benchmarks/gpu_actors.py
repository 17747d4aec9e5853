"""Places actors so that NCCL works between them even on a host with too few GPUs."""

from typing import Any

import torch

# NCCL refuses two ranks on one GPU only if it takes them for one host. This gives real NCCL over
# loopback TCP: good for ordering, dtypes and aborts, but no guide to the speed of NVLink.
_AS_SEPARATE_HOSTS = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
}


def options_for_gpu_actor(rank: int, ranks: int) -> dict[str, Any]:
    if torch.cuda.device_count() >= ranks:
        return {"num_gpus": 1}
    variables = {**_AS_SEPARATE_HOSTS, "NCCL_HOSTID": f"rank-{rank}"}
    return {"num_gpus": 0.1, "runtime_env": {"env_vars": variables}}
