"""Teaches `ray.get`, `ray.wait`, `ray.cancel` and `ray.kill` about direct handles and their refs.

For all other arguments they do what they did before.
"""

import functools
from collections.abc import Callable
from typing import Any

from ray_asyncdag._ray import patches
from ray_asyncdag.api.getting import extend_rays_get
from ray_asyncdag.api.stream import Stream
from ray_asyncdag.api.waiting import extend_rays_wait
from ray_asyncdag.direct_calls.refs import DirectRef, LaterRef
from ray_asyncdag.driver.live import registry

Function = Callable[..., Any]

_OUR_REFS = frozenset({DirectRef, LaterRef})


@functools.cache
def extend(handle_type: type) -> None:
    patches.extend("get", lambda get: extend_rays_get(get, _OUR_REFS, takes_mixed_lists=True))
    patches.extend("wait", extend_rays_wait)
    patches.extend("cancel", _cancelling)
    patches.extend("kill", functools.partial(_killing, handle_type))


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
