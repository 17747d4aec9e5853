"""The functions behind a Plan's tensor steps."""

import functools
from collections.abc import Callable
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag.channels.devices import collectives, edges
from ray_asyncdag.channels.devices.transport import Transport, Wait
from ray_asyncdag.compiler.plan import Step
from ray_asyncdag.compiler.tensor_plan import (
    Announce,
    Assemble,
    Ready,
    Receive,
    Reduce,
    Transmit,
    Vote,
)
from ray_asyncdag.errors import TransferError
from ray_asyncdag.runtime.actor.in_transit import Guard
from ray_asyncdag.runtime.actor.share import TensorShare
from ray_asyncdag.runtime.actor.side_thread import SideThread

Function = Callable[..., Any]
Shipment = tuple[list[Any], Guard]
Arrival = tuple[list[Any], list[Any], Wait | None]


class TensorSteps:
    """Steps are made before their groups are open, so they look their transports up later."""

    # Set once the actor has joined the graph.
    memory: _native.Memory

    def __init__(
        self, share: TensorShare, transports: dict[int, Transport], is_async: bool, has_lock: bool
    ) -> None:
        self._overlaps = share.overlaps
        self._transports = transports
        self._side_thread = SideThread() if is_async else None
        # Only with the lock can other calls be held back from tensors in transit.
        self._must_copy = share.overlaps or not has_lock
        self._writers: dict[int, tuple[edges.Announcer, Guard]] = {}
        self._unfinished: dict[int, Wait] = {}

    def function_for(self, step: Step) -> Function:
        match step.action:
            case Announce() as action:
                return functools.partial(self._announce, step.id, action)
            case Ready():
                return lambda descriptions: None
            case Transmit() as action:
                return self._blocking(functools.partial(self._transmit, action))
            case Receive() as action:
                return self._blocking(functools.partial(self._receive, action))
            case Assemble() as action:
                assemble = functools.partial(self._assemble, action)
                return self._blocking(assemble) if self._overlaps else assemble
            case Vote() as action:
                return functools.partial(self._vote, action)
            case Reduce() as action:
                return self._blocking(functools.partial(self._reduce, action))
        raise AssertionError(f"{step} was not lowered")

    def _blocking(self, function: Function) -> Function:
        """An async actor's loop must go on while a transfer waits for its peer."""
        return functools.partial(self._side_thread.run, function) if self._side_thread else function

    def _announce(self, step: int, action: Announce, value: Any) -> tuple[Any, Any, Shipment]:
        if step not in self._writers:
            transport = self._transports[action.group]
            self._writers[step] = (
                edges.Announcer(transport, action.hint, self.memory),
                Guard(self._must_copy or not transport.sends_in_place),
            )
        announcer, guard = self._writers[step]
        descriptions, rest, buffers = announcer.announce(value, guard.must_copy)
        # These replace what an execution left that failed between announcing and transmitting.
        guard.tensors, guard.snapshot = None if guard.must_copy else buffers, None
        return descriptions, rest, (buffers, guard)

    def _transmit(self, action: Transmit, shipment: Shipment, *ready: None) -> list[Any] | None:
        buffers, guard = shipment
        if guard.snapshot is not None:
            # The transfer has not begun, so it can send the snapshot and needs no correction.
            buffers = guard.snapshot
            guard.end()
        try:
            for leg in action.legs if buffers else ():
                wait = self._transports[leg.group].send(buffers, leg.readers)
                if guard.tensors:
                    wait()
        except Exception as error:
            raise _broken(error) from error
        return guard.end()

    def _receive(self, action: Receive, descriptions: Any, *ready: None) -> Arrival:
        try:
            # If the execution failed in between, no step has waited for the last one.
            if action.transfer in self._unfinished:
                self._unfinished[action.transfer]()
            transport = self._transports[action.leg.group]
            buffers, received, wait = edges.receive(transport, action.leg.writer, descriptions)
            if self._overlaps:
                self._unfinished[action.transfer] = wait
                return buffers, received, wait
            wait()
            return buffers, received, None
        except Exception as error:
            raise _broken(error) from error

    def _assemble(
        self,
        action: Assemble,
        rest: _native.Received,
        arrival: Arrival,
        correction: list[Any] | None,
    ) -> Any:
        buffers, received, wait = arrival
        try:
            if wait is not None:
                wait()
        except Exception as error:
            raise _broken(error) from error
        if correction is not None:
            for buffer, right in zip(buffers, correction, strict=True):
                buffer.copy_(right)
        if not action.is_last:
            received = [tensor.clone() for tensor in received]
        return edges.assemble(rest, received)

    def _vote(self, action: Vote, *values: Any) -> Any:
        collective, device = action.collective, self._transports[action.group].device
        return collectives.vote(
            collective.kind, collective.op, action.rank, len(collective.seats), device, values
        )

    def _reduce(self, action: Reduce, prepared: collectives.Prepared, *ballots: Any) -> Any:
        collectives.check_ballots(action.collective.kind, ballots)
        try:
            collectives.run(action.collective.kind, self._transports[action.group], prepared)
        except NotImplementedError:
            raise
        except Exception as error:
            raise _broken(error) from error
        return prepared.results[0] if len(prepared.results) == 1 else tuple(prepared.results)


def _broken(error: Exception) -> TransferError:
    return TransferError(f"{type(error).__name__}: {error}")
