"""Arrays and tensors that are made in a graph's shared memory, so that sending them copies nothing.

csrc/codec/loans.cpp keeps later writes away from readers.
"""

import contextvars
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag.codec import tensors

# Smaller ones are copied faster than they are lent.
_SMALLEST_BYTES = 1 << 16

# In a graph's method, a weak reference to that graph's memory.
lender: contextvars.ContextVar[Callable[[], _native.Memory | None]] = contextvars.ContextVar(
    "ray_asyncdag.lender", default=lambda: None
)


def empty(shape: int | Iterable[int], dtype: Any = float) -> Any:
    """Like `numpy.empty`, or `torch.empty` for a torch dtype, but returning it copies nothing.

    Call it in a method of a graph. Anywhere else it gives an ordinary array.
    """
    return empty_in(lender.get()(), shape, dtype)


def empty_in(memory: _native.Memory | None, shape: Any, dtype: Any) -> Any:
    shape = tuple(shape) if hasattr(shape, "__iter__") else (shape,)
    count = 1
    for size in shape:
        if not hasattr(size, "__index__"):
            raise TypeError(
                f"The shape must be an integer or a tuple of integers, but it has {size!r}. "
                "Write it like empty((2, 3), dtype)."
            )
        if size < 0:
            raise ValueError(f"The shape must have no negative size, but it is {shape}.")
        count *= int(size)
    torch: Any = sys.modules.get("torch")
    if torch is not None and type(dtype) is torch.dtype:
        if (lease := _borrow(memory, count * dtype.itemsize)) is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return tensors.over(lease, dtype, shape, tensors.row_major_strides(shape))

    import numpy

    dtype = numpy.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(
            f"empty() cannot make an array of {dtype}, whose items lie outside the array. "
            "Choose a dtype of fixed size, or use numpy.empty."
        )
    return numpy.ndarray(shape, dtype, _borrow(memory, count * dtype.itemsize))


def _borrow(memory: _native.Memory | None, size: int) -> Any:
    return memory.lend(size) if memory and _SMALLEST_BYTES <= size <= memory.limit else None
