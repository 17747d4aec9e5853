"""Torch tensors as raw bytes in CPU memory. Nothing imports torch until a tensor arrives."""

import contextlib
import ctypes
import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ray_asyncdag import _native
from ray_asyncdag.gpu import own_gpu, pinning

if TYPE_CHECKING:
    import torch

# The dtype's name, shape, strides, requires_grad, and the device to land on.
Form = tuple[str, tuple[int, ...], tuple[int, ...], bool, str]
# A Form, the address of the bytes or 0 if they must be gathered, their size, and a tensor that
# keeps them alive. One that travels apart from its message has a number for a Form, and no bytes.
Encoding = tuple[Form | int, int, int, object]

# While a message is decoded, `find` gives the tensor with a number.
apart = threading.local()


def is_plain(value: Any) -> bool:
    """Whether bytes, a Form and its attributes say all there is to say about it."""
    torch: Any = sys.modules.get("torch")
    return (
        type(value) is getattr(torch, "Tensor", None)
        and (value.is_cpu or value.is_cuda)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )


def is_cupy_class(cls: type) -> bool:
    return cls.__module__ == "cupy" and cls.__name__ == "ndarray"


@functools.cache
def dtype_name(dtype: "torch.dtype") -> str:
    return str(dtype).removeprefix("torch.")


def describe(
    tensor: "torch.Tensor", target_device: str | Callable[[Any], Encoding | None] | None
) -> Encoding | None:
    """`target_device` is the `device` of `with_tensor_transport`, or None on an edge without it.

    On an edge between devices, it is a function that answers in place of this one.
    """
    if callable(target_device):
        return target_device(tensor)
    if not is_plain(tensor):
        return None
    requires_grad = tensor.requires_grad and target_device is None
    # Another thread may give the original other data, but not this one.
    tensor = tensor.detach()
    is_dense, strides = _layout_to_send(tensor)
    if target_device is None:
        device = "cpu" if tensor.is_cpu else str(tensor.device)
    else:
        device = tensor.device.type if target_device == "default" else target_device
    form = dtype_name(tensor.dtype), (*tensor.shape,), strides, requires_grad, device
    is_in_place = is_dense and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg())
    return form, tensor.data_ptr() if is_in_place else 0, tensor.nbytes, tensor


def _layout_to_send(tensor: "torch.Tensor") -> tuple[bool, tuple[int, ...]]:
    """Whether it has no gaps, and the strides. Those of a transposed one are worth keeping."""
    strides, expected = tensor.stride(), 1
    if not tensor.is_contiguous():
        for stride, size in sorted(zip(strides, tensor.shape, strict=True)):
            if size != 1 and stride != expected:
                return False, row_major_strides(tensor.shape)
            expected *= size
    return True, strides


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in reversed(shape[1:]):
        strides.append(strides[-1] * size)
    return tuple(reversed(strides))


def over(
    buffer: Any, dtype: "torch.dtype", shape: tuple[int, ...], strides: tuple[int, ...]
) -> "torch.Tensor":
    import torch

    tensor = torch.frombuffer(buffer, dtype=dtype)
    # Unlike view(), this leaves a tensor that autograd does not take for a view of another.
    return tensor if len(shape) == 1 else tensor.as_strided_(shape, strides)


def _bytes_at(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def gather(tensor: "torch.Tensor", address: int, lease: _native.Lease | None) -> None:
    """Copies from a GPU, or from memory with gaps, and returns once that is done."""
    if lease is None:
        # Outside a block the address may be misaligned.
        staged = _gathered(tensor, bytearray(tensor.nbytes))
        ctypes.memmove(address, staged.data_ptr(), tensor.nbytes)
        return
    with pinning.pinned(lease, tensor.device.index) if tensor.is_cuda else contextlib.nullcontext():
        _gathered(tensor, _bytes_at(address, tensor.nbytes))


def _gathered(tensor: "torch.Tensor", buffer: Any) -> "torch.Tensor":
    _, strides = _layout_to_send(tensor)
    return over(buffer, tensor.dtype, tensor.shape, strides).copy_(tensor)


def load(
    form: Form | int, address: int, lease: _native.Lease | None, is_alone: bool
) -> "torch.Tensor":
    """`lease` is the block that the bytes lie in, and `is_alone` whether anyone else can see it."""
    if isinstance(form, int):
        return apart.find(form)  # type: ignore[no-any-return]
    import torch

    name, shape, strides, requires_grad, device = form
    dtype = getattr(torch, name)
    size = math.prod(shape) * dtype.itemsize
    if lease is not None and device != "cpu":
        gpu = _device(device)
        with pinning.pinned(lease, gpu.index):
            tensor = over(_bytes_at(address, size), dtype, shape, strides).to(gpu)
    elif lease is not None and (found := _native.writable_view(lease, address, is_alone)):
        view, start = found
        tensor = over(memoryview(view)[start : start + size], dtype, shape, strides)  # type: ignore[arg-type]
    else:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
        ctypes.memmove(tensor.data_ptr(), address, size)
        if device != "cpu":
            tensor = tensor.to(_device(device))
    return tensor.requires_grad_() if requires_grad else tensor


def _device(name: str) -> "torch.device":
    import torch

    return own_gpu.device() if name == "cuda" else torch.device(name)
