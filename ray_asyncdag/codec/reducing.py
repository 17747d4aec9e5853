"""The Python half of sending an object by the recipe that its `__reduce_ex__` or reducer gives."""

import io
import sys
import types
from collections.abc import Callable
from typing import Any

import ray.cloudpickle

from ray_asyncdag._ray.serialization import RefCollector
from ray_asyncdag.codec.reach import summarize


class Reducing(RefCollector):
    """Lasts from a message's first reducer to its end."""

    _pickler: Any = None
    _codes: list[types.CodeType]

    def reduce_function(self, function: types.FunctionType) -> Any:
        """A recipe, or like `__reduce__` a name if the reader can import it."""
        # Functions that share globals go on sharing them if one pickler reduces them all.
        if self._pickler is None:
            self._pickler, self._codes = ray.cloudpickle.Pickler(io.BytesIO()), []
        recipe = self._pickler.reducer_override(function)
        if recipe is NotImplemented:
            return function.__qualname__
        self._codes.append(function.__code__)
        return recipe

    def sets_globals(self) -> bool:
        """Whether a function that was sent by value could change what a class's methods see."""
        return self._pickler is not None and any(summarize(c).sets_globals for c in self._codes)


def fill(
    target: Any,
    state: Any,
    items: list[Any] | None = None,
    pairs: list[tuple[Any, Any]] | None = None,
    set_state: Callable[[Any, Any], object] | None = None,
) -> None:
    """Applies the optional parts of a recipe, in pickle's order."""
    if items and hasattr(target, "extend"):
        target.extend(items)
    else:
        for item in items or ():
            target.append(item)
    for key, value in pairs or ():
        target[key] = value
    if state is None:
        return
    if set_state is not None:
        set_state(target, state)
    elif (own_setter := getattr(target, "__setstate__", None)) is not None:
        own_setter(state)
    else:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        for name, value in (attributes or {}).items():
            target.__dict__[sys.intern(name) if type(name) is str else name] = value
        for name, value in (slots or {}).items():
            setattr(target, name, value)
