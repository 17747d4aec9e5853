"""Reaches into the Ray actor that this process hosts."""

import asyncio
import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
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


def max_concurrency() -> int:
    return int(private(global_worker(), "core_worker.current_actor_max_concurrency")())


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


def _is_users(method_name: str) -> bool:
    return not method_name.startswith(("__ray_", "__init__"))


def surround_plain_calls(scope: Callable[[], AbstractContextManager[object]]) -> None:
    """Enter a scope for each later call of a user's method that comes through Ray.

    It lasts from before the arguments are decoded until the result has been stored. So does the
    process title that Ray sets, and this hooks into that.
    """
    module = private(ray, "_private.worker")
    with_title = private(module, "_changeproctitle")

    @contextlib.contextmanager
    def around(*titles: str) -> Iterator[None]:
        name = global_worker().current_task_function_name.rpartition(".")[2]
        with with_title(*titles), scope() if _is_users(name) else contextlib.nullcontext():
            yield

    module._changeproctitle = around


def call_id() -> object:
    """The same in that scope and in the method, also on an async actor."""
    return global_worker().current_task_id


def wrap_users_methods(wrap: Wrap) -> None:
    _wrap_methods(wrap, _is_users)


def wrap_ray_call(wrap: Wrap) -> None:
    _wrap_methods(wrap, "__ray_call__".__eq__)


def _wrap_methods(wrap: Wrap, is_chosen: Callable[[str], bool]) -> None:
    """Ray caches its executors after their first call, so the change is made in their closures."""
    table = private(global_worker(), "function_actor_manager._function_execution_info")
    for entry in list(table.values()):
        executor = entry.function
        if executor.__name__ != "actor_method_executor" or not is_chosen(entry.function_name):
            continue
        cell = executor.__closure__[executor.__code__.co_freevars.index("method")]
        method = cell.cell_contents
        # Ray tells a classmethod by its being bound, and then passes no instance.
        is_bound = isinstance(method, types.MethodType)
        function = method.__func__ if is_bound else method
        wrapped = functools.wraps(function)(wrap(function))
        cell.cell_contents = executor.method = (
            types.MethodType(wrapped, method.__self__) if is_bound else wrapped
        )


def watch_streamed_items(on_item: Callable[["Future[Any]"], None]) -> None:
    """Tell when Ray starts to store an async generator's item, with a future for the end."""
    executor = private(global_worker(), "core_worker.get_event_loop_executor")()
    submit = executor.submit

    def submit_and_tell(*args: Any) -> "Future[Any]":
        on_item(storing := submit(*args))
        return storing  # type: ignore[no-any-return]

    executor.submit = submit_and_tell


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
