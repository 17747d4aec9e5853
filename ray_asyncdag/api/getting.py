"""A shorter way through `ray.get` for our refs. Ray's own takes as long as a whole execution."""

import functools
from collections.abc import Callable
from typing import Any

from ray_asyncdag.base.deadline import Deadline

Function = Callable[..., Any]


def extend_rays_get(ray_get: Function, ours: frozenset[type], takes_mixed_lists: bool) -> Function:
    """Without `takes_mixed_lists`, a list with a timeout or with other refs is left to Ray."""

    @functools.wraps(ray_get)
    def get(object_refs: Any, *, timeout: float | None = None, **options: Any) -> Any:
        if type(object_refs) in ours:
            return object_refs.get(timeout)
        if isinstance(object_refs, list) and object_refs:
            if timeout is None and ours.issuperset(map(type, object_refs)):
                return [ref.get() for ref in object_refs]
            if takes_mixed_lists and not ours.isdisjoint(map(type, object_refs)):
                deadline = Deadline(timeout)
                return [get(ref, timeout=deadline.left(), **options) for ref in object_refs]
        return ray_get(object_refs, timeout=timeout, **options)

    return get
