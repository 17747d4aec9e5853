"""`direct(actor)`, and the methods of the handle that it gives."""

import functools
from typing import Any

import numpy as np
from ray.actor import ActorHandle, ActorMethod

from ray_asyncdag._native import PLAIN, STREAM, Execution, capture
from ray_asyncdag._ray import actors
from ray_asyncdag.api.stream import Stream
from ray_asyncdag.direct_calls import queued, rays_functions
from ray_asyncdag.direct_calls.link import Use
from ray_asyncdag.direct_calls.queued import IMMUTABLE_TYPES, REF_TYPES, QueuedCall, Retries
from ray_asyncdag.direct_calls.refs import DirectRef, Later, LaterRef

# With any other option, only Ray can make the call.
_OUR_OPTIONS = {"num_returns", "max_task_retries", "retry_exceptions", "name", "enable_task_events"}
_READ_ONLY_TYPES = IMMUTABLE_TYPES | {np.ndarray}
_NO_KEYWORDS: dict[str, Any] = {}


def direct(actor: Any) -> "DirectHandle":
    """A handle whose `.method.remote(...)` calls go through the engine, with no graph to build."""
    if isinstance(actor, DirectHandle):
        return actor
    if not isinstance(actor, ActorHandle):
        raise TypeError(
            f"direct() takes the handle of an actor, not {type(actor).__name__}. "
            "Write it like direct(Counter.remote())."
        )
    rays_functions.extend(DirectHandle)
    return DirectHandle(actor)


class DirectHandle:
    """It connects on first use, and can be sent to any process. `rays_handle` is the plain one."""

    def __init__(self, handle: actors.Handle) -> None:
        self.rays_handle, self.__use = handle, Use(handle)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self.rays_handle, name)
        if not isinstance(method, ActorMethod) or name.startswith("__ray_"):
            return method
        options = actors.options_of(self.rays_handle, name)
        return vars(self).setdefault(
            name, DirectMethod(self.__use, self.rays_handle, name, options)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return direct, (self.rays_handle,)

    def __eq__(self, other: object) -> bool:
        return bool(self.rays_handle == getattr(other, "rays_handle", other))

    def __hash__(self) -> int:
        return hash(self.rays_handle)

    def __repr__(self) -> str:
        return f"direct({self.rays_handle!r})"


class DirectMethod:
    def __init__(self, use: Use, handle: actors.Handle, name: str, options: dict[str, Any]) -> None:
        self._use, self._link, self._handle = use, use.link, handle
        self._name, self._options = name, options
        self.rays_method = getattr(handle, name)
        self.bind = self.rays_method.bind
        self._signature = actors.signature_of(handle, name)
        # The numbers of positional arguments, with the keywords, that are known to fit.
        self._shapes: set[object] = set()
        count = options["num_returns"]
        self._count = count if isinstance(count, int) else 1
        self._is_stream = actors.is_generator(handle, name)
        self._retries = Retries(options["max_task_retries"], options["retry_exceptions"])
        self._is_plain = self._count == 1 and not self._is_stream and not self._retries.count

    def options(self, **options: Any) -> Any:
        in_ray = self.rays_method.options(**options)
        if not options.keys() <= _OUR_OPTIONS:
            return in_ray
        given = {name: value for name, value in options.items() if value is not None}
        method = DirectMethod(self._use, self._handle, self._name, self._options | given)
        method.rays_method, method.bind = in_ray, in_ray.bind
        return method

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Never waits for the actor. The arguments are captured by the time this returns."""
        if (shape := (len(args), *kwargs) if kwargs else len(args)) not in self._shapes:
            self._signature.bind(*args, **kwargs)
            self._shapes.add(shape)
        link = self._link
        if self._is_plain and not link.backlog and (borrower := link.borrower) is not None:
            if shape == 0 or (shape == 1 and type(args[0]) not in REF_TYPES):
                request: Any = self._name, False, args, _NO_KEYWORDS, None
            else:
                request = self._request(args, kwargs)
            execution = request and borrower.live.driver.submit((request,), _NO_KEYWORDS, PLAIN)
            if type(execution) is Execution:
                return DirectRef(borrower, execution, self._name)
        return self._remote_slowly(args, kwargs)

    def _request(self, args: Any, kwargs: dict[str, Any]) -> queued.Request | None:
        """None if an argument is a ref that is not ready, or has failed."""
        values = [*args, *kwargs.values()] if kwargs else args
        changeable = [value for value in values if type(value) not in _READ_ONLY_TYPES]
        refs = [value for value in changeable if type(value) in REF_TYPES]
        if len(changeable) > 1:
            # As in Ray, no two arguments share an object.
            apart = functools.partial(_apart, iter([True]))
            args, kwargs = [*map(apart, args)], {key: apart(v) for key, v in kwargs.items()}
        if not refs:
            return self._name, self._is_stream, args, kwargs, None
        if not queued.are_ready(refs):
            return None
        try:
            return queued.request_for(self._name, self._is_stream, args, kwargs)
        except Exception:
            return None

    def _remote_slowly(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._is_stream and self._count != 1:
            return self.rays_method.remote(*args, **kwargs)
        link = self._link
        if self._is_stream and not link.backlog and (borrower := link.borrower) is not None:
            request = self._request(args, kwargs)
            if request and not isinstance(
                execution := borrower.live.driver.submit((request,), {}, STREAM), int
            ):
                return Stream(DirectRef(borrower, execution, self._name))
        link.enqueue(call := QueuedCall(self._name, self._is_stream, args, kwargs, self._retries))
        return Stream(call.later) if self._is_stream else _refs_for(call.later, self._count)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"An actor's method cannot be called. Write {self._name}.remote(...).")

    def __reduce__(self) -> tuple[Any, ...]:
        return _method, (self._handle, self._name, self._options)


def _method(handle: actors.Handle, name: str, options: dict[str, Any]) -> DirectMethod:
    rays_functions.extend(DirectHandle)
    return DirectMethod(Use(handle), handle, name, options)


def _apart(exemptions: Any, value: Any) -> Any:
    """One argument needs no copy of its own."""
    is_kept = type(value) in _READ_ONLY_TYPES or type(value) in REF_TYPES or next(exemptions, False)
    return value if is_kept else capture(value)


def _refs_for(later: Later, count: int) -> Any:
    def pick(position: int, values: Any) -> Any:
        if len(values := tuple(values)) != count:
            raise ValueError(f"{later.method} has num_returns={count}, but returned {len(values)}.")
        return values[position]

    if count == 1:
        return LaterRef(later)
    return [LaterRef(later, functools.partial(pick, each)) for each in range(count)] or None
