"""The protocol of a tensor edge: announce, transmit, receive and assemble."""

import importlib
from typing import Any

import torch

from ray_asyncdag.channels import pickling, tensors
from ray_asyncdag.channels.devices import packing
from ray_asyncdag.channels.devices.packing import Description
from ray_asyncdag.channels.devices.transport import Transport, Wait, no_wait

# The value without its device tensors: None for a bare tensor, or else a pickle with its
# attachments and buffers, the places of the tensors, those of CuPy arrays, and the ObjectRefs,
# which are listed so that the host channel keeps them alive.
Rest = tuple[bytes, list[Any], list[Any], list[int], list[int], list[Any]] | None


def is_cupy_array(value: object) -> bool:
    return type(value).__module__ == "cupy" and type(value).__name__ == "ndarray"


class Announcer:
    """Does all that can fail on the writer's side, before readers hear of a transfer."""

    def __init__(self, transport: Transport, static_shape: bool, direct_return: bool) -> None:
        self._device = transport.device
        self._may_pack = transport.takes_packed_bytes
        self._static_shape, self._direct_return = static_shape, direct_return
        self._first_descriptions: tuple[Description, ...] | None = None

    def _travels(self, value: Any) -> bool:
        if tensors.is_plain(value):
            return bool(value.device.type == self._device.type)
        return self._device.type == "cuda" and is_cupy_array(value)

    def announce(
        self, value: Any, must_copy: bool
    ) -> tuple[tuple[Description, ...], Rest, list[torch.Tensor]]:
        """The last are the buffers to transmit."""
        if tensors.is_plain(value) and value.device == self._device and all(shape := value.shape):
            descriptions = packing.describe_one(value.dtype, shape)
            if self._static_shape:
                self._check_static(descriptions)
            return descriptions, None, [packing.ready(value, must_copy)]
        if self._direct_return and not self._travels(value):
            raise ValueError(
                f"An edge with _direct_return=True must return one {self._device.type} tensor, "
                f"not {type(value).__name__}. Leave that option out to send other values."
            )
        found, rest = self._cut(value)
        found = [tensor.to(self._device) for tensor in found]
        descriptions = packing.describe(found)
        if self._static_shape:
            self._check_static(descriptions)
        layout = packing.layout_of(descriptions, self._may_pack)
        return descriptions, rest, packing.pack(found, layout, must_copy)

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
) -> tuple[list[torch.Tensor], list[torch.Tensor], Wait]:
    """The buffers that are being filled, and the tensors that they will hold."""
    layout = packing.layout_of(descriptions, transport.takes_packed_bytes)
    buffers, received = transport.allocate(layout)
    return buffers, received, transport.receive(buffers, writer) if buffers else no_wait


def assemble(rest: Rest, received: list[torch.Tensor]) -> Any:
    if rest is None:
        return received[0]
    data, attachments, buffers, places, of_cupy, _ = rest
    for place, tensor in zip(places, received, strict=True):
        attachments[place] = tensor
    for place in of_cupy:
        attachments[place] = importlib.import_module("cupy").from_dlpack(attachments[place])
    return pickling.load(data, attachments, buffers)
