"""CPU torch tensors as raw bytes. Nothing imports torch until a tensor arrives."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# The dtype's name, shape, strides and requires_grad.
Form = tuple[str, tuple[int, ...], tuple[int, ...], bool]


def is_plain(value: Any) -> bool:
    """Whether bytes and a Form say all there is to say about it."""
    torch = sys.modules.get("torch")
    return (
        type(value) is getattr(torch, "Tensor", None)
        and value.is_cpu
        and value.layout is torch.strided  # type: ignore[union-attr]
        and not (value.is_quantized or value.is_nested or vars(value))
    )


def describe(tensor: "torch.Tensor") -> tuple["torch.Tensor", int, int, Form] | None:
    """A tensor that owns the bytes without gaps, their address and size, and the Form."""
    if not is_plain(tensor):
        return None
    dense = tensor
    if tensor.is_conj() or tensor.is_neg() or not (tensor.is_contiguous() or _is_dense(tensor)):
        dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    form = (
        str(dense.dtype)[len("torch.") :],
        (*dense.shape,),
        dense.stride(),
        tensor.requires_grad,
    )
    return dense, dense.data_ptr(), dense.nbytes, form


def _is_dense(tensor: "torch.Tensor") -> bool:
    """True for a transposed or channels-last tensor, whose layout is worth keeping."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def wrap(buffer: memoryview, form: Form) -> "torch.Tensor":
    import torch

    dtype, shape, strides, requires_grad = form
    tensor = torch.frombuffer(buffer, dtype=getattr(torch, dtype))
    if len(shape) != 1:
        # Unlike view(), this leaves a tensor that autograd does not take for a view of another.
        tensor.as_strided_(shape, strides)
    return tensor.requires_grad_() if requires_grad else tensor


def new(form: Form) -> tuple["torch.Tensor", int]:
    """An empty tensor, and the address that its bytes go to."""
    import torch

    dtype, shape, strides, requires_grad = form
    tensor = torch.empty_strided(
        shape, strides, dtype=getattr(torch, dtype), device="cpu", requires_grad=requires_grad
    )
    return tensor, tensor.data_ptr()
