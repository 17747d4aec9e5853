"""A call that waits in the caller: for a connection, for room, for an argument or for a retry."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayTaskError

from ray_asyncdag import _native
from ray_asyncdag.base import tracing
from ray_asyncdag.direct_calls.refs import DirectRef, Later, LaterRef

REF_TYPES = frozenset({ray.ObjectRef, DirectRef, LaterRef})
IMMUTABLE_TYPES = frozenset({type(None), bool, int, float, str, bytes})
# Ray cannot tell a thread that an object exists, other than by ending its wait.
_OBJECT_WAIT_SECONDS = 0.02
# About what a queued call takes besides its arguments.
_OWN_BYTES = 2048

# What actor/methods.py gets: the method, whether it streams, its args and kwargs, and the positions
# and keywords of the ObjectRefs that it has to resolve.
Request = tuple[str, bool, Any, dict[str, Any], list[Any] | None]


@dataclass(frozen=True)
class Retries:
    count: int
    # A bool, or the classes of the exceptions that count.
    exceptions: Any

    def cover(self, error: BaseException | None) -> bool:
        if not isinstance(error, RayTaskError):
            return isinstance(error, ActorDiedError)
        return self.exceptions is True or isinstance(error.cause, tuple(self.exceptions or ()))


def are_ready(refs: list[Any], timeout: float = 0) -> bool:
    objects = list({ref for ref in refs if isinstance(ref, ray.ObjectRef)})
    if not all(ref.done() for ref in refs if not isinstance(ref, ray.ObjectRef)):
        return False
    count = len(objects)
    return (
        not count or not ray.wait(objects, num_returns=count, timeout=timeout, fetch_local=False)[1]
    )


def request_for(method: str, is_stream: bool, args: Any, kwargs: dict[str, Any]) -> Request:
    """For arguments whose refs are ready. It raises the error of one that has failed."""

    def resolved(value: Any) -> Any:
        return value.get() if isinstance(value, DirectRef | LaterRef) else value

    objects = [k for k, v in (*enumerate(args), *kwargs.items()) if isinstance(v, ray.ObjectRef)]
    return (
        method,
        is_stream,
        [*map(resolved, args)],
        {k: resolved(v) for k, v in kwargs.items()},
        objects,
    )


class QueuedCall:
    def __init__(
        self, method: str, is_stream: bool, args: Any, kwargs: dict[str, Any], retries: Retries
    ) -> None:
        self.later, self.is_stream = Later(method), is_stream
        self.retries, self.retries_left = retries, 0 if is_stream else retries.count
        self._args = list(map(_captured, args))
        self._kwargs = {name: _captured(value) for name, value in kwargs.items()}
        values = [*self._args, *self._kwargs.values()]
        self._refs = [value for value in values if type(value) in REF_TYPES]
        self.size = _OWN_BYTES + sum(v.size for v in values if isinstance(v, _native.Captured))
        self.trace = tracing.current()
        self._is_watching = False

    def is_ready(self, wake: Callable[[], None]) -> bool | None:
        """After False, `wake` is called when that may have changed. After None, just ask again."""
        unfinished = [r for r in self._refs if not isinstance(r, ray.ObjectRef) and not r.done()]
        if not unfinished:
            return are_ready(self._refs, _OBJECT_WAIT_SECONDS) or None
        for ref in () if self._is_watching else unfinished:
            ref.call_when_done(lambda _: wake())
        self._is_watching = True
        return False

    def request(self) -> Request:
        return request_for(self.later.method, self.is_stream, self._args, self._kwargs)


def _captured(value: Any) -> Any:
    return value if type(value) in REF_TYPES else _native.capture(value)
