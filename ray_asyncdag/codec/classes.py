"""Tells the native codec which classes it may rebuild without pickle."""

import copyreg
import enum
import struct
import sys

from ray_asyncdag._native import Layout
from ray_asyncdag.codec import tensors

_POINTER_BYTES = struct.calcsize("P")
_PICKLE_HOOKS = (
    "__reduce_ex__",
    "__reduce__",
    "__getstate__",
    "__setstate__",
    "__getnewargs_ex__",
    "__getattr__",
    "__getattribute__",
    "__class__",
)


def describe(cls: type) -> tuple[Layout, tuple[str, ...]]:
    """The layout of the class's instances, and the names of their slots."""
    # Pickle caches this on the class. Later on, that would look like a change to be sent.
    slots = tuple(copyreg._slotnames(cls))  # type: ignore[attr-defined]  # noqa: SLF001
    if cls is getattr(sys.modules.get("torch"), "Tensor", None) or tensors.is_cupy_class(cls):
        return Layout.TENSOR, ()
    if issubclass(cls, enum.Enum):
        # Flags and `_missing_` make members that have no name to look up.
        is_plain = not issubclass(cls, enum.Flag) and _defined_in(cls, "_missing_") is enum.Enum
        return Layout.ENUM if is_plain else Layout.OPAQUE, ()
    if any(_defined_in(cls, hook) not in (None, object, tuple) for hook in _PICKLE_HOOKS):
        return Layout.OPAQUE, ()
    if issubclass(cls, tuple):
        is_named = "_fields" in vars(cls) and "_make" in vars(cls) and not cls.__dictoffset__
        return Layout.NAMED_TUPLE if is_named else Layout.OPAQUE, ()
    pointers = len(slots) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    has_native_state = cls.__basicsize__ > object.__basicsize__ + pointers * _POINTER_BYTES
    is_plain = _defined_in(cls, "__new__") is object and _is_written_in_python(cls)
    return Layout.INSTANCE if is_plain and not has_native_state else Layout.OPAQUE, slots


def _defined_in(cls: type, name: str) -> type | None:
    return next((base for base in cls.__mro__ if name in vars(base)), None)


def _is_written_in_python(cls: type) -> bool:
    return all("__slots__" in vars(base) or base.__dictoffset__ for base in cls.__mro__[:-1])
