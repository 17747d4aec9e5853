"""The functions behind a Plan's tensor steps."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any

from ray_asyncdag.channels.devices import collectives, edges
from ray_asyncdag.channels.devices.gloo import GlooTransport
from ray_asyncdag.channels.devices.transport import Transport, Wait
from ray_asyncdag.compiler.plan import Step
from ray_asyncdag.compiler.tensor_plan import Announce, Assemble, Receive, Reduce, Transmit, Vote
from ray_asyncdag.errors import TransferError
from ray_asyncdag.runtime.actor.share import TensorShare

Function = Callable[..., Any]


class TensorSteps:
    """Steps are made before their groups are open, so they look their transports up later."""

    def __init__(
        self, share: TensorShare, transports: dict[int, Transport], is_async: bool
    ) -> None:
        self._share = share
        self._transports = transports
        self._is_async = is_async
        self._unfinished: dict[int, Wait] = {}

    def function_for(self, step: Step) -> Function:
        match step.action:
            case Announce() as action:
                announcer = functools.cache(functools.partial(self._announcer, action))
                return lambda value: announcer()(value)
            case Transmit() as action:
                return self._blocking(functools.partial(self._transmit, action))
            case Receive() as action:
                return self._blocking(functools.partial(self._receive, action))
            case Assemble():
                return self._blocking(self._assemble)
            case Vote() as action:
                return functools.partial(self._vote, action)
            case Reduce() as action:
                return self._blocking(functools.partial(self._reduce, action))
        raise AssertionError(f"{step} was not lowered")

    def _blocking(self, function: Function) -> Function:
        """An async actor's loop must go on while a transfer waits for its peer."""
        return functools.partial(asyncio.to_thread, function) if self._is_async else function

    def _announcer(self, action: Announce) -> edges.Announcer:
        transport = self._transports[action.group]
        must_copy = self._is_async or self._share.copies_before_sending(action.group)
        may_reuse = isinstance(transport, GlooTransport) and not self._share.overlaps
        hint = action.hint
        return edges.Announcer(
            transport, must_copy, may_reuse, hint.static_shape, hint.direct_return
        )

    def _transmit(self, action: Transmit, buffers: list[Any]) -> None:
        try:
            for leg in action.legs if buffers else ():
                wait = self._transports[leg.group].send(buffers, leg.readers)
                if not self._share.overlaps:
                    wait()
        except Exception as error:
            raise _broken(error) from error

    def _receive(self, action: Receive, descriptions: Any) -> tuple[list[Any], Wait | None]:
        try:
            # If the execution failed in between, no step has waited for the last one.
            if (abandoned := self._unfinished.pop(action.transfer, None)) is not None:
                abandoned()
            transport = self._transports[action.leg.group]
            received, wait = edges.receive(transport, action.leg.writer, descriptions)
            if wait is not None and self._share.overlaps:
                self._unfinished[action.transfer] = wait
                return received, wait
            if wait is not None:
                wait()
            return received, None
        except Exception as error:
            raise _broken(error) from error

    def _assemble(self, rest: edges.Rest, arrival: tuple[list[Any], Wait | None]) -> Any:
        received, wait = arrival
        if wait is not None:
            try:
                wait()
            except Exception as error:
                raise _broken(error) from error
        return edges.assemble(rest, received)

    def _vote(self, action: Vote, *values: Any) -> Any:
        collective, device = action.collective, self._transports[action.group].device
        return collectives.vote(
            collective.kind, collective.op, len(collective.seats), device, values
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
