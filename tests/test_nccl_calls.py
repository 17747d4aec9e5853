"""What can be checked of our NCCL calls without a GPU. None of it shows that they work."""

import ast
import contextlib
import importlib
import re
from unittest import mock

import pytest
import torch

from ray_asyncdag.channels.devices.cuda_lane import CudaLane
from tests.helpers import ROOT


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="needs the extra cupy-cuda13x; it needs no GPU")


def parameters_of(function):
    """Cython puts the signature in the docstring."""
    listed = re.search(r"\((.*)\)", function.__doc__.splitlines()[0]).group(1)
    return [p.strip() for p in listed.split(",") if p.strip() not in ("", "self")]


def test_each_use_of_cupy_names_something_real_with_enough_arguments(cupy):
    nccl = importlib.import_module("cupy.cuda.nccl")
    owners = {"nccl": nccl} | dict.fromkeys(["communicator", "group"], nccl.NcclCommunicator)
    tree = ast.parse((ROOT / "ray_asyncdag/channels/devices/nccl.py").read_text())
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


@pytest.fixture
def communicators(cupy, monkeypatch):
    """With a binding that only records its calls, and a stream at the address 99."""
    from ray_asyncdag.channels.devices import nccl

    monkeypatch.setattr(nccl, "nccl", mock.create_autospec(nccl.nccl))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: mock.Mock(cuda_stream=99))
    return nccl.Communicators(CudaLane(torch.device("cpu"), False, False))


def test_nccl_arguments_land_in_the_right_parameters(communicators):
    from cupy.cuda import nccl as real

    from ray_asyncdag.channels.devices import nccl

    class Recorder:
        def __getattr__(self, name):
            names = [p.split()[-1] for p in parameters_of(getattr(real.NcclCommunicator, name))]
            return lambda *args: calls.update({name: dict(zip(names, args, strict=True))})

    calls, small, large = {}, torch.ones(2, dtype=torch.float64), torch.ones(6, dtype=torch.float64)
    nccl.nccl.NcclCommunicator.return_value = Recorder()
    transport = nccl.NcclTransport(communicators, b"id", 0, 2)
    transport.send([small], [1])
    transport.receive([small], 1)
    transport._size = 3
    transport.receive([small], 2)
    transport.all_reduce(small, "AVG")
    transport.all_gather(large, small)
    transport.reduce_scatter(small, large, "MAX")

    little, big = small.data_ptr(), large.data_ptr()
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


def test_all_communicators_are_aborted_in_one_group(communicators):
    from ray_asyncdag.channels.devices import nccl

    binding = nccl.nccl
    transports = [nccl.NcclTransport(communicators, b"id", 0, 2) for _ in range(2)]
    binding.reset_mock()
    transports[0].abort()
    transports[1].check()
    with pytest.raises(RuntimeError, match="has ended"):
        transports[1].send([torch.ones(1)], [1])
    called = [name.split(".")[-1] for name, *_ in binding.mock_calls]
    assert called == ["groupStart", "abort", "abort", "groupEnd"]
