"""Tries NCCL, CUDA IPC and pinned memory between two processes, without Ray or a graph.

If a GPU test fails, this tells whether the host or the engine is at fault. Without a GPU it tries
gloo, which rehearses the script itself.
"""

import mmap
import multiprocessing
import multiprocessing.connection
import os
import sys
from typing import Any
from unittest import mock

import ray
import torch

from benchmarks.gpu_actors import variables_for_probe
from ray_asyncdag import _native
from ray_asyncdag.gpu import nccl_library
from ray_asyncdag.transport.devices import gloo, nccl
from ray_asyncdag.transport.devices.transfer_stream import TransferStream


def open_transport(kind: str, rank: int, pipe: Any) -> Any:
    def shared(make_offer: Any) -> Any:
        if rank == 1:
            return pipe.recv()
        pipe.send(offer := make_offer())
        return offer

    if kind == "gloo":
        rendezvous = gloo.Rendezvous("127.0.0.1")
        return gloo.GlooTransport(shared(lambda: rendezvous.offer), rank, 2), rendezvous
    from ray_asyncdag.transport.devices import ipc

    transfer_stream = TransferStream(torch.device("cuda", 0), overlaps=False, waits_on_cpu=True)
    if kind == "nccl":
        return nccl.Communicators(transfer_stream).join([(shared(nccl.new_id), rank, 2)])[0], None
    listening = ipc.Rendezvous() if rank == 0 else None
    offer = shared(lambda: listening.offer)
    return ipc.IpcTransport(transfer_stream, offer, listening), None


def run_rank(kind: str, rank: int, pipe: Any) -> None:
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
    from ray_asyncdag.gpu import cuda_driver

    file = _native.open_memfd("probe")
    os.ftruncate(file, 1 << 20)
    host = torch.frombuffer(mmap.mmap(file, 0), dtype=torch.uint8)
    with cuda_driver.on_gpu(0):
        cuda_driver.pin(host.data_ptr(), host.nbytes)
        assert host.copy_(torch.ones_like(host, device="cuda")).all()
        assert host.is_pinned()
        cuda_driver.unpin(host.data_ptr())


def print_versions(needs_gpu: bool) -> None:
    print("Python", sys.version, "Ray", ray.__version__, "torch", torch.__version__)
    for gpu in range(torch.cuda.device_count()):
        print("GPU", torch.cuda.get_device_name(gpu))
    print("NCCL", nccl_library.problem() or nccl_library.number_from("ncclGetVersion"))
    if needs_gpu and not torch.cuda.is_available():
        sys.exit("This host has a GPU, but this torch cannot use it.")


def main(kind: str, *words: str) -> None:
    if kind == "versions":
        print_versions(needs_gpu=bool(words))
        return
    if kind == "pinning":
        probe_pinning()
        return
    spawn, ranks = multiprocessing.get_context("spawn"), []
    for rank, pipe in enumerate(spawn.Pipe()):
        with mock.patch.dict(os.environ, variables_for_probe(rank, 2)):
            ranks.append(spawn.Process(target=run_rank, args=(kind, rank, pipe), daemon=True))
            ranks[-1].start()
    # A rank that fails would leave the other waiting.
    multiprocessing.connection.wait([process.sentinel for process in ranks])
    for process in ranks:
        process.join(10)
    sys.exit(any(process.exitcode != 0 for process in ranks))


if __name__ == "__main__":
    main(*sys.argv[1:])
