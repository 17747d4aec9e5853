"""First transfers over a new transport. None uses a stream of the user's, since one may hang."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ray_asyncdag.base.background import start_thread
from ray_asyncdag.compiler.tensor_plan import Leg
from ray_asyncdag.transport.devices import packing
from ray_asyncdag.transport.devices.transfer_stream import TransferStream
from ray_asyncdag.transport.devices.transport import Transport

_TRIAL_BYTES = 4096


@contextlib.contextmanager
def on_own_stream(gpu: torch.device) -> Iterator[None]:
    with torch.cuda.device(gpu), torch.cuda.stream(torch.cuda.Stream(gpu)):
        yield


def warm_up(transport: Transport, rank: int, legs: Sequence[Leg], reduces: bool) -> None:
    """The first transfer each way connects and may block, and some GPUs only claim peer access."""
    pattern = (torch.arange(_TRIAL_BYTES, device=transport.device) % 251).to(torch.uint8)
    for leg in legs:
        if leg.writer == rank:
            transport.send([pattern], leg.readers)()
            continue
        (received,), _ = transport.allocate(packing.layout_of(packing.describe([pattern]), True))
        transport.receive([received], leg.writer)()
        if not torch.equal(received, pattern):
            raise RuntimeError("A trial transfer arrived with the wrong contents.")
    if reduces:
        transport.all_reduce(pattern.float(), "SUM")()


class IpcTrial:
    """Opens one end of a CUDA IPC edge and tries it, on a thread and a stream of its own."""

    def __init__(self, gpu: torch.device, offer: Any, rendezvous: Any) -> None:
        self._transfers = TransferStream(gpu, overlaps=False, waits_on_cpu=True)
        self._failure = "it did not end in time"
        self._transport: Any = None
        self._lock = threading.Lock()
        self._has_ended = threading.Event()
        start_thread("groups", self._run, offer, rendezvous)

    def outcome(self, seconds: float) -> Any:
        """The open transport, or a text that says why there is none."""
        self._has_ended.wait(seconds)
        with self._lock:
            self._transfers.close()
            return self._transport or self._failure

    def cancel(self) -> None:
        self._has_ended.set()

    def _run(self, offer: Any, rendezvous: Any) -> None:
        from ray_asyncdag.transport.devices import ipc

        transport = None
        try:
            with on_own_stream(self._transfers.device):
                transport = ipc.IpcTransport(self._transfers, offer, rendezvous)
                warm_up(transport, int(rendezvous is None), [Leg(0, 0, (1,))], reduces=False)
            with self._lock:
                self._transfers.raise_if_closed()
                self._transport, transport = transport, None
        except Exception as error:
            self._failure = repr(error)
        self._has_ended.set()
        if transport is not None:
            transport.hang_up()
            transport.abort()
