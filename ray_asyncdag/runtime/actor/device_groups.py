"""Opens, watches and closes the tensor groups that this actor has in one graph."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
import torch

from ray_asyncdag.channels.devices import gloo, own_gpu, packing
from ray_asyncdag.channels.devices.communicator import CommunicatorTransport
from ray_asyncdag.channels.devices.cuda_lane import CudaLane
from ray_asyncdag.channels.devices.transport import Transport
from ray_asyncdag.compiler.tensor_plan import Channel, Group, Leg
from ray_asyncdag.errors import IpcTrialError
from ray_asyncdag.runtime.actor import thread_settings
from ray_asyncdag.runtime.actor.share import TensorShare
from ray_asyncdag.runtime.background import logger

_OPENING_SECONDS = 120
_FINISHING_SECONDS = 3
_ABORTING_SECONDS = 10
# A graph that was just dropped gives up its place a moment later.
_HANDOVER_SECONDS = 2
_TRIAL_BYTES = 4096

# One order of transfers cannot span two graphs.
_only_graph = threading.Lock()


class DeviceGroups:
    def __init__(self, share: TensorShare, seat: int, name: str) -> None:
        if not _only_graph.acquire(timeout=_HANDOVER_SECONDS):
            raise ValueError(
                f"{name} is already in a live graph that uses NCCL or another tensor transport, "
                "and the transfers of two graphs could deadlock. Tear that graph down first, or "
                'use with_tensor_transport("shm") in one of them.'
            )
        self.transports: dict[int, Transport] = {}
        self._share, self._seat = share, seat
        self._meetings: dict[int, Any] = {}
        self._lane: CudaLane | None = None
        self._nccl: Any = None
        self._gpu: torch.device | None = None
        # A registered communicator is given the current stream, which must be the methods' one.
        self._settings = thread_settings.capture()
        self._opened: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._is_closed = False

    def make_offers(self) -> dict[int, Any]:
        """For each group that this actor leads, what the others need in order to join.

        Call where plain calls run, since their current device may decide which GPU is used.
        """
        if any(group.channel is not Channel.GLOO for group in self._share.groups):
            self._gpu = own_gpu.device() if own_gpu.survey()[0] else None
        return {g.id: self._offer(g) for g in self._share.groups if g.seats[0] == self._seat}

    def _offer(self, group: Group) -> Any:
        if group.channel is Channel.NCCL:
            from ray_asyncdag.channels.devices import nccl

            return nccl.new_id()
        if group.channel is Channel.REGISTERED:
            return self._share.registered[1].generate_communicator_id()
        if group.channel is Channel.COMMUNICATOR:
            return None
        if group.channel is Channel.GLOO:
            self._meetings[group.id] = gloo.Meeting(ray.util.get_node_ip_address())
        else:
            from ray_asyncdag.channels.devices import ipc

            self._meetings[group.id] = ipc.Meeting()
        return self._meetings[group.id].offer

    def open(self, offers: dict[int, Any]) -> None:
        """On a thread of its own, because nothing can interrupt an init whose peer has died."""

        def open_all() -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                try:
                    thread_settings.apply(self._settings)
                    for group in self._share.groups:
                        self._open(group, offers[group.id])
                except Exception as error:
                    self._opened.set_exception(error)
                else:
                    self._opened.set_result(None)

        _start_thread(open_all)
        if not concurrent.futures.wait([self._opened], _OPENING_SECONDS).done:
            raise TimeoutError(
                f"The tensor groups did not form within {_OPENING_SECONDS} s. Check that the "
                "actors' hosts reach each other; NCCL_DEBUG=INFO shows what NCCL tries."
            )
        self._opened.result()

    def _open(self, group: Group, offer: Any) -> None:
        rank = group.seats.index(self._seat)
        try:
            transport = self._connect(group, rank, offer)
            self.transports[group.id] = transport
            if self._is_closed:
                self._abort_all()
            if transport.takes_packed_bytes:
                _warm_up(
                    transport, rank, self._share.legs[group.id], group.id in self._share.reducing
                )
        except Exception as error:
            if group.channel is Channel.IPC:
                raise IpcTrialError(*group.seats, repr(error)) from error
            raise

    def _connect(self, group: Group, rank: int, offer: Any) -> Transport:
        share, size = self._share, len(group.seats)
        if group.channel is Channel.GLOO:
            return gloo.GlooTransport(offer, rank, size)
        if group.channel is Channel.NCCL:
            from ray_asyncdag.channels.devices import nccl

            self._nccl = self._nccl or nccl.Communicators(self._cuda_lane())
            return nccl.NcclTransport(self._nccl, offer, rank, size)
        if group.channel is Channel.IPC:
            from ray_asyncdag.channels.devices import ipc

            return ipc.IpcTransport(self._cuda_lane(), offer, self._meetings.get(group.id))
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        if group.communicator is not None:
            communicator = share.communicators[group.communicator]
            communicator.initialize(rank)
            gpu = None if communicator.get_transport_name() == "cpu" else self._gpu
            return CommunicatorTransport(communicator, gpu or torch.device("cpu"))
        module_name, kind = share.registered
        device, stream = torch.device("cpu"), None
        if module_name != "cpu":
            module = getattr(torch, module_name)
            device, stream = (
                torch.device(module_name, module.current_device()),
                module.current_stream(),
            )
        handles = [share.handles[seat] for seat in group.seats]
        return CommunicatorTransport(kind(size, offer, rank, handles, stream, False), device)

    def _cuda_lane(self) -> CudaLane:
        assert self._gpu is not None
        # After a restart, what a method made of half a tensor would live on in its actor.
        self._lane = self._lane or CudaLane(self._gpu, self._share.overlaps, self._share.restarts)
        return self._lane

    def check(self) -> None:
        if self._lane is not None:
            self._lane.check()
        for transport in list(self.transports.values()):
            transport.check()

    def close(self, is_orderly: bool, on_closed: Callable[[], None]) -> None:
        """Returns at once. An orderly close first lets queued transfers end."""

        def close_all() -> None:
            try:
                if is_orderly and self._lane is not None:
                    self._lane.finish(_FINISHING_SECONDS)
            finally:
                self._abort_all()
                _only_graph.release()
                on_closed()

        self._is_closed = True
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._opened.set_exception(RuntimeError("The graph ended while its groups formed."))
        _start_thread(close_all)

    def _abort_all(self) -> None:
        """Side by side, since freeing GPU memory waits for every transfer that is still stuck."""
        deadline = time.monotonic() + _ABORTING_SECONDS
        for thread in [_start_thread(self._abort, group_id) for group_id in list(self.transports)]:
            thread.join(max(0, deadline - time.monotonic()))
        self._meetings.clear()

    def _abort(self, group_id: int) -> None:
        try:
            if transport := self.transports.pop(group_id, None):
                transport.abort()
        except Exception:
            logger.exception("Closing a tensor group failed.")


def _start_thread(function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="ray_asyncdag-groups", daemon=True)
    thread.start()
    return thread


def _warm_up(transport: Transport, rank: int, legs: list[Leg], reduces: bool) -> None:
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
