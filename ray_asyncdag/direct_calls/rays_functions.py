"""Teaches `ray.get`, `ray.wait`, `ray.cancel` and `ray.kill` about direct handles and their refs.

For all other arguments they do what they did before.
"""

import functools
from collections.abc import Callable
from typing import Any

from ray_asyncdag._ray import patches
from ray_asyncdag.api.stream import Stream
from ray_asyncdag.api.waiting import extend_rays_wait
from ray_asyncdag.base.deadline import Deadline
from ray_asyncdag.direct_calls.refs import DirectRef, LaterRef
from ray_asyncdag.driver.live import registry

Function = Callable[..., Any]

_OUR_REFS = frozenset({DirectRef, LaterRef})


@functools.cache
def extend(handle_type: type) -> None:
    patches.extend("get", _getting)
    patches.extend("wait", extend_rays_wait)
    patches.extend("cancel", _cancelling)
    patches.extend("kill", functools.partial(_killing, handle_type))


def _getting(ray_get: Function) -> Function:
    @functools.wraps(ray_get)
    def get(object_refs: Any, *, timeout: float | None = None, **options: Any) -> Any:
        if type(object_refs) in _OUR_REFS:
            return object_refs.get(timeout)
        if not isinstance(object_refs, list) or _OUR_REFS.isdisjoint(map(type, object_refs)):
            return ray_get(object_refs, timeout=timeout, **options)
        if timeout is None and _OUR_REFS.issuperset(map(type, object_refs)):
            return [ref.get() for ref in object_refs]
        deadline = Deadline(timeout)
        return [get(ref, timeout=deadline.left(), **options) for ref in object_refs]

    return get


def _cancelling(ray_cancel: Function) -> Function:
    @functools.wraps(ray_cancel)
    def cancel(ray_waitable: Any, **options: Any) -> None:
        if isinstance(ray_waitable, Stream):
            ray_waitable.close()
        elif type(ray_waitable) in _OUR_REFS:
            ray_waitable.cancel()
        else:
            ray_cancel(ray_waitable, **options)

    return cancel


def _killing(handle_type: type, ray_kill: Function) -> Function:
    @functools.wraps(ray_kill)
    def kill(actor: Any, **options: Any) -> Any:
        if not isinstance(actor, handle_type):
            return ray_kill(actor, **options)
        with registry.around_kill(handle := vars(actor)["rays_handle"]):
            return ray_kill(handle, **options)

    return kill
