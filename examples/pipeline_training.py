"""One training step: two pipeline stages on a 1F1B schedule, times two data-parallel replicas.

The gradients are checked against a single process's. With --nccl it needs four GPUs.
"""

import argparse

import ray
import torch
from ray.dag import DAGNode, InputNode, MultiOutputNode

import ray_asyncdag
from ray_asyncdag import ReduceOp, allreduce

STAGES, REPLICAS, MICROBATCHES = 2, 2, 4
ROWS, WIDTH = 8, 16


def make_layers(stage: int) -> torch.nn.Module:
    torch.manual_seed(stage)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh())


@ray.remote(num_cpus=0)
class Stage:
    def __init__(self, stage: int, replica: int, device: str) -> None:
        self.layers = make_layers(stage).to(device)
        self.replica, self.device = replica, device
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def load(self, microbatch: int, batch: torch.Tensor) -> torch.Tensor:
        return batch[self.replica, microbatch].to(self.device)

    def forward(self, microbatch: int, inputs: torch.Tensor) -> torch.Tensor:
        inputs = inputs.detach().requires_grad_()
        self.saved[microbatch] = inputs, self.layers(inputs)
        return self.saved[microbatch][1].detach()

    def loss_gradient(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return 2 * (outputs - targets) / (outputs.numel() * MICROBATCHES)

    def backward(self, microbatch: int, gradient: torch.Tensor) -> torch.Tensor:
        inputs, outputs = self.saved.pop(microbatch)
        outputs.backward(gradient)
        return inputs.grad

    def take_gradients(self, _last_backward: torch.Tensor) -> torch.Tensor:
        flat = torch.cat([parameter.grad.flatten() for parameter in self.layers.parameters()])
        self.layers.zero_grad()
        return flat


def bind_pipeline(first: Stage, last: Stage, inp: DAGNode) -> list[DAGNode]:
    """Each actor runs its methods in bind order, so that order is the schedule."""

    def first_forward(microbatch: int) -> DAGNode:
        rows = first.load.bind(microbatch, inp.inputs)
        return first.forward.bind(microbatch, rows).with_tensor_transport("nccl")

    activations = [first_forward(0), first_forward(1)]
    for microbatch in range(MICROBATCHES):
        outputs = last.forward.bind(microbatch, activations[microbatch])
        gradient = last.loss_gradient.bind(outputs, last.load.bind(microbatch, inp.targets))
        passed_back = last.backward.bind(microbatch, gradient).with_tensor_transport("nccl")
        finished = first.backward.bind(microbatch, passed_back)
        if len(activations) < MICROBATCHES:
            activations.append(first_forward(len(activations)))
    return [first.take_gradients.bind(finished), last.take_gradients.bind(passed_back)]


def single_process_gradients(inputs: torch.Tensor, targets: torch.Tensor) -> list[torch.Tensor]:
    stages = [make_layers(stage) for stage in range(STAGES)]
    torch.nn.functional.mse_loss(torch.nn.Sequential(*stages)(inputs), targets).backward()
    return [torch.cat([p.grad.flatten() for p in stage.parameters()]) for stage in stages]


def main(uses_nccl: bool) -> None:
    placed = Stage.options(num_gpus=int(uses_nccl))
    device = "cuda" if uses_nccl else "cpu"
    replicas = [[placed.remote(s, r, device) for s in range(STAGES)] for r in range(REPLICAS)]
    with InputNode() as inp:
        gradients = [bind_pipeline(*stages, inp) for stages in replicas]
        averaged = [
            allreduce.bind(list(same), ReduceOp.AVG) for same in zip(*gradients, strict=True)
        ]
    dag = MultiOutputNode([ranks[0].with_tensor_transport("shm", "cpu") for ranks in averaged])

    with ray_asyncdag.compile(dag, tensor_backend="nccl" if uses_nccl else "gloo") as graph:
        for _ in range(3):
            inputs, targets = torch.randn(2, REPLICAS, MICROBATCHES, ROWS, WIDTH)
            results = ray.get(graph.execute(inputs=inputs, targets=targets))
            torch.testing.assert_close(results, single_process_gradients(inputs, targets))
    print("The gradients equal a single process's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nccl", action="store_true", help="use GPUs and NCCL in place of gloo")
    main(parser.parse_args().nccl)
