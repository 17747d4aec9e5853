"""What the protocol needs from a way of moving tensors."""

import abc
from collections.abc import Callable, Sequence

import torch

from ray_asyncdag.transport.devices import packing

# Call before using a transfer's result. It blocks the caller, or only makes the GPU's stream wait.
Wait = Callable[[], object]


def no_wait() -> None:
    """For a transfer that is over, or queued on the stream that will use its result."""


class Transport(abc.ABC):
    """One rank's end of a group. All tensors are contiguous, on `device`, and not empty.

    One thread starts transfers; `abort` and `check` may be called from any other.
    """

    device: torch.device
    # False if tensors must be sent one by one, with their own shapes and dtypes.
    takes_packed_bytes = True
    # False if a send may still read its tensors after its Wait, unordered with later work.
    sends_in_place = True

    @abc.abstractmethod
    def send(self, tensors: Sequence[torch.Tensor], readers: Sequence[int]) -> Wait: ...

    @abc.abstractmethod
    def receive(self, tensors: Sequence[torch.Tensor], writer: int) -> Wait: ...

    def all_reduce(self, tensor: torch.Tensor, op: str) -> Wait:
        """In place. `op` is the name of a ReduceOp."""
        raise NotImplementedError

    def all_gather(self, result: torch.Tensor, tensor: torch.Tensor) -> Wait:
        """`tensor` is this rank's own part of `result`."""
        raise NotImplementedError

    def reduce_scatter(self, result: torch.Tensor, tensor: torch.Tensor, op: str) -> Wait:
        raise NotImplementedError

    def allocate(self, layout: packing.Layout) -> packing.Allocation:
        return packing.allocate(layout, self.device)

    def check(self) -> None:  # noqa: B027
        """Raises if a transfer has failed in the background."""

    @abc.abstractmethod
    def abort(self) -> None:
        """Makes a transfer that is blocked raise, and frees everything. It may take long."""
