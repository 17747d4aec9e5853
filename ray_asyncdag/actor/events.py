"""The slow paths that a native program calls back into."""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ray_asyncdag import _native
from ray_asyncdag._ray import this_actor
from ray_asyncdag.actor import profilers
from ray_asyncdag.actor.finishers import Finishers
from ray_asyncdag.actor.iterators import ItemIterator
from ray_asyncdag.actor.tensors import in_transit
from ray_asyncdag.base.batches import rows_of
from ray_asyncdag.base.identity import Identity
from ray_asyncdag.codec import loans
from ray_asyncdag.errors import GraphMemoryError, TransferError
from ray_asyncdag.protocol import failures
from ray_asyncdag.protocol.actor_plan import ActorPlan
from ray_asyncdag.protocol.control import ControlConnection, HeldRefs, Signal


class ProgramEvents:
    def __init__(
        self,
        plan: ActorPlan,
        identity: Identity,
        memory: _native.Memory,
        control: ControlConnection,
        on_quiet: Callable[[], None],
    ) -> None:
        self._actor_name = plan.name
        self._steps = {step.id: step for step in plan.steps}
        self._memory = memory
        self._control = control
        self.crash_reason = ""
        self.span_listener = profilers.span_listener(this_actor.instance(), plan.steps)
        self.finishers = Finishers(plan, identity, on_quiet, self.crash)
        self.finish, self.cancel_calls = self.finishers.add, self.finishers.cancel_calls
        self.iterate = functools.partial(ItemIterator, self.finishers)
        self._held_refs: list[HeldRefs] = []
        self._refs_lock = threading.Lock()

    def _name_of(self, step: int) -> str:
        return f"{self._actor_name}.{self._steps[step].method}"

    def switch_to_graph(self) -> None:
        """Runs before a step, unless the last step in this process was of the same graph."""
        loans.lender.set(weakref.ref(self._memory))
        in_transit.protect(may_wait=False)

    def split_returns(self, step: int, result: Any) -> tuple[Any, ...]:
        expected = self._steps[step].num_returns
        is_sequence = isinstance(result, Sequence) and not isinstance(result, str | bytes)
        if not is_sequence and not getattr(result, "shape", None):
            got = f"one value of type {type(result).__name__}"
        elif len(values := tuple(result)) != expected:
            got = f"{len(values)} values"
        else:
            return values
        raise ValueError(
            f"{self._name_of(step)} has num_returns={expected}, but returned {got}. "
            f"Return a tuple of {expected} values."
        )

    def split_batch(self, step: int, result: Any, count: int) -> list[Any]:
        return rows_of(self._name_of(step), result, count)

    def describe(self, step: int, error: BaseException) -> failures.Report | None:
        if this_actor.is_exit_request(error):
            # To the graph it is dead at once, however long the process takes to end.
            self._memory.leave()
            self._control.finish_sending()
            this_actor.end()
            return None
        if isinstance(error, TransferError):
            self.crash(f"{self._name_of(step)} failed: {error}")
            return None
        return failures.describe(self._name_of(step), error)

    def crash(self, reason: str) -> None:
        """Ends the graph. The driver asks for the reason, unless it finds that an actor died."""
        if not self._memory.has_left:
            self.crash_reason = reason
            self._memory.leave()
            self._control.send(Signal.CRASHED)

    def stopped(self, execution: int) -> None:
        self._control.send(Signal.STOPPED, execution)

    def short_of_memory(self) -> None:
        self._control.send(Signal.SHORT_OF_MEMORY)

    def out_of_memory(self, step: int, needed: int) -> GraphMemoryError:
        return failures.out_of_memory(f"The result of {self._name_of(step)}", needed, self._memory)

    def hold_refs(self, execution: int, edge: int, refs: list[Any]) -> None:
        with self._refs_lock:
            self._held_refs.append((execution, edge, refs))
            if len(self._held_refs) == 1:
                self._control.send(Signal.HOLDS_REFS)

    def hand_over_refs(self) -> list[HeldRefs]:
        with self._refs_lock:
            held, self._held_refs = self._held_refs, []
        # Equal refs become one object, which Ray then serializes once.
        same: dict[Any, Any] = {}
        return [
            (execution, edge, [same.setdefault(ref, ref) for ref in refs])
            for execution, edge, refs in held
        ]
