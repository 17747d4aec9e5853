"""Reaches into the Ray actor that this process hosts."""

import asyncio
import functools
import inspect
import threading
import types
from collections.abc import Callable
from typing import Any

import ray

from ray_asyncdag._ray import global_worker, private

Method = Callable[..., Any]
Wrap = Callable[[Method], Method]

_EXIT_GRACE_SECONDS = 1


def instance() -> object:
    worker = global_worker()
    return private(worker, "actors")[worker.actor_id]


def is_async() -> bool:
    return bool(private(global_worker(), "core_worker.current_actor_is_asyncio")())


def event_loop(instance: object, method_name: str) -> asyncio.AbstractEventLoop:
    """The loop on which an async actor runs this method."""
    kind = type(instance)
    descriptor = private(ray, "_raylet.PythonFunctionDescriptor")(
        kind.__module__, method_name, kind.__name__
    )
    find = private(global_worker(), "core_worker.get_event_loop")
    loop: asyncio.AbstractEventLoop = find(descriptor, "")[0]
    return loop


def bound_method(instance: object, name: str) -> Method:
    """The method without Ray's tracing wrapper, which does nothing for a direct call."""
    method: Method = getattr(instance, name)
    if not isinstance(method, types.MethodType):
        return method
    function: Any = method.__func__
    while _is_tracing_wrapper(function):
        function = function.__wrapped__
    return types.MethodType(function, method.__self__)


def _is_tracing_wrapper(function: object) -> bool:
    return inspect.isfunction(function) and function.__code__.co_name == "_resume_span"


def wrap_plain_calls(wrap_method: Wrap, wrap_ray_call: Wrap) -> None:
    """Wrap each of the user's methods, and `__ray_call__`, for calls that come through Ray.

    Ray caches its executors after their first call, so the change is made in their closures.
    """
    table = private(global_worker(), "function_actor_manager._function_execution_info")
    for entry in list(table.values()):
        name, executor = entry.function_name, entry.function
        is_rays_own = name.startswith(("__ray_", "__init__")) and name != "__ray_call__"
        if executor.__name__ != "actor_method_executor" or is_rays_own:
            continue
        wrap = wrap_ray_call if name == "__ray_call__" else wrap_method
        cell = executor.__closure__[executor.__code__.co_freevars.index("method")]
        method = cell.cell_contents
        # Ray tells a classmethod by its being bound, and then passes no instance.
        if isinstance(method, types.MethodType):
            wrapped = functools.wraps(method.__func__)(wrap(method.__func__))
            cell.cell_contents = types.MethodType(wrapped, method.__self__)
        else:
            cell.cell_contents = functools.wraps(method)(wrap(method))


def is_exit_request(error: BaseException) -> bool:
    return isinstance(error, SystemExit | private(ray, "exceptions.AsyncioActorExit"))


def end() -> None:
    """End this actor as `exit_actor` in a plain call would."""
    handle = ray.get_runtime_context().current_actor
    handle.__ray_terminate__.remote()

    def kill_unless_exiting() -> None:
        if threading.main_thread().is_alive():
            ray.kill(handle)

    # Once `exit_actor` has been called, Ray may run no further call, not even that one.
    timer = threading.Timer(_EXIT_GRACE_SECONDS, kill_unless_exiting)
    timer.daemon = True
    timer.start()
