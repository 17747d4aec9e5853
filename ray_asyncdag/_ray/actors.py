"""Talks to actors through their handles."""

import inspect
from collections.abc import Callable
from typing import Any

import ray
from ray.actor import ActorMethod

from ray_asyncdag._ray import global_worker, private

Handle = Any

_RESTARTING, _DEAD = 3, 4


def actor_id(handle: Handle) -> str:
    return str(private(handle, "_ray_actor_id").hex())


def class_name(handle: Handle) -> str:
    return str(private(handle, "_ray_actor_creation_function_descriptor.class_name"))


def is_generator(handle: Handle, method: str) -> bool:
    return bool(private(handle, "_ray_method_is_generator").get(method))


def options_of(handle: Handle, method: str) -> dict[str, Any]:
    """What `@ray.remote` and `@ray.method` have set, under the names that `.options()` takes."""
    retries = private(handle, "_ray_method_max_task_retries").get(method)
    return dict(
        num_returns=private(handle, "_ray_method_num_returns").get(method),
        max_task_retries=private(handle, "_ray_max_task_retries") if retries is None else retries,
        retry_exceptions=private(handle, "_ray_method_retry_exceptions").get(method),
    )


def signature_of(handle: Handle, method: str) -> inspect.Signature:
    parameters = private(handle, "_ray_method_signatures")[method]
    return inspect.Signature([each for each in parameters if each.name != "_ray_trace_ctx"])


def own_actor_id() -> str | None:
    own = global_worker().actor_id
    return None if own.is_nil() else str(own.hex())


def call_in_turn(handle: Handle, function: Callable[..., Any], *args: Any) -> "ray.ObjectRef[Any]":
    """Run function(instance, *args) where plain calls run, after those already sent."""
    return _call(handle, function, args)


def call_at_once(handle: Handle, function: Callable[..., Any], *args: Any) -> "ray.ObjectRef[Any]":
    """Run function(instance, *args) on Ray's system thread, even if the actor is busy."""
    return _call(handle, function, args, concurrency_group="_ray_system")


def _call(
    handle: Handle, function: Callable[..., Any], args: Any, **options: str
) -> "ray.ObjectRef[Any]":
    method = handle.__ray_call__.options(name=f"ray_asyncdag.{function.__name__}", **options)
    ref: ray.ObjectRef[Any] = method.remote(function, *args)
    return ref


def has_lost_its_process(handle: Handle) -> bool:
    """A local lookup, valid once the handle has made a call."""
    return private(handle, "_get_local_state")() in (_RESTARTING, _DEAD)


def is_dead(handle: Handle) -> bool:
    return bool(private(handle, "_get_local_state")() == _DEAD)


def parts_of(method: Any) -> tuple[Handle, str, Any] | None:
    """The actor, the name and `num_returns` of `actor.method`, with or without `.options()`."""
    options = {}
    method = getattr(method, "rays_method", method)
    if type(method).__name__ == "_ActorMethodOptionsWrapper":
        method, options = method._actor_method, method._options
    if not isinstance(method, ActorMethod):
        return None
    num_returns = options.get("num_returns", private(method, "_num_returns"))
    return private(method, "_actor"), private(method, "_method_name"), num_returns
