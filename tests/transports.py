"""The transports that the tensor tests run on, and a Communicator as a user might write one."""

import asyncio
import collections
import ctypes
import dataclasses
import functools
import uuid

import pytest
import ray
import torch

import ray_asyncdag
from benchmarks.gpu_actors import options_for_gpu_actor
from ray_asyncdag import Communicator, InputNode
from tests import cuda_stand_in
from tests.helpers import Worker


@ray.remote(num_cpus=0)
class PostOffice:
    def __init__(self):
        self.boxes = collections.defaultdict(asyncio.Queue)

    async def post(self, box, data):
        self.boxes[box].put_nowait(data)

    async def collect(self, box):
        return await self.boxes[box].get()


@functools.cache
def post_office():
    return PostOffice.options(name="post office", get_if_exists=True).remote()


class PostalCommunicator(Communicator):
    send_stream = recv_stream = None
    is_destroyed = False

    def __init__(self, size, key, rank, handles, *_):
        self.key, self.rank, self.handles = key, rank, handles

    def initialize(self, rank):
        self.rank = rank

    def get_actor_handles(self):
        return self.handles

    def get_rank(self, actor):
        return self.handles.index(actor)

    def get_self_rank(self):
        return self.rank

    def get_world_size(self):
        return len(self.handles)

    def get_transport_name(self):
        return "accelerator"

    @classmethod
    def generate_communicator_id(cls):
        return uuid.uuid4().hex

    def send(self, value, peer_rank):
        data = ctypes.string_at(value.data_ptr(), value.nbytes)
        ray.get(post_office().post.remote((self.key, self.rank, peer_rank), data))

    def recv(self, shape, dtype, peer_rank, allocator=None):
        letter = post_office().collect.remote((self.key, peer_rank, self.rank))
        while not ray.wait([letter], timeout=0.1)[0]:
            assert not self.is_destroyed
        tensor = allocator(shape, dtype)
        ctypes.memmove(tensor.data_ptr(), ray.get(letter), tensor.nbytes)
        return tensor

    def _everybodys(self, value):
        for rank in range(len(self.handles)):
            self.send(value, rank)
        fresh = lambda *_: torch.empty_like(value)  # noqa: E731
        return [
            self.recv(value.shape, value.dtype, rank, fresh) for rank in range(len(self.handles))
        ]

    def allgather(self, send_buf, recv_buf):
        recv_buf.copy_(torch.cat(self._everybodys(send_buf)))

    def allreduce(self, send_buf, recv_buf, op):
        recv_buf.copy_(reduced(self._everybodys(send_buf), op.name))

    def reducescatter(self, send_buf, recv_buf, op):
        recv_buf.copy_(
            reduced(self._everybodys(send_buf), op.name).chunk(len(self.handles))[self.rank]
        )

    def destroy(self):
        self.is_destroyed = True


def reduced(tensors, op):
    combine = {"PRODUCT": torch.mul, "MAX": torch.maximum, "MIN": torch.minimum}.get(op, torch.add)
    total = functools.reduce(combine, tensors)
    return (total / len(tensors)).to(total.dtype) if op == "AVG" else total


def on_stand_ins(gpu_name, **options):
    """An actor whose CUDA and NCCL are those of tests/cuda_stand_in.py."""
    return _StandInWorker.options(**options).remote(cuda_stand_in.build(), gpu_name)


@ray.remote(num_cpus=0)
class _StandInWorker(Worker.__ray_actor_class__):
    def __init__(self, folder, gpu_name):
        super().__init__()
        cuda_stand_in.install(folder, gpu_name)


@dataclasses.dataclass(frozen=True)
class Kind:
    """`channel` is what the Plan must then have chosen."""

    channel: str
    transport: str = "nccl"
    device: str = "cpu"
    overlaps: bool = False
    uses_stand_ins: bool = False

    def actors(self, first_rank=0, count=3):
        ranks = range(first_rank, first_rank + count)
        if self.uses_stand_ins:
            return [on_stand_ins(rank) for rank in ranks]
        if self.device == "cpu":
            return [Worker.remote() for _ in ranks]
        return [Worker.options(**options_for_gpu_actor(rank, 4)).remote() for rank in ranks]

    def mark(self, node, *args, **kwargs):
        return ray_asyncdag.with_tensor_transport(node, self.transport, *args, **kwargs)

    def options(self, actors):
        options = {"_overlap_gpu_communication": self.overlaps}
        if self.channel == "gloo":
            options["tensor_backend"] = "gloo"
        if self.channel == "the given communicator":
            key = PostalCommunicator.generate_communicator_id()
            options["_default_communicator"] = PostalCommunicator(len(actors), key, None, actors)
        return options


def _on_gpu(name, *args, **kwargs):
    return pytest.param(Kind(*args, device="cuda", **kwargs), id=name, marks=pytest.mark.gpu)


def _on_stand_ins(name, *args, **kwargs):
    kind = Kind(*args, uses_stand_ins=True, **kwargs)
    return pytest.param(kind, id=f"stand-in-{name}", marks=pytest.mark.stand_in)


GLOO = Kind("gloo")
WITH_COLLECTIVES = [
    pytest.param(GLOO, id="gloo"),
    pytest.param(Kind("gloo", overlaps=True), id="gloo-overlap"),
    pytest.param(Kind("the given communicator"), id="communicator"),
    _on_stand_ins("nccl", "NCCL"),
    _on_stand_ins("nccl-overlap", "NCCL", overlaps=True),
    _on_gpu("nccl", "NCCL"),
    _on_gpu("nccl-overlap", "NCCL", overlaps=True),
]
ALL = [
    *WITH_COLLECTIVES,
    pytest.param(Kind("host memory", "shm"), id="host"),
    _on_gpu("staging", "host memory", "shm"),
    _on_stand_ins("ipc", "CUDA IPC", "ipc"),
    _on_stand_ins("ipc-overlap", "CUDA IPC", "ipc", overlaps=True),
    _on_gpu("ipc", "CUDA IPC", "ipc"),
    _on_gpu("ipc-overlap", "CUDA IPC", "ipc", overlaps=True),
]


def edge(kind, writer, make, readers, read, **hint):
    """The writer applies `make` to the input, and each reader applies `read` to the result."""
    with InputNode() as inp:
        value = kind.mark(writer.apply.bind(make, inp), **hint)
        return [reader.apply.bind(read, value) for reader in readers]
