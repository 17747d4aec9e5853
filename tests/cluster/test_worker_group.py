import os

import numpy as np
import pytest
import ray
import torch
from ray.dag import InputNode, MultiOutputNode

from ray_asyncdag import WorkerGroup
from tests.helpers import eventually, run

pytestmark = pytest.mark.slow


class Shard:
    def __init__(self, base):
        self.offset = base + int(os.environ["RANK"])

    def add(self, value, scale=1):
        return value * scale + self.offset

    def total(self, values):
        return sum(values)


def größe():
    return 1 / 0


def free_cpus():
    return ray.available_resources().get("CPU", 0)


def test_ranks_calls_slices_and_graphs(cluster, compiled):
    before = free_cpus()
    with WorkerGroup(4, {"CPU": 0.25}, Shard, actor_args=[10]) as group:
        assert (len(group), group.get_resources_per_worker()) == (4, {"CPU": 0.25})
        assert group.execute(os.getenv, "LOCAL_RANK") == list("0123")
        assert group.execute_single(2, dict, func=ray.put(1), worker_index=2) == {
            "func": 1,
            "worker_index": 2,
        }
        assert ray.get(group[1:3].execute_async(os.getenv, "RANK")) == ["1", "2"]
        large = {"weights": np.ones(50_000), "sparse": torch.eye(2).to_sparse()}
        total = group.execute(lambda state, more: state["weights"].sum() + more, large, ray.put(1))
        assert total == [50_001] * 4
        with pytest.raises(ValueError, match="worker_index"):
            group.execute_single(4, int)
        with pytest.raises(ZeroDivisionError, match=r"ray::größe\(\)"):
            group.execute(größe)

        with InputNode() as inp:
            first = group[:2].bind("add", inp)
            dag = MultiOutputNode(
                [*group[2:].bind("add", first, scale=2), *group[:1].bind("total", tuple(first))]
            )
            with pytest.raises(ValueError, match="2 nodes for 4 workers"):
                group.bind("add", first)
        with compiled(dag) as graph:
            assert run(graph, 0) == [32, 35, 21]
    eventually(lambda: free_cpus() == before)
    group.shutdown()
    with pytest.raises(RuntimeError, match="shut down"):
        group.execute(int)


def test_a_group_that_does_not_start_holds_nothing(cluster):
    before = free_cpus()
    with pytest.raises(ValueError, match=r"can never fit.*room for 2"):
        WorkerGroup(num_workers=3, resources_per_worker={"CPU": 1})
    with pytest.raises(ray.exceptions.RayActorError, match="TypeError"):
        WorkerGroup(1, None, Shard, actor_args=["not a number"])
    with WorkerGroup(1, {"CPU": 2}), pytest.raises(TimeoutError, match="not placed"):
        WorkerGroup(1, timeout=0.3)
    eventually(lambda: free_cpus() == before)


def test_ray_trains_torch_backend_runs_ddp_on_gloo(cluster):
    from ray.train.torch import TorchConfig

    def gradient():
        import torch

        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([1.0 + 2 * torch.distributed.get_rank()])).backward()
        return torch.distributed.get_backend(), model.module.weight.grad.item()

    with WorkerGroup(2, {"CPU": 0.5}, backend=TorchConfig(backend="gloo")) as group:
        assert group.execute(gradient) == [("gloo", 2.0)] * 2
