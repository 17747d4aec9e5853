"""Puts tests/native/cuda_stand_in.cpp in the CUDA driver's place, for good, in this process."""

import contextlib
import ctypes
import types

import torch

from ray_asyncdag.channels.devices.cuda_lane import CudaLane

GPU = torch.device("cpu", 0)


def install(library_path):
    library = ctypes.CDLL(library_path, ctypes.RTLD_GLOBAL)

    def record_event():
        position = library.stand_in_queued()
        return types.SimpleNamespace(query=lambda: library.stand_in_done() >= position)

    def queue(lane, tensors, start, reads):
        """On a GPU, torch reuses freed memory only behind what the stream has queued."""
        in_use.append(tensors)
        return real_queue(lane, tensors, start, reads)

    in_use, real_queue, CudaLane.queue = [], CudaLane.queue, queue
    stream = types.SimpleNamespace(cuda_stream=0, record_event=record_event)
    torch.cuda.current_stream = lambda _=None: stream
    torch.cuda.device = contextlib.nullcontext
    return library
