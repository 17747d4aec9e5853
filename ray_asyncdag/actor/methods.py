"""Gives each step the function that calls its method."""

import functools
import inspect
from typing import Any

from ray_asyncdag._ray import this_actor
from ray_asyncdag._ray.this_actor import Method
from ray_asyncdag.actor.executors.current import executor
from ray_asyncdag.actor.executors.loop import LoopExecutor
from ray_asyncdag.compiler.plan import ANY_METHOD, Step


def method_of(instance: object, step: Step, is_ordered: bool) -> Method:
    if step.method == ANY_METHOD:
        return _by_name(instance)
    streaming = step.streaming
    if streaming and streaming.iterates:
        _check_is_async(instance, step.method)
    if streaming and streaming.generates:
        method = executor().generator(instance, step.method)
    else:
        method = executor().method(instance, step.method, is_ordered)
    return (lambda call: method(*call[0], **call[1])) if step.spreads else method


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


def _by_name(instance: object) -> Method:
    """For direct calls, each of which names its method."""

    @functools.cache
    def find(name: str, is_stream: bool) -> Method:
        if is_stream:
            return executor().generator(instance, name)
        return executor().method(instance, name, is_ordered=False, starts_in_order=True)

    def call(request: tuple[str, bool, Any, dict[str, Any], list[Any] | None]) -> Any:
        name, is_stream, args, kwargs, objects = request
        # The caller has waited until these exist.
        for key in objects or ():
            holder: Any = kwargs if isinstance(key, str) else args
            holder[key] = holder[key].future().result()
        return find(name, is_stream)(*args, **kwargs)

    return call
