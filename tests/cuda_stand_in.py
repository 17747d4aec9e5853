"""Puts the stand-ins of tests/native in the place of CUDA and NCCL, for good, in this process.

The "GPU" is the CPU. A torch operation first waits for the current stream, so it is ordered as a
kernel would be, and blocks as `.item()` would.
"""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
import threading
import types
from pathlib import Path

import torch

from ray_asyncdag.gpu import cuda_driver, nccl_library, own_gpu
from ray_asyncdag.transport.devices.transfer_stream import TransferStream
from tests.helpers import ROOT

GPU = torch.device("cpu")
# These do not touch a tensor's contents.
NO_KERNELS = {"__get__", "data_ptr", "empty", "numel", "set_", "untyped_storage", "is_contiguous"}

cuda = nccl = None
_local = threading.local()


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="stand-ins-")


@functools.cache
def build():
    """Returns the folder that has both libraries."""
    folder = Path(_folder().name)
    flags = "-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-Bsymbolic"
    compilers = [
        subprocess.Popen(["g++", *flags, f"-Wl,-soname,{name}", source, "-o", folder / name])
        for name, source in [
            ("libcuda.so.1", ROOT / "tests/native/cuda_stand_in.cpp"),
            ("libnccl.so.2", ROOT / "tests/native/nccl_stand_in.cpp"),
        ]
    ]
    assert [compiler.wait() for compiler in compilers] == [0, 0]
    return folder


def variable(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name)


class Stream:
    def __init__(self, device=None, number=None):
        self.cuda_stream = cuda.stand_in_new_stream() if number is None else number

    def record_event(self):
        # It has no `query`, which in torch would keep the GIL.
        return types.SimpleNamespace(cuda_event=cuda.stand_in_record(self.cuda_stream))

    def wait_stream(self, other):
        cuda.stand_in_wait(self.cuda_stream, ctypes.c_long(other.record_event().cuda_event))

    def synchronize(self):
        cuda.stand_in_synchronize(self.cuda_stream)


def current_stream(device=None):
    return getattr(_local, "stream", None) or Stream(number=0)


@contextlib.contextmanager
def using_stream(stream):
    before, _local.stream = current_stream(), stream
    try:
        yield
    finally:
        _local.stream = before


class InStreamOrder(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        if getattr(function, "__name__", "") not in NO_KERNELS:
            current_stream().synchronize()
        return function(*args, **(kwargs or {}))


def _keeping_memory(queue):
    """On a GPU, torch reuses freed memory only behind what the streams have queued."""
    in_use = []

    def queue_and_keep(transfer_stream, tensors, start, reads):
        in_use[:] = [
            (each, event) for each, event in in_use if not cuda.stand_in_has_happened(event)
        ]
        try:
            return queue(transfer_stream, tensors, start, reads)
        finally:
            if transfer_stream.unfinished:
                in_use.append((tensors, ctypes.c_long(transfer_stream.unfinished[-1].cuda_event)))

    return queue_and_keep


def install(folder, gpu_name):
    """Actors with the same `gpu_name` share a GPU."""
    global cuda, nccl
    cuda = ctypes.CDLL(folder / "libcuda.so.1", ctypes.RTLD_GLOBAL)
    # A CUDA build of torch has loaded the real library under the same name.
    nccl_library.FILE = folder / "libnccl.so.2"
    nccl = ctypes.CDLL(nccl_library.FILE, ctypes.RTLD_GLOBAL)
    cuda.stand_in_record.restype = ctypes.c_long

    def run_in_order(thread, run=threading.Thread.run):
        with InStreamOrder():
            run(thread)

    threading.Thread.run = run_in_order
    InStreamOrder().__enter__()
    TransferStream.queue = _keeping_memory(TransferStream.queue)
    cuda_driver.context_of = lambda _, real=cuda_driver.context_of: real(0)
    own_gpu.assigned_positions, own_gpu.device = lambda: [0], lambda: GPU
    torch.Tensor.record_stream = lambda *_: None
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid=gpu_name)
    torch.cuda.Stream, torch.cuda.stream = Stream, using_stream
    torch.cuda.current_stream, torch.cuda.device = current_stream, contextlib.nullcontext
