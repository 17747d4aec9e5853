"""Gives each step the function that calls its method."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from ray_asyncdag._ray import this_actor
from ray_asyncdag._ray.this_actor import Method
from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.actor.executors.loop import LoopExecutor
from ray_asyncdag.actor.traced import traced
from ray_asyncdag.compiler.plan import ANY_METHOD, TRACE_KEYWORD, Step


def method_of(instance: object, step: Step, is_ordered: bool) -> Method:
    @functools.cache
    def find(name: str, is_stream: bool) -> Method:
        method = this_actor.bound_method(instance, name)
        if TRACE_KEYWORD in step.keywords:
            method = traced(method, f"{type(instance).__name__}.{name}")
        if is_stream:
            return executor().generator(method, name)
        return executor().method(method, name, is_ordered, step.method == ANY_METHOD)

    if step.method == ANY_METHOD:
        return functools.partial(_call_by_name, find)
    if step.streaming and step.streaming.iterates:
        _check_is_async(instance, step.method)
    method = find(step.method, bool(step.streaming and step.streaming.generates))
    return (lambda call, **trace: method(*call[0], **call[1], **trace)) if step.spreads else method


def _check_is_async(instance: object, name: str) -> None:
    method = this_actor.bound_method(instance, name)
    if not isinstance(executor(), LoopExecutor) or not any(
        inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
        for each in (method, inspect.unwrap(method))
    ):
        raise TypeError(
            f"{type(instance).__name__}.{name} is bound to iterate(...), which gives an async "
            "iterator. Define it with `async def`, or bind the stream itself to get each item."
        )


def _call_by_name(
    find: Callable[[str, bool], Method],
    request: tuple[str, bool, Any, dict[str, Any], list[Any] | None],
    **trace: Any,
) -> Any:
    """For direct calls, each of which names its method."""
    name, is_stream, args, kwargs, objects = request
    # The caller has waited until these exist.
    for key in objects or ():
        holder: Any = kwargs if isinstance(key, str) else args
        holder[key] = holder[key].future().result()
    return find(name, is_stream)(*args, **(kwargs | trace if trace else kwargs))
