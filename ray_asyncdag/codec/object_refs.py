"""Holds each ObjectRef that this process decodes for a moment longer than its user does.

When a borrower drops its last copy of a ref, Ray first forgets the ref and then deletes what it
knows of the value. If another thread decodes the same ref in between, a `ray.get` of it never
returns. Ray's own threads drop refs after each call that lends them, so a ref that is sent often
would soon meet that. While it is held here, its last drop cannot overlap with a decode.
"""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

import ray

from ray_asyncdag._ray.serialization import RAY_REDUCERS
from ray_asyncdag.base.background import supervisor
from ray_asyncdag.base.locks import Lock

_HOLD_SECONDS = 0.05

_lock = Lock()
# The newer ones come first. The list is empty while nothing is due to let go of them.
_held: list[dict[bytes, Any]] = []


def reduce(ref: "ray.ObjectRef[Any]") -> tuple[Any, ...]:
    rays_rebuild, arguments = RAY_REDUCERS[ray.ObjectRef](ref)
    return rebuild, (rays_rebuild, *arguments)


def rebuild(rays_rebuild: Callable[..., Any], name: bytes, *arguments: Any) -> Any:
    with _lock:
        newer = _newer()
        if (ref := newer.get(name)) is None:
            ref = newer[name] = _held[1].get(name) or rays_rebuild(name, *arguments)
    return ref


def hold(refs: Iterable[Any]) -> None:
    with _lock:
        _newer().update({ref.binary(): ref for ref in refs})


def let_go_of_all() -> None:
    """Ray ends the process if another thread drops a ref while Ray shuts down."""
    with _lock:
        for refs in _held:
            refs.clear()


def _newer() -> dict[bytes, Any]:
    if not _held:
        supervisor.spawn(_let_go())
        _held[:] = {}, {}
    return _held[0]


async def _let_go() -> None:
    while True:
        await asyncio.sleep(_HOLD_SECONDS)
        with _lock:
            if not (_held and _held[0]):
                _held.clear()
                return
            _held[:] = {}, _held[0]
