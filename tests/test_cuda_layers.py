"""What can be checked of the thin CUDA layers without a GPU. None of it shows that they work."""

import ast
import concurrent.futures
import contextlib
import ctypes
import importlib
import re

import pytest
import torch

from ray_asyncdag.channels.devices import ipc
from ray_asyncdag.channels.devices.transport import no_wait
from tests.helpers import ROOT

CHANNELS = ROOT / "ray_asyncdag" / "channels"


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="needs the extra cupy-cuda13x; it needs no GPU")


def parameters_of(function):
    """Cython puts the signature in the docstring."""
    listed = re.search(r"\((.*)\)", function.__doc__.splitlines()[0]).group(1)
    return [p.strip() for p in listed.split(",") if p.strip() not in ("", "self")]


@pytest.mark.parametrize("path", ["devices/nccl.py", "devices/cuda_slots.py", "pinning.py"])
def test_each_use_of_cupy_names_something_real_with_enough_arguments(cupy, path):
    nccl, runtime = (importlib.import_module(f"cupy.cuda.{name}") for name in ("nccl", "runtime"))
    owners = {"nccl": nccl, "runtime": runtime, "_runtime()": runtime}
    owners |= dict.fromkeys(["communicator", "self._communicator", "group"], nccl.NcclCommunicator)
    tree = ast.parse((CHANNELS / path).read_text())
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    uses = [
        n for n in ast.walk(tree) if isinstance(n, ast.Attribute) and ast.unparse(n.value) in owners
    ]
    assert uses
    for use in uses:
        real = getattr(owners[ast.unparse(use.value)], use.attr)
        if use in calls and not any(isinstance(arg, ast.Starred) for arg in calls[use].args):
            parameters = parameters_of(real)
            required = sum("=" not in parameter for parameter in parameters)
            assert required <= len(calls[use].args) <= len(parameters), use.attr


def test_nccl_arguments_land_in_the_right_parameters(cupy):
    from ray_asyncdag.channels.devices import nccl

    class Recorder:
        def __getattr__(self, name):
            names = [
                p.split()[-1] for p in parameters_of(getattr(nccl.nccl.NcclCommunicator, name))
            ]
            return lambda *args: calls.update({name: dict(zip(names, args, strict=True))})

    calls, small, large = {}, torch.ones(2, dtype=torch.float64), torch.ones(6, dtype=torch.float64)
    transport = object.__new__(nccl.NcclTransport)
    transport._queue = lambda tensors, call, reads=True: call(Recorder(), 99)
    transport._rank, transport._size = 0, 2
    transport.send([small], [1])
    transport.receive([small], 1)
    transport._size = 3
    transport.receive([small], 2)
    transport.all_reduce(small, "AVG")
    transport.all_gather(large, small)
    transport.reduce_scatter(small, large, "MAX")

    real, little, big = nccl.nccl, small.data_ptr(), large.data_ptr()
    as_bytes = {"count": 16, "datatype": real.NCCL_UINT8, "stream": 99}
    as_doubles = {"datatype": real.NCCL_FLOAT64, "stream": 99}
    assert calls == {
        "send": {"sendbuf": little, "peer": 1, **as_bytes},
        "recv": {"recvbuf": little, "peer": 1, **as_bytes},
        "broadcast": {"sendbuff": little, "recvbuff": little, "root": 2, **as_bytes},
        "allGather": {"sendbuf": little, "recvbuf": big, **as_bytes},
        "allReduce": {
            "sendbuf": little,
            "recvbuf": little,
            "count": 2,
            "op": real.NCCL_AVG,
            **as_doubles,
        },
        "reduceScatter": {
            "sendbuf": big,
            "recvbuf": little,
            "recvcount": 2,
            "op": real.NCCL_MAX,
            **as_doubles,
        },
    }


class HostSlots:
    """Slots in this process's own memory, which leaves only the protocol to be tested."""

    device = torch.device("cpu")
    allocating = staticmethod(contextlib.nullcontext)

    def create(self, size, events):
        self.memory = torch.empty(size, dtype=torch.uint8)
        self.open(self.memory.data_ptr())
        return self.address

    def open(self, address):
        self.address = address

    def queue(self, tensors, start, reads):
        start(0)
        return no_wait

    def copy_in(self, offset, address, size, stream):
        ctypes.memmove(self.address + offset, address, size)

    def copy_out(self, address, offset, size, stream):
        ctypes.memmove(address, self.address + offset, size)

    def record(self, *_):
        pass

    wait = finish = close = record


def test_the_ipc_protocol_never_reuses_a_slot_early_and_notices_an_abort(monkeypatch):
    monkeypatch.setattr(ipc, "SLOT_BYTES", 64)
    meeting = ipc.Meeting()
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        connecting = other.submit(ipc.IpcTransport, HostSlots(), meeting.offer, None)
        writer, reader = ipc.IpcTransport(HostSlots(), meeting.offer, meeting), connecting.result()
        sent = [torch.arange(size) * size for size in (1, 8, 9, 1000, 3)]
        received = [torch.empty_like(tensor) for tensor in sent]
        receiving = other.submit(reader.receive, received, 0)
        writer.send(sent, [1])
        receiving.result()
        assert all(map(torch.equal, sent, received))

        blocked = other.submit(writer.send, sent, [1])
        reader.abort()
        with pytest.raises(ConnectionError):
            blocked.result()
        writer.abort()
