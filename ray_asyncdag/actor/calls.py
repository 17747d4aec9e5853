"""What the driver calls in an actor, through Ray. Each function first gets the user's instance."""

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ray_asyncdag import _native
from ray_asyncdag.actor import profilers
from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.actor.lowering import lower
from ray_asyncdag.actor.methods import method_of
from ray_asyncdag.actor.session import ActorSession, sessions
from ray_asyncdag.codec import hooks, object_refs
from ray_asyncdag.compiler.plan import Step
from ray_asyncdag.compiler.tensor_plan import Location
from ray_asyncdag.gpu import own_gpu
from ray_asyncdag.protocol import forking
from ray_asyncdag.protocol.actor_plan import ActorPlan, JoinRequest
from ray_asyncdag.protocol.control import HeldRefs
from ray_asyncdag.transport import shared_memory

if TYPE_CHECKING:
    from ray_asyncdag.actor.tensors.device_groups import DeviceGroups


def survey(instance: object, wants_gpu: bool) -> Location:
    gpu = own_gpu.survey() if wants_gpu else (None, None, None)
    return Location(shared_memory.host_key(), *gpu, executor().concurrency)


def join(instance: object, request: JoinRequest, plan: ActorPlan) -> dict[int, Any]:
    """Returns the offers of the CUDA IPC groups that this actor leads."""
    hooks.set_up()
    forking.set_up()
    profilers.check()
    if plan.process != request.compiling_process:
        executor().learn_from_plain_call()
    with contextlib.ExitStack() as unless_joined:
        groups, offers, steps = None, {}, None
        if plan.tensors is not None:
            from ray_asyncdag.actor.tensors import device_groups
            from ray_asyncdag.actor.tensors.steps import TensorSteps

            groups = device_groups.DeviceGroups(plan.tensors, plan.process, plan.name)
            unless_joined.callback(groups.close, False, lambda: None)
            offers = groups.offer_trials()
            steps = TensorSteps(
                plan.tensors, groups.transports, executor().can_suspend, executor().lock is not None
            )

        def function_for(step: Step) -> Callable[..., Any]:
            if step.action is not None and steps is not None:
                return steps.function_for(step)
            return method_of(instance, step, plan.is_ordered)

        spec = lower(plan, function_for, request.stops_on_error, executor().pending_types)
        session = sessions[request.session_id] = ActorSession(request, plan, spec, groups)
        unless_joined.callback(session.end)
        if steps is not None:
            steps.memory = session.memory
        session.start(instance)
        unless_joined.pop_all()
    return offers


def _groups_of(session_id: str) -> "DeviceGroups":
    if (session := sessions.get(session_id)) is None or session.groups is None:
        raise ConnectionError("The graph ended while its groups formed.")
    return session.groups


def run_trials(instance: object, session_id: str, offers: dict[int, Any]) -> list[Any]:
    return _groups_of(session_id).run_trials(offers)


def make_offers(instance: object, session_id: str) -> dict[int, Any]:
    return _groups_of(session_id).make_offers()


def open_groups(instance: object, session_id: str, offers: dict[int, Any]) -> None:
    _groups_of(session_id).open(offers, sessions[session_id].events.crash)


def activity(instance: object, session_id: str) -> tuple[int, int, _native.Activity] | None:
    return (
        session.memory.activity_of(session.process)
        if (session := sessions.get(session_id))
        else None
    )


def _program_of(session_id: str) -> _native.Program | None:
    return session.program if (session := sessions.get(session_id)) else None


def counts(instance: object, session_id: str) -> tuple[Any, ...] | None:
    """The program's counts by step and by edge, and the executor's Starvation if it is starved."""
    if (program := _program_of(session_id)) is None:
        return None
    cpu_wait = executor().cpu_wait
    return *program.counts(), cpu_wait and cpu_wait.starvation()


def start_recording(instance: object, session_id: str, spans: int) -> None:
    if program := _program_of(session_id):
        program.start_recording(spans)


def stop_recording(instance: object, session_id: str) -> tuple[bytes, int]:
    return program.stop_recording() if (program := _program_of(session_id)) else (b"", 0)


def clock(instance: object) -> int:
    return time.monotonic_ns()


def crash_reason(instance: object, session_id: str) -> str:
    return session.events.crash_reason if (session := sessions.get(session_id)) else ""


def hand_over_refs(instance: object, session_id: str) -> list[HeldRefs]:
    """Returning refs from a Ray call is what makes the driver a borrower that their owners know."""
    return session.events.hand_over_refs() if (session := sessions.get(session_id)) else []


def borrow_refs(instance: object, refs: list[Any]) -> None:
    """Ray reports which of a call's refs the actor still holds when that call ends."""
    object_refs.hold(refs)


def release_lock(instance: object) -> None:
    if lock := executor().lock:
        lock.release()


def ping(instance: object) -> None:
    """Fails with Ray's own account of the cause if the actor is dead."""
