"""A private Ray instance of two nodes, each with two GPUs that are only labels."""

from scripts.local_ray import keep_local

keep_local()

import os

import pytest
import ray
from ray.cluster_utils import Cluster

os.environ.update(RAY_ASYNCDAG_VLLM="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")


@pytest.fixture(scope="session", autouse=True)
def nodes():
    options = {"num_cpus": 1, "num_gpus": 2, "object_store_memory": 100 << 20}
    nodes = Cluster(initialize_head=True, head_node_args={**options, "include_dashboard": False})
    nodes.add_node(**options)
    os.environ["RAY_ADDRESS"] = nodes.address
    ray.init()
    yield nodes
    ray.shutdown()
    nodes.shutdown()
