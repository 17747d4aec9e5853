"""Times tensor edges: the driver, a sender, a receiver, and one number back to the driver.

On a GPU each edge runs beside Ray's Compiled Graph, and NCCL also beside bare NCCL calls made by
the methods themselves. Without one, gloo runs beside bare gloo calls, and host memory beside Ray.
"""

import asyncio
import os
import sys
from time import perf_counter
from typing import Any

import ray
import torch
from ray.dag import DAGNode, InputNode, MultiOutputNode
from ray.experimental.collective import allreduce
from ray.experimental.util.types import ReduceOp

import ray_asyncdag
from benchmarks import timing
from benchmarks.engines import BARE, compile_on
from benchmarks.gpu_actors import options_for_gpu_actor

SIZES = (4, 100_000, 4_000_000, 64_000_000)
# Gloo's own time drifts by more than an edge adds to it, so the two take turns.
GLOO_TURNS = 5


@ray.remote(num_cpus=0)
class Rank:
    def __init__(self, device: str) -> None:
        self.device = device
        self.tensors = [torch.empty(0)] * 2

    def pid(self) -> int:
        return os.getpid()

    def resize(self, size: int) -> None:
        self.tensors = [torch.full((size // 4,), float(i), device=self.device) for i in (0, 1)]

    def make(self, which: int) -> torch.Tensor:
        return self.tensors[which]

    def read(self, tensor: torch.Tensor) -> float:
        """Reading a value makes the GPU's time count."""
        return tensor[-1].item()

    def make_dict(self, which: int) -> dict[str, Any]:
        return {"hidden": self.tensors[which], "step": which}

    def read_dict(self, value: dict[str, Any]) -> float:
        return self.read(value["hidden"])

    def offer(self) -> Any:
        if self.device == "cuda":
            from cupy.cuda import nccl

            return nccl.get_unique_id()
        from ray_asyncdag.transport.devices.gloo import Rendezvous

        self.rendezvous = Rendezvous("127.0.0.1")
        return self.rendezvous.offer

    def join(self, offer: Any, rank: int) -> None:
        if self.device == "cuda":
            from cupy.cuda import nccl

            self.group = nccl.NcclCommunicator(2, offer, rank)
        else:
            store = torch.distributed.TCPStore(*offer)
            self.group = torch.distributed.ProcessGroupGloo(store, rank, 2)

    def bare_send(self, which: int) -> None:
        self._transfer("send", self.tensors[which], peer=1)

    def bare_receive(self, which: int) -> float:
        tensor = torch.empty_like(self.tensors[which])
        self._transfer("recv", tensor, peer=0)
        return self.read(tensor)

    def bare_allreduce(self, which: int) -> float:
        """Like a graph's, it leaves its input unchanged."""
        self.group.allreduce(
            [tensor := self.tensors[which].clone()], torch.distributed.ReduceOp.MAX
        ).wait()
        return self.read(tensor)

    def _transfer(self, name: str, tensor: torch.Tensor, peer: int) -> None:
        if self.device == "cpu":
            getattr(self.group, name)([tensor], peer, 0).wait()
        else:
            stream = torch.cuda.current_stream().cuda_stream
            getattr(self.group, name)(tensor.data_ptr(), tensor.nbytes, 1, peer, stream)


def bind_bare(edge: str, inp: InputNode, sender: Any, receiver: Any) -> list[DAGNode]:
    if edge == "gloo allreduce":
        return [rank.bare_allreduce.bind(inp) for rank in (sender, receiver)]
    return [sender.bare_send.bind(inp), receiver.bare_receive.bind(inp)]


def bind_edge(edge: str, inp: InputNode, sender: Any, receiver: Any) -> list[DAGNode]:
    if edge == "gloo allreduce":
        results = allreduce.bind([sender.make.bind(inp), receiver.make.bind(inp)], ReduceOp.MAX)
        return [sender.read.bind(results[0]), receiver.read.bind(results[1])]
    if edge == "gloo dict":
        return [receiver.read_dict.bind(sender.make_dict.bind(inp).with_tensor_transport("nccl"))]
    tensor = sender.make.bind(inp)
    if edge == "to driver":
        return [tensor.with_tensor_transport("shm", "cpu")]
    transport = edge if edge in ("auto", "ipc") else "nccl"
    return [receiver.read.bind(ray_asyncdag.with_tensor_transport(tensor, transport))]


def compile_edge(engine: str, edge: str, sender: Any, receiver: Any, size: int) -> Any:
    with InputNode() as inp:
        bind = bind_bare if engine == BARE else bind_edge
        dag = MultiOutputNode(bind(edge, inp, sender, receiver))
    if engine == BARE or edge.startswith("gloo"):
        return ray_asyncdag.compile(dag, tensor_backend="gloo")
    return compile_on(engine, dag, False, size)


async def main(address: str, edge: str, seconds: str, *engines: str) -> None:
    ray.init(address, log_to_driver=False, logging_level="error")
    has_gpu = torch.cuda.is_available()
    options = [options_for_gpu_actor(rank, 2) if has_gpu else {} for rank in (0, 1)]
    ranks = [Rank.options(**each).remote("cuda" if has_gpu else "cpu") for each in options]
    pids = [os.getpid(), *ray.get([rank.pid.remote() for rank in ranks])]
    await asyncio.sleep(timing.SETTLE_SECONDS)
    if BARE in engines:
        offer = ranks[0].offer.remote()
        ray.get([actor.join.remote(offer, rank) for rank, actor in enumerate(ranks)])

    async def rounds(times: list[float], until: float) -> None:
        while True:
            which = len(times) % 2
            began = perf_counter()
            result = ray.get(graph.execute(which), timeout=60)[-1]
            times.append((ended := perf_counter()) - began)
            assert (result[-1] if edge == "to driver" else result) == which, "wrong result"
            del result
            if ended > until:
                return

    if edge.startswith("gloo"):
        runs = [(engine, size) for size in SIZES for engine in engines * GLOO_TURNS]
    else:
        runs = [(engine, size) for engine in engines for size in SIZES]
    for engine, size in runs:
        ray.get([rank.resize.remote(size) for rank in ranks])
        graph = compile_edge(engine, edge, *ranks, size)
        figures = await timing.measure(rounds, float(seconds), pids)
        timing.report(engine=engine, size=size, **figures)
        graph.teardown()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
