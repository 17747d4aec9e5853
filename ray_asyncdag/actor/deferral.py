"""What a method returns to say that its result comes later."""

import contextvars
import inspect
import sys
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn


class Deferred:
    """Made by `defer`. It remembers the method's context variables and CUDA device."""

    def __init__(self, work: Callable[[], Any] | Coroutine[Any, Any, Any]) -> None:
        self.work = work
        self.context = contextvars.copy_context()
        self._cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
        self._device = (
            self._cuda.current_device() if self._cuda and self._cuda.is_initialized() else None
        )

    def select_device(self) -> None:
        if self._device is not None:
            self._cuda.set_device(self._device)

    def run(self) -> Any:
        assert callable(self.work)
        self.select_device()
        return self.work()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "The value of defer() must be the whole result of a method in a compiled graph. "
            "It cannot be part of a result, or the result of a plain call."
        )


def defer(work: Callable[[], Any] | Coroutine[Any, Any, Any]) -> Deferred:
    """Return this from a method: its result is `work()`, or the coroutine's, and comes later.

    The actor starts its next call at once, so `work` runs beside it and without the actor's lock.
    """
    if inspect.iscoroutinefunction(work):
        return Deferred(work())
    if not callable(work) and not inspect.iscoroutine(work):
        raise TypeError(
            "defer() takes a function without arguments or a coroutine, not "
            f"{type(work).__name__}. Write defer(lambda: ...); a Future can be returned as it is."
        )
    return Deferred(work)
