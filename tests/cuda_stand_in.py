"""Puts tests/native/cuda_stand_in.cpp in the CUDA driver's place, for good, in this process."""

import contextlib
import ctypes
import types

import torch

GPU = torch.device("cpu", 0)


def install(library_path):
    library = ctypes.CDLL(library_path, ctypes.RTLD_GLOBAL)

    def record_event():
        position = library.stand_in_queued()
        return types.SimpleNamespace(query=lambda: library.stand_in_done() >= position)

    stream = types.SimpleNamespace(cuda_stream=0, record_event=record_event)
    torch.cuda.current_stream = lambda _=None: stream
    torch.cuda.device = contextlib.nullcontext
    return library
