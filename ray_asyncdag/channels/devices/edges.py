"""The protocol of a tensor edge: announce, transmit, receive and assemble."""

import importlib
from typing import Any

import torch

from ray_asyncdag.channels import pickling, tensors
from ray_asyncdag.channels.devices import packing
from ray_asyncdag.channels.devices.packing import Description
from ray_asyncdag.channels.devices.transport import Transport, Wait

# The value without its device tensors: None for a bare tensor, or else a pickle with its
# attachments and buffers, the places of the tensors, those of CuPy arrays, and the ObjectRefs,
# which are listed so that the host channel keeps them alive.
Rest = tuple[bytes, list[Any], list[Any], list[int], list[int], list[Any]] | None


def is_cupy_array(value: object) -> bool:
    return type(value).__module__ == "cupy" and type(value).__name__ == "ndarray"


class Announcer:
    """Does all that can fail on the writer's side, before readers hear of a transfer."""

    def __init__(
        self,
        transport: Transport,
        must_copy: bool,
        may_reuse: bool,
        static_shape: bool,
        direct_return: bool,
    ) -> None:
        """`may_reuse` says that each transfer has ended before the next announcement."""
        self._device = transport.device
        self._may_reuse = may_reuse
        self._last: tuple[tuple[Description, ...], list[torch.Tensor]] | None = None
        self._is_on_cpu = self._device.type == "cpu"
        self._may_pack = transport.takes_packed_bytes
        self._must_copy = must_copy
        self._static_shape, self._direct_return = static_shape, direct_return
        self._first_descriptions: tuple[Description, ...] | None = None

    def _travels(self, value: Any) -> bool:
        if tensors.is_plain(value):
            return bool(value.is_cpu if self._is_on_cpu else value.device.type == self._device.type)
        return self._device.type == "cuda" and is_cupy_array(value)

    def __call__(self, value: Any) -> tuple[tuple[Description, ...], Rest, list[torch.Tensor]]:
        if self._last is not None and type(value) is torch.Tensor:
            descriptions, buffers = self._last
            if (
                value.shape == buffers[0].shape
                and value.dtype is buffers[0].dtype
                and self._travels(value)
            ):
                # A fresh buffer would cost page faults, on top of the copy.
                buffers[0].copy_(value.detach() if value.requires_grad else value)
                return descriptions, None, buffers
        rest: Rest = None
        if tensors.is_plain(value) and self._travels(value):
            found = [value]
        elif self._direct_return and not self._travels(value):
            raise ValueError(
                f"An edge with _direct_return=True must return one {self._device.type} tensor, "
                f"not {type(value).__name__}. Leave that option out to send other values."
            )
        else:
            found, rest = self._cut(value)
        found = [t if t.device == self._device else t.to(self._device) for t in found]
        descriptions = packing.describe(found)
        if self._static_shape:
            self._check_static(descriptions)
        layout = packing.layout_of(descriptions, self._may_pack)
        buffers = packing.pack(found, layout, self._must_copy)
        if self._may_reuse and self._must_copy:
            self._last = (descriptions, buffers) if rest is None and buffers else None
        return descriptions, rest, buffers

    def _cut(self, value: object) -> tuple[list[torch.Tensor], Rest]:
        data, attachments, buffers, refs = pickling.dump(
            value, lambda part: pickling.has_fast_path(part) or self._travels(part)
        )
        places = [place for place, part in enumerate(attachments) if self._travels(part)]
        of_cupy = [place for place in places if is_cupy_array(attachments[place])]
        for place in of_cupy:
            # DLPack orders CuPy's stream before torch's, but takes no negative strides.
            attachments[place] = torch.from_dlpack(attachments[place].copy())
        found = [attachments[place] for place in places]
        for place in places:
            attachments[place] = None
        return found, (data, attachments, buffers, places, of_cupy, refs)

    def _check_static(self, descriptions: tuple[Description, ...]) -> None:
        if self._first_descriptions is None:
            self._first_descriptions = descriptions
        if descriptions != self._first_descriptions:
            raise ValueError(
                f"An edge with _static_shape=True first sent {self._first_descriptions}, and now "
                f"has {descriptions}. Leave that option out: changing shapes costs nothing."
            )


def receive(
    transport: Transport, writer: int, descriptions: tuple[Description, ...]
) -> tuple[list[torch.Tensor], Wait | None]:
    layout = packing.layout_of(descriptions, transport.takes_packed_bytes)
    with transport.allocating():
        buffers, received = packing.allocate(layout, transport.device)
    return received, transport.receive(buffers, writer) if buffers else None


def assemble(rest: Rest, received: list[torch.Tensor]) -> Any:
    if rest is None:
        return received[0]
    data, attachments, buffers, places, of_cupy, _ = rest
    for place, tensor in zip(places, received, strict=True):
        attachments[place] = tensor
    for place in of_cupy:
        attachments[place] = importlib.import_module("cupy").from_dlpack(attachments[place])
    return pickling.load(data, attachments, buffers)
