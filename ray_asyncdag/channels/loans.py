"""Arrays and tensors that are made in a graph's shared memory, so that sending them copies nothing.

csrc/codec/loans.cpp keeps later writes away from readers.
"""

import contextvars
import math
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag.channels import tensors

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
    shape = _checked_shape(shape)
    torch: Any = sys.modules.get("torch")
    if type(dtype) is getattr(torch, "dtype", None):
        if (lease := _borrow(memory, shape, dtype.itemsize)) is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return tensors.over(lease, dtype, shape, tensors.row_major_strides(shape))

    import numpy

    dtype = numpy.dtype(dtype)
    if dtype.hasobject:
        raise TypeError(
            f"empty() cannot make an array of {dtype}, whose items lie outside the array. "
            "Choose a dtype of fixed size, or use numpy.empty."
        )
    return numpy.ndarray(shape, dtype, buffer=_borrow(memory, shape, dtype.itemsize))


def _checked_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if hasattr(shape, "__iter__") else [shape]))
    except TypeError:
        raise TypeError(
            f"The shape must be an integer or a tuple of integers, not {shape!r}. "
            "Write it like empty((2, 3), dtype)."
        ) from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"The shape must have no negative size, but it is {sizes}.")
    return sizes


def _borrow(memory: _native.Memory | None, shape: tuple[int, ...], item_bytes: int) -> Any:
    size = math.prod(shape) * item_bytes
    return memory.lend(size) if memory and _SMALLEST_BYTES <= size <= memory.limit else None
