"""A learner sends its state_dict to rollout actors in one broadcast, and trains on meanwhile.

With --nccl it needs three GPUs.
"""

import argparse
import time

import ray
import torch

import ray_asyncdag
from ray_asyncdag import InputNode, MultiOutputNode

ROLLOUTS, STEPS = 2, 200


@ray.remote(num_cpus=0)
class Agent:
    def __init__(self, device: str) -> None:
        self.model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(20))).to(device)

    def weights(self, _step: int) -> dict[str, torch.Tensor]:
        return self.model.state_dict()

    @torch.no_grad()
    def train(self, step: int) -> None:
        """Changes the weights in place, which cannot reach those that are still in transit."""
        for parameter in self.model.parameters():
            parameter.fill_(step + 1)

    def roll_out(self, weights: dict[str, torch.Tensor]) -> float:
        self.model.load_state_dict(weights)
        return self.model[-1].bias[0].item()


def main(uses_nccl: bool) -> None:
    placed = Agent.options(num_gpus=int(uses_nccl))
    learner, *rollouts = (
        placed.remote("cuda" if uses_nccl else "cpu") for _ in range(1 + ROLLOUTS)
    )
    learner.train.remote(-1)
    with InputNode() as step:
        weights = learner.weights.bind(step).with_tensor_transport("nccl")
        learner.train.bind(step)
        dag = MultiOutputNode([rollout.roll_out.bind(weights) for rollout in rollouts])

    backend = "nccl" if uses_nccl else "gloo"
    with ray_asyncdag.compile(
        dag, tensor_backend=backend, _overlap_gpu_communication=True
    ) as graph:
        began = time.perf_counter()
        for step, versions in enumerate(graph.map(range(STEPS))):
            assert versions == [step] * ROLLOUTS
        took = (time.perf_counter() - began) / STEPS
    print(f"Each rollout saw each step's own weights, at {took * 1e3:.1f} ms a step.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", action="store_true", help="use GPUs and NCCL in place of gloo")
    main(parser.parse_args().nccl)
