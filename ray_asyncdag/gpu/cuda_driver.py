"""Calls the CUDA driver through NVIDIA's binding.

Unlike torch and CuPy, it has waits on memory, and gives up the GIL in every call.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver


class CudaError(RuntimeError):
    pass


def checked(outcome: tuple[Any, ...]) -> Any:
    """The binding returns a status, followed by the result if there is one."""
    if outcome[0] != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(outcome[0].name)
    return outcome[-1]


@functools.cache
def context_of(gpu: int) -> Any:
    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(gpu))))


@contextlib.contextmanager
def on_gpu(gpu: int) -> Iterator[None]:
    """Enters the context that torch uses, which a thread has only once torch has needed it."""
    checked(driver.cuCtxPushCurrent(context_of(gpu)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def ignore_captures_of_other_threads() -> None:
    """Otherwise, querying an event here would break a CUDA graph that a method is capturing."""
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    checked(driver.cuThreadExchangeStreamCaptureMode(mode))


def has_happened(event: int) -> bool:
    (status,) = driver.cuEventQuery(event)
    if status == driver.CUresult.CUDA_ERROR_NOT_READY:
        return False
    checked((status,))
    return True


def pin(address: int, size: int) -> None:
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    checked(driver.cuMemHostRegister(address, size, flags))


def unpin(address: int) -> None:
    checked(driver.cuMemHostUnregister(address))
