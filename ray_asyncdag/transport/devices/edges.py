"""The protocol of a tensor edge: announce, transmit, receive and assemble.

The value goes in an ordinary message, with a number in place of each tensor that travels apart.
"""

import importlib
from typing import Any

import torch

from ray_asyncdag import _native
from ray_asyncdag.codec import tensors
from ray_asyncdag.compiler.tensor_plan import TensorHint
from ray_asyncdag.transport.devices import packing
from ray_asyncdag.transport.devices.packing import Description
from ray_asyncdag.transport.devices.transport import Transport, Wait, no_wait

Announcement = tuple[tuple[Description, ...], _native.Encoded | None, list[torch.Tensor]]


def from_cupy(array: Any) -> torch.Tensor:
    # DLPack orders CuPy's stream before torch's, but takes no negative strides.
    return torch.from_dlpack(array.copy())


def to_cupy(tensor: torch.Tensor) -> Any:
    return importlib.import_module("cupy").from_dlpack(tensor)


class Announcer:
    """Does all that can fail on the writer's side, before readers hear of a transfer."""

    def __init__(self, transport: Transport, hint: TensorHint, memory: _native.Memory) -> None:
        self._device, self._device_type = transport.device, transport.device.type
        self._may_pack = transport.takes_packed_bytes
        self._hint, self._memory = hint, memory
        self._first_descriptions: tuple[Description, ...] | None = None

    def announce(self, value: Any, must_copy: bool) -> Announcement:
        """The descriptions, the value's message or None for a bare tensor, and the buffers."""
        is_bare = tensors.is_plain(value) and not vars(value)
        if is_bare and value.device == self._device and all(value.shape):
            return self._describe([value]), None, [packing.ready(value, must_copy)]
        if self._hint.direct_return and not self._travels(value):
            raise ValueError(
                f"An edge with _direct_return=True must return one {self._device_type} tensor, "
                f"not {type(value).__name__}. Leave that option out to send other values."
            )
        found, rest = self._cut(value)
        descriptions = self._describe(found)
        layout = packing.layout_of(descriptions, self._may_pack)
        return descriptions, rest, packing.pack(found, layout, must_copy)

    def _travels(self, value: Any) -> bool:
        if tensors.is_plain(value):
            return bool(value.device.type == self._device_type)
        return self._device_type == "cuda" and tensors.is_cupy_class(type(value))

    def _cut(self, value: object) -> tuple[list[torch.Tensor], _native.Encoded]:
        found: list[torch.Tensor] = []
        # The codec may go through a value twice. Keeping each part keeps its id from being reused.
        numbers: dict[int, tuple[int, object]] = {}

        def set_apart(part: Any) -> tensors.Encoding | None:
            if id(part) not in numbers:
                if not self._travels(part):
                    return tensors.describe(part, self._hint.device)
                # A CuPy array's number is negative.
                is_torch = type(part) is torch.Tensor
                numbers[id(part)] = len(found) if is_torch else ~len(found), part
                tensor = part.detach() if is_torch else from_cupy(part)
                found.append(tensor if tensor.device == self._device else tensor.to(self._device))
            return numbers[id(part)][0], 0, 0, None

        return found, _native.Encoded(value, self._memory, set_apart)

    def _describe(self, found: list[torch.Tensor]) -> tuple[Description, ...]:
        descriptions = packing.describe(found)
        if self._first_descriptions is None:
            self._first_descriptions = descriptions
        if self._hint.static_shape and descriptions != self._first_descriptions:
            raise ValueError(
                f"An edge with _static_shape=True first sent {self._first_descriptions}, and now "
                f"has {descriptions}. Leave that option out: changing shapes costs nothing."
            )
        return descriptions


def receive(
    transport: Transport, writer: int, descriptions: tuple[Description, ...]
) -> tuple[list[torch.Tensor], list[torch.Tensor], Wait]:
    """The buffers that are being filled, and the tensors that they will hold."""
    layout = packing.layout_of(descriptions, transport.takes_packed_bytes)
    buffers, received = transport.allocate(layout)
    return buffers, received, transport.receive(buffers, writer) if buffers else no_wait


def assemble(rest: _native.Received, received: list[torch.Tensor]) -> Any:
    tensors.apart.find = lambda n: received[n] if n >= 0 else to_cupy(received[~n])
    try:
        value = rest.decode()
    finally:
        tensors.apart.find = None
    return received[0] if value is None and received else value
