"""Calls the NCCL library that torch has loaded. The names and numbers are those of nccl.h.

CuPy's binding can make only blocking communicators, and NCCL cannot abort one of those while it
waits for a peer.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any

import torch

# The first that can abort several communicators as one group.
OLDEST_VERSION = 22200
IN_PROGRESS = 7
FILE = "librccl.so.1" if torch.version.hip else "libnccl.so.2"
DTYPES = {
    torch.int8: 0,
    torch.uint8: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
OPS = {"SUM": 0, "PRODUCT": 1, "MAX": 2, "MIN": 3, "AVG": 4}

_MAGIC, _UNDEFINED = 0xCAFEBEEF, -(2**31)


class NcclError(RuntimeError):
    pass


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class Config(ctypes.Structure):
    """As in the oldest version. Later ones take it, and use defaults for their own fields."""

    _fields_ = (
        *(("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int)),
        *(("cgaClusterSize", c_int), ("minCTAs", c_int), ("maxCTAs", c_int)),
        *(("netName", c_char_p), ("splitShare", c_int)),
    )


def non_blocking() -> Config:
    unset = [_UNDEFINED] * 3
    return Config(ctypes.sizeof(Config), _MAGIC, OLDEST_VERSION, 0, *unset, None, _UNDEFINED)


_ON_A_STREAM = c_void_p, c_void_p
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRankConfig": (POINTER(c_void_p), c_int, UniqueId, c_int, POINTER(Config)),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommCount": (c_void_p, POINTER(c_int)),
    "ncclCommAbort": (c_void_p,),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclSend": (c_void_p, c_size_t, c_int, c_int, *_ON_A_STREAM),
    "ncclRecv": (c_void_p, c_size_t, c_int, c_int, *_ON_A_STREAM),
    "ncclBroadcast": (c_void_p, c_void_p, c_size_t, c_int, c_int, *_ON_A_STREAM),
    "ncclAllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, *_ON_A_STREAM),
    "ncclAllGather": (c_void_p, c_void_p, c_size_t, c_int, *_ON_A_STREAM),
    "ncclReduceScatter": (c_void_p, c_void_p, c_size_t, c_int, c_int, *_ON_A_STREAM),
}


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(FILE)
    for name, parameters in SIGNATURES.items():
        getattr(library, name).argtypes = parameters
    library.ncclGetErrorString.restype = c_char_p
    return library


def checked(status: int) -> int:
    if status not in (0, IN_PROGRESS):
        reason = _library().ncclGetErrorString(status).decode()
        raise NcclError(f"NCCL failed: {reason}. NCCL_DEBUG=INFO shows what it tried.")
    return status


def call(name: str, *arguments: Any) -> None:
    checked(getattr(_library(), name)(*arguments))


def number_from(name: str, *arguments: Any) -> int:
    """For a function whose last parameter is where it puts a number."""
    call(name, *arguments, number := c_int())
    return number.value


@contextlib.contextmanager
def as_one_group() -> Iterator[None]:
    call("ncclGroupStart")
    try:
        yield
    finally:
        call("ncclGroupEnd")


def problem() -> str | None:
    """What rules out NCCL in this process."""
    try:
        version = number_from("ncclGetVersion")
    except (OSError, AttributeError):
        return "its torch brings no NCCL library"
    if version < OLDEST_VERSION:
        return f"its NCCL is {version // 10000}.{version // 100 % 100}, and 2.22 is needed"
    return None
