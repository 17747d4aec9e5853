"""The functions behind a Plan's tensor steps."""

import functools
from collections.abc import Callable
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag.actor.tensors.in_transit import InTransit
from ray_asyncdag.actor.tensors.side_thread import SideThread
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
from ray_asyncdag.protocol.actor_plan import TensorGroupPlan
from ray_asyncdag.transport.devices import collectives, edges
from ray_asyncdag.transport.devices.transport import Transport, Wait

Function = Callable[..., Any]
Shipment = tuple[list[Any], InTransit]
Arrival = tuple[list[Any], list[Any], Wait | None]


class TensorSteps:
    """Steps are made before their groups are open, so they look their transports up later."""

    # Set once the actor has joined the graph.
    memory: _native.Memory

    def __init__(
        self,
        plan: TensorGroupPlan,
        transports: dict[int, Transport],
        is_async: bool,
        has_lock: bool,
    ) -> None:
        self._overlaps = plan.overlaps
        self._transports = transports
        self._side_thread = SideThread() if is_async else None
        # Only with the lock can other calls be held back from tensors in transit.
        self._must_copy = plan.overlaps or not has_lock
        self._writers: dict[int, tuple[edges.Announcer, InTransit]] = {}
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
                InTransit(self._must_copy or not transport.sends_in_place),
            )
        announcer, in_transit = self._writers[step]
        descriptions, rest, buffers = announcer.announce(value, in_transit.must_copy)
        # These replace what an execution left that failed between announcing and transmitting.
        in_transit.tensors, in_transit.snapshot = None if in_transit.must_copy else buffers, None
        return descriptions, rest, (buffers, in_transit)

    def _transmit(self, action: Transmit, shipment: Shipment, *ready: None) -> list[Any] | None:
        buffers, in_transit = shipment
        if in_transit.snapshot is not None:
            # The transfer has not begun, so it can send the snapshot and needs no correction.
            buffers = in_transit.snapshot
            in_transit.end()
        try:
            for leg in action.legs if buffers else ():
                wait = self._transports[leg.group].send(buffers, leg.readers)
                if in_transit.tensors:
                    wait()
        except Exception as error:
            raise _broken(error) from error
        return in_transit.end()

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
            collective.kind, collective.op, action.rank, len(collective.processes), device, values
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
