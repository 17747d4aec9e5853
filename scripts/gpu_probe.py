"""Tries NCCL, CUDA IPC and pinned memory between two processes, without Ray or a graph.

If a GPU test fails, this tells whether the host or the engine is at fault. Without a GPU it tries
gloo, which rehearses the script itself.
"""

import mmap
import multiprocessing
import os
import sys
from typing import Any

import torch

from benchmarks.gpu_actors import options_for_gpu_actor
from ray_asyncdag import _native
from ray_asyncdag.channels.devices import gloo
from ray_asyncdag.channels.devices.cuda_lane import CudaLane


def open_transport(kind: str, rank: int, pipe: Any) -> Any:
    def shared(make_offer: Any) -> Any:
        if rank == 1:
            return pipe.recv()
        pipe.send(offer := make_offer())
        return offer

    if kind == "gloo":
        meeting = gloo.Meeting("127.0.0.1")
        return gloo.GlooTransport(shared(lambda: meeting.offer), rank, 2), meeting
    from ray_asyncdag.channels.devices import ipc, nccl

    gpu = torch.device("cuda", rank % torch.cuda.device_count())
    lane = CudaLane(gpu, overlaps=False, waits_on_host=False)
    if kind == "nccl":
        return nccl.NcclTransport(nccl.Communicators(lane), shared(nccl.new_id), rank, 2), None
    listening = ipc.Meeting() if rank == 0 else None
    offer = shared(lambda: listening.offer)
    return ipc.IpcTransport(lane, offer, listening), None


def run_rank(kind: str, rank: int, pipe: Any) -> None:
    os.environ.update(options_for_gpu_actor(rank, 2).get("runtime_env", {}).get("env_vars", {}))
    transport, _meeting = open_transport(kind, rank, pipe)
    expected = torch.arange(1 << 20, device=transport.device)
    if rank == 0:
        transport.send([expected], [1])()
        pipe.recv()
    else:
        received = torch.empty_like(expected)
        transport.receive([received], 0)()
        assert torch.equal(received, expected)
        pipe.send("received")
    transport.abort()


def probe_pinning() -> None:
    from ray_asyncdag.channels.devices import cuda_driver

    file = _native.open_memfd("probe")
    os.ftruncate(file, 1 << 20)
    host = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
    with cuda_driver.on_gpu(0):
        cuda_driver.pin(host.data_ptr(), host.nbytes)
        assert host.copy_(torch.ones_like(host, device="cuda")).all()
        assert host.is_pinned()
        cuda_driver.unpin(host.data_ptr())


def main(kind: str) -> None:
    if kind == "pinning":
        probe_pinning()
        return
    spawn = multiprocessing.get_context("spawn")
    ranks = [
        spawn.Process(target=run_rank, args=(kind, rank, pipe), daemon=True)
        for rank, pipe in enumerate(spawn.Pipe())
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(25)
    sys.exit(any(rank.exitcode != 0 for rank in ranks))


if __name__ == "__main__":
    main(sys.argv[1])
