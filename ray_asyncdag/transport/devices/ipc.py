"""Tensors from one process to another through a ring of slots in the writer's device memory.

Each end queues its copy for a slot behind a wait for the other's, and then sends a byte. No wait is
queued before that byte has come, so a stream never waits for what its peer's CPU has yet to do.
Readers copy out, since users keep what they receive.
"""

import contextlib
import mmap
import select
import socket
import threading
import time
from collections.abc import Sequence

import torch

from ray_asyncdag.base.background import supervisor
from ray_asyncdag.transport import authentication, shared_memory
from ray_asyncdag.transport.devices import packing
from ray_asyncdag.transport.devices.cuda_slots import CudaSlots, Piece
from ray_asyncdag.transport.devices.transfer_stream import TransferStream
from ray_asyncdag.transport.devices.transport import Transport, Wait

SLOTS = 4
SLOT_BYTES = 16 << 20
_ALIGNMENT = 256
_LONGEST_HANDLE = 1024
_CLOSED_CHECK_SECONDS = 0.05
_DRAIN_CHECK_SECONDS = 0.005
_PEER_PATIENCE_SECONDS = 3


class Rendezvous:
    """The writer's socket, and the address that it offers to the reader."""

    def __init__(self) -> None:
        self.listener, self.offer = shared_memory.listen()

    def close(self) -> None:
        """Closing alone would not wake a thread that is waiting for the reader."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as knock:
            knock.connect(self.offer.path)
        self.listener.close()


def _connect(offer: shared_memory.Address, rendezvous: Rendezvous | None) -> socket.socket:
    if rendezvous is None:
        return shared_memory.connect(offer, 0)
    with rendezvous.listener, rendezvous.listener.accept()[0] as connection:
        connection.setblocking(False)
        supervisor.run(authentication.check_client(connection, offer.secret))
        return connection.dup()


def _fill_slots(tensors: Sequence[torch.Tensor], first: int) -> list[list[Piece]]:
    """The copies for each slot, from the one with that number on. Tensors may share a slot."""
    slots: list[list[Piece]] = []
    used = SLOT_BYTES
    for tensor in tensors:
        address, left = tensor.data_ptr(), tensor.nbytes
        while left:
            if used == SLOT_BYTES:
                slots.append([])
                used = 0
            size = min(left, SLOT_BYTES - used)
            slots[-1].append((address, (first + len(slots) - 1) % SLOTS * SLOT_BYTES + used, size))
            address, left = address + size, left - size
            used += -(-size // _ALIGNMENT) * _ALIGNMENT
    return slots


class IpcTransport(Transport):
    def __init__(
        self,
        transfers: TransferStream,
        offer: shared_memory.Address,
        rendezvous: Rendezvous | None,
    ) -> None:
        self.device = transfers.device
        self.transfers = transfers
        self._is_writer = rendezvous is not None
        # The writer may be a whole ring ahead.
        self._lead = self._credits = SLOTS if self._is_writer else 0
        self.slots_done = 0
        self._queueing = threading.Lock()
        with contextlib.ExitStack() as unless_open:
            self._socket = unless_open.enter_context(_connect(offer, rendezvous))
            self.slots = self._create_slots() if self._is_writer else self._open_slots()
            unless_open.pop_all()
        self._socket.settimeout(_CLOSED_CHECK_SECONDS)

    def _create_slots(self) -> CudaSlots:
        with shared_memory.new_file("ray_asyncdag-counters") as counters:
            counters.truncate(mmap.PAGESIZE)
            slots = CudaSlots(self.device.index, counters.fileno(), SLOTS * SLOT_BYTES, None)
            try:
                socket.send_fds(self._socket, [slots.handle], [counters.fileno()])
            except BaseException:
                slots.close()
                raise
            return slots

    def _open_slots(self) -> CudaSlots:
        handle, files, _, _ = socket.recv_fds(self._socket, _LONGEST_HANDLE, 1)
        if not files:
            raise ConnectionError("the writer of a CUDA IPC edge could not share its memory")
        with shared_memory.as_file(files[0]) as counters:
            return CudaSlots(self.device.index, counters.fileno(), SLOTS * SLOT_BYTES, handle)

    def send(self, tensors: Sequence[torch.Tensor], readers: Sequence[int]) -> Wait:
        return self._transfer(tensors)

    def receive(self, tensors: Sequence[torch.Tensor], writer: int) -> Wait:
        return self._transfer(tensors)

    def _transfer(self, tensors: Sequence[torch.Tensor]) -> Wait:
        def start(stream: int) -> None:
            for pieces in _fill_slots(tensors, self.slots_done):
                self._take_credit()
                self.slots_done = number = self.slots_done + 1
                self.slots.queue(pieces, number - self._lead, number, stream)
                self._socket.sendall(b".", socket.MSG_NOSIGNAL)

        with self._queueing:
            return self.transfers.queue(tensors, start, reads=self._is_writer)

    def _take_credit(self) -> None:
        self.transfers.raise_if_closed()
        while not self._credits:
            try:
                self._credits = len(self._socket.recv(SLOTS))
            except TimeoutError:
                self.transfers.raise_if_closed()
            else:
                if not self._credits:
                    raise ConnectionError("the other end of a CUDA IPC edge has gone")
        self._credits -= 1

    def allocate(self, layout: packing.Layout) -> packing.Allocation:
        return self.transfers.allocate(layout)

    def hang_up(self) -> None:
        """Makes the other end give up. Only for a trial, since it may then read anything."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def abort(self) -> None:
        self.transfers.close()
        with self._socket, contextlib.ExitStack() as closing:
            # Merely closing would leave the socket open in a forked child.
            closing.callback(self._socket.shutdown, socket.SHUT_RDWR)
            closing.callback(self.slots.close)
            self._free_stream()
            if self._is_writer:
                # Freeing memory that the reader still has open is undefined, so it closes first.
                self._has_peer_gone(None)

    def _free_stream(self) -> None:
        """A live peer will count what this end waits for. For any other, this CPU has to."""
        deadline = time.monotonic() + _PEER_PATIENCE_SECONDS
        while self._queueing.locked() or not self.slots.has_counted_to(self.slots_done):
            # Again and again, since the peer's GPU may still write a smaller count.
            if self._has_peer_gone(0) or time.monotonic() > deadline:
                self.slots.count_for_peer(self.slots_done)
                # Only now, since it may block while the stream is stuck. A stream that has failed
                # never counts.
                if not self._queueing.locked() and self.transfers.is_idle():
                    return
            time.sleep(_DRAIN_CHECK_SECONDS)

    def _has_peer_gone(self, milliseconds: int | None) -> bool:
        watch = select.poll()
        watch.register(self._socket, select.POLLRDHUP)
        return bool(watch.poll(milliseconds))
