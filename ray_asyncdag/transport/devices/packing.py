"""Turns a list of tensors into the few contiguous buffers that travel, and back."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ray_asyncdag.codec.tensors import dtype_name

# The name of the dtype, and the shape.
Description = tuple[str, tuple[int, ...]]
# The buffers to receive into, and the tensors that they then hold.
Allocation = tuple[list[torch.Tensor], list[torch.Tensor]]

# Below this, a transfer of its own costs more than a copy.
_LARGEST_PACKED = 1 << 20
# Packing has a fixed cost, of about three transfers.
_FEWEST_PACKED = 4
_ALIGNMENT = 64


def describe(tensors: Sequence[torch.Tensor]) -> tuple[Description, ...]:
    return tuple([describe_one(tensor.dtype, tensor.shape) for tensor in tensors])


@functools.lru_cache(maxsize=256)
def describe_one(dtype: torch.dtype, shape: torch.Size) -> Description:
    return dtype_name(dtype), (*shape,)


@dataclass(frozen=True)
class Layout:
    dtypes: list[torch.dtype]
    shapes: list[tuple[int, ...]]
    # The tensors that travel alone. Empty ones do not travel at all.
    alone: list[int]
    # For each of the others, its offset in one buffer of bytes.
    offsets: dict[int, int]
    packed_bytes: int


@functools.lru_cache(maxsize=256)
def layout_of(descriptions: tuple[Description, ...], may_pack: bool) -> Layout:
    dtypes = [getattr(torch, name) for name, _ in descriptions]
    shapes = [shape for _, shape in descriptions]
    sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in zip(dtypes, shapes, strict=True)]
    small = [index for index, size in enumerate(sizes) if 0 < size <= _LARGEST_PACKED]
    offsets, end = {}, 0
    for index in small if may_pack and len(small) >= _FEWEST_PACKED else ():
        offsets[index] = end
        end += -(-sizes[index] // _ALIGNMENT) * _ALIGNMENT
    alone = [index for index, size in enumerate(sizes) if size and index not in offsets]
    return Layout(dtypes, shapes, alone, offsets, end)


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Conjugation and negation, which a tensor may only be flagged with, are carried out."""
    detached = tensor.detach() if tensor.requires_grad else tensor
    return detached.clone(memory_format=torch.contiguous_format)


def ready(tensor: torch.Tensor, must_copy: bool) -> torch.Tensor:
    """With `must_copy`, later changes to the tensor do not reach the buffer."""
    if must_copy or tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous():
        return contiguous_copy(tensor)
    # Another thread may give the original other data during the transfer, but not this one.
    return tensor.detach()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """For a contiguous one. A dimension of size one may have any stride, which `view` refuses."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def pack(tensors: Sequence[torch.Tensor], layout: Layout, must_copy: bool) -> list[torch.Tensor]:
    buffers = [ready(tensors[index], must_copy) for index in layout.alone]
    if layout.offsets:
        # As bytes, since CUDA's `_foreach_copy_` lacks some types of eight bits and fewer.
        sources = [as_bytes(ready(tensors[index], False)) for index in layout.offsets]
        # Zeroed, so that the padding carries nothing of what the memory held before.
        packed = torch.zeros(layout.packed_bytes, dtype=torch.uint8, device=sources[0].device)
        places = zip(layout.offsets.values(), sources, strict=True)
        torch._foreach_copy_([packed[start : start + s.nbytes] for start, s in places], sources)
        buffers.append(packed)
    return buffers


def allocate(layout: Layout, device: torch.device) -> Allocation:
    shapes, dtypes = layout.shapes, layout.dtypes
    if len(shapes) == 1 and layout.alone:
        only = [torch.empty(size=shapes[0], dtype=dtypes[0], device=device)]
        return only, only
    inside, packed = {}, []
    if layout.offsets:
        packed = [torch.empty(layout.packed_bytes, dtype=torch.uint8, device=device)]
        inside = _inside(packed[0], layout)
    tensors = [
        inside[index] if index in inside else torch.empty(size=shape, dtype=dtype, device=device)
        for index, (dtype, shape) in enumerate(zip(dtypes, shapes, strict=True))
    ]
    return [tensors[index] for index in layout.alone] + packed, tensors


def _inside(packed: torch.Tensor, layout: Layout) -> dict[int, torch.Tensor]:
    """Not views, which autograd would treat as all changed when one of them is."""
    storage, device = packed.untyped_storage(), packed.device
    return {
        index: torch.empty(0, dtype=(dtype := layout.dtypes[index]), device=device).set_(
            storage, offset // dtype.itemsize, layout.shapes[index], ()
        )
        for index, offset in layout.offsets.items()
    }
