"""Opens, watches and closes the tensor groups that this actor has in one graph."""

import concurrent.futures
import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import ray
import torch

from ray_asyncdag.actor import thread_settings
from ray_asyncdag.actor.tensors import trials
from ray_asyncdag.base.background import logger, start_thread
from ray_asyncdag.compiler.tensor_plan import Channel, Group
from ray_asyncdag.gpu import own_gpu
from ray_asyncdag.protocol.actor_plan import TensorGroupPlan
from ray_asyncdag.transport.devices import gloo, nccl
from ray_asyncdag.transport.devices.communicator import CommunicatorTransport
from ray_asyncdag.transport.devices.transfer_stream import TransferStream
from ray_asyncdag.transport.devices.transport import Transport

_TRIAL_SECONDS = 15
_OPENING_SECONDS = 120
_CHECK_SECONDS = 1.0
_FINISHING_SECONDS = 3
_ABORTING_SECONDS = 10
# A graph that was just dropped gives up its place a moment later.
_HANDOVER_SECONDS = 2

# One order of transfers cannot span two graphs.
_only_graph = threading.Lock()


class DeviceGroups:
    def __init__(self, plan: TensorGroupPlan, process: int, name: str) -> None:
        if not _only_graph.acquire(timeout=_HANDOVER_SECONDS):
            raise ValueError(
                f"{name} is already in a live graph that uses NCCL or another tensor transport, "
                "and the transfers of two graphs could deadlock. Tear that graph down first, or "
                'use with_tensor_transport("shm") in one of them.'
            )
        self.transports: dict[int, Transport] = {}
        self._plan, self._process = plan, process
        self._gloo_rendezvous: dict[int, gloo.Rendezvous] = {}
        self._ipc_rendezvous: dict[int, Any] = {}
        self._transfers: TransferStream | None = None
        self.communicators: nccl.Communicators | None = None
        self._gpu: torch.device | None = None
        # A registered communicator is given the current stream, which must be the methods' one.
        self._settings = thread_settings.capture()
        self._opened: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._trials: dict[Group, trials.IpcTrial] = {}
        self._is_closed = threading.Event()

    def _led(self) -> list[Group]:
        return [group for group in self._plan.groups if group.processes[0] == self._process]

    def offer_trials(self) -> dict[int, Any]:
        """For each CUDA IPC group that this actor leads, what the other needs in order to join.

        Call where plain calls run, since their current device may decide which GPU is used.
        """
        channels = {group.channel for group in self._plan.groups}
        if channels != {Channel.GLOO} and own_gpu.survey()[0]:
            self._gpu = own_gpu.device()
        if self._gpu is not None and channels & {Channel.NCCL, Channel.IPC}:
            # After a restart, what a method made of half a tensor would live on in its actor.
            self._transfers = TransferStream(self._gpu, self._plan.overlaps, self._plan.restarts)
            self.communicators = (
                nccl.Communicators(self._transfers) if Channel.NCCL in channels else None
            )
        for group in self._led():
            if group.channel is Channel.IPC:
                from ray_asyncdag.transport.devices import ipc

                self._ipc_rendezvous[group.id] = ipc.Rendezvous()
        return {group: rendezvous.offer for group, rendezvous in self._ipc_rendezvous.items()}

    def run_trials(self, offers: dict[int, Any]) -> list[tuple[int, int, str]]:
        """The writer, the reader and the cause of each that failed."""
        for group in self._plan.groups:
            if group.channel is Channel.IPC and self._gpu is not None:
                rendezvous = self._ipc_rendezvous.get(group.id)
                self._trials[group] = trials.IpcTrial(self._gpu, offers[group.id], rendezvous)
        failures, deadline = [], time.monotonic() + _TRIAL_SECONDS
        for group, trial in self._trials.items():
            outcome = trial.outcome(0 if self._is_closed.is_set() else deadline - time.monotonic())
            if isinstance(outcome, str):
                failures.append((group.processes[0], group.processes[1], outcome))
            else:
                outcome.transfers = self._transfers
                self._add(group, outcome)
        return failures

    def make_offers(self) -> dict[int, Any]:
        """The same for the other groups. NCCL starts a thread for each, which only an init ends."""
        return {g.id: self._offer(g) for g in self._led() if g.channel is not Channel.IPC}

    def _offer(self, group: Group) -> Any:
        if group.channel is Channel.NCCL:
            assert self._gpu is not None
            with torch.cuda.device(self._gpu):
                return nccl.new_id()
        if group.channel is Channel.REGISTERED:
            return self._plan.registered[1].generate_communicator_id()
        if group.channel is Channel.GLOO:
            self._gloo_rendezvous[group.id] = gloo.Rendezvous(ray.util.get_node_ip_address())
            return self._gloo_rendezvous[group.id].offer
        return None

    def open(self, offers: dict[int, Any], on_fault: Callable[[str], None]) -> None:
        """On a thread of its own, because nothing can interrupt a user's Communicator."""

        def open_and_watch() -> None:
            with contextlib.suppress(concurrent.futures.InvalidStateError):
                try:
                    thread_settings.apply(self._settings)
                    self._open_all(offers)
                except Exception as error:
                    self._opened.set_exception(error)
                else:
                    self._opened.set_result(None)
                    self._watch(on_fault)

        start_thread("groups", open_and_watch)
        if not concurrent.futures.wait([self._opened], _OPENING_SECONDS).done:
            raise TimeoutError(
                f"The tensor groups did not form within {_OPENING_SECONDS} s. Check that the "
                "actors' hosts reach each other; NCCL_DEBUG=INFO shows what NCCL tries."
            )
        self._opened.result()

    def _open_all(self, offers: dict[int, Any]) -> None:
        ranks = {group: group.processes.index(self._process) for group in self._plan.groups}
        if self.communicators is not None and self._transfers is not None:
            on_nccl = [group for group in ranks if group.channel is Channel.NCCL]
            joined = self.communicators.join(
                [(offers[g.id], ranks[g], len(g.processes)) for g in on_nccl]
            )
            with trials.on_own_stream(self._transfers.device):
                for group, transport in zip(on_nccl, joined, strict=True):
                    self._add(group, transport)
                    self._warm_up(group, transport)
                self._transfers.wait_until_idle()
        for group, rank in ranks.items():
            if group.channel not in (Channel.NCCL, Channel.IPC):
                self._add(group, other := self._connect(group, rank, offers[group.id]))
                if other.takes_packed_bytes:
                    self._warm_up(group, other)

    def _add(self, group: Group, transport: Transport) -> None:
        self.transports[group.id] = transport
        if self._is_closed.is_set():
            self._abort_all()

    def _warm_up(self, group: Group, transport: Transport) -> None:
        rank, reduces = group.processes.index(self._process), group.id in self._plan.reducing
        trials.warm_up(transport, rank, self._plan.legs[group.id], reduces)

    def _connect(self, group: Group, rank: int, offer: Any) -> Transport:
        plan, size = self._plan, len(group.processes)
        if group.channel is Channel.GLOO:
            return gloo.GlooTransport(offer, rank, size)
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        if group.communicator is not None:
            communicator = plan.communicators[group.communicator]
            communicator.initialize(rank)
            gpu = None if communicator.get_transport_name() == "cpu" else self._gpu
            return CommunicatorTransport(communicator, gpu or torch.device("cpu"))
        module_name, kind = plan.registered
        device, stream = torch.device("cpu"), None
        if module_name != "cpu":
            module = getattr(torch, module_name)
            device, stream = (
                torch.device(module_name, module.current_device()),
                module.current_stream(),
            )
        handles = [plan.handles[process] for process in group.processes]
        return CommunicatorTransport(kind(size, offer, rank, handles, stream, False), device)

    def _watch(self, on_fault: Callable[[str], None]) -> None:
        """After a network error or a GPU fault, transfers neither end nor raise.

        Asking the GPU may block, so this is not the thread that has to rescue its streams.
        """
        try:
            while not self._is_closed.wait(_CHECK_SECONDS):
                if self._transfers is not None:
                    self._transfers.check()
                for transport in list(self.transports.values()):
                    transport.check()
        except Exception as error:
            on_fault(f"a transfer failed: {error}")

    def close(self, is_orderly: bool, on_closed: Callable[[], None]) -> None:
        """Returns at once. An orderly close first lets queued transfers end."""

        def close_all() -> None:
            try:
                if is_orderly and self._transfers is not None:
                    start_thread(
                        "groups", _logged, self._transfers.wait_until_idle, logging.DEBUG
                    ).join(_FINISHING_SECONDS)
            finally:
                self._abort_all()
                _only_graph.release()
                on_closed()

        self._is_closed.set()
        for trial in list(self._trials.values()):
            trial.cancel()
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self._opened.set_exception(RuntimeError("The graph ended while its groups formed."))
        start_thread("groups", close_all)

    def _abort_all(self) -> None:
        """Side by side, since freeing GPU memory waits for every transfer that is still stuck."""
        deadline = time.monotonic() + _ABORTING_SECONDS
        # NCCL's communicators are there from the start of their init, before any transport.
        aborts = [self.communicators.abort] if self.communicators is not None else []
        aborts += [rendezvous.close for rendezvous in _emptied(self._ipc_rendezvous)]
        aborts += [transport.abort for transport in _emptied(self.transports)]
        for thread in [start_thread("groups", _logged, abort, logging.ERROR) for abort in aborts]:
            thread.join(max(0, deadline - time.monotonic()))
        self._gloo_rendezvous.clear()


def _emptied(table: dict[int, Any]) -> list[Any]:
    """Two threads that do this at once never get the same value."""
    return [value for key in list(table) if (value := table.pop(key, None))]


def _logged(action: Callable[[], object], level: int) -> None:
    try:
        action()
    except Exception:
        logger.log(level, "Closing a tensor group failed.", exc_info=True)
