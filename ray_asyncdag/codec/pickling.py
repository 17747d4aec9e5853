"""Pickles what the native codec cannot write, such as a value that is nested very deeply.

Arrays and tensors inside it are attached to the pickle and still take the native path.
"""

import io
import pickle
import threading
import types
from typing import Any

import ray.cloudpickle

from ray_asyncdag import _native
from ray_asyncdag._ray import serialization
from ray_asyncdag.codec import object_refs, tensors

_loading = threading.local()


def attachment(index: int) -> Any:
    """Stands in a pickle for an object that travels beside it."""
    return _loading.attachments[index]


class _Pickler(ray.cloudpickle.Pickler):
    # reducer_override does this lookup. Ray's table is a ChainMap, which is slow to miss.
    dispatch_table: Any = {}  # noqa: RUF012

    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.attachments: list[object] = []
        self.buffers: list[pickle.PickleBuffer] = []
        super().__init__(self.file, protocol=5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is types.FunctionType or issubclass(kind, type):
            return NotImplemented if value is attachment else super().reducer_override(value)
        if kind is ray.ObjectRef:
            return object_refs.reduce(value)
        if reducer := _RAY_REDUCERS.get(kind) or _STANDARD_REDUCERS.get(kind):
            return reducer(value)
        if tensors.is_plain(value) and vars(value):
            bare = value.detach().requires_grad_(value.requires_grad)
            return *self._attached(bare), vars(value), None, None, _set_attributes
        if _native.is_plain_array(value) or tensors.is_plain(value) or tensors.is_cupy_class(kind):
            return self._attached(value)
        return NotImplemented

    def _attached(self, value: object) -> tuple[Any, ...]:
        self.attachments.append(value)
        return attachment, (len(self.attachments) - 1,)


def _set_attributes(tensor: object, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


_RAY_REDUCERS, _STANDARD_REDUCERS = serialization.CUSTOM_REDUCERS


def dump(value: object) -> tuple[bytes, list[Any], list[pickle.PickleBuffer], list[Any]]:
    """The pickle, its attachments, its buffers and the ObjectRefs that it mentions."""
    pickler = _Pickler()
    try:
        with serialization.collecting_refs() as refs:
            pickler.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"Could not serialize a value of type {type(value).__name__}: {error}. "
            "ray.util.inspect_serializability(value) shows which part is at fault."
        ) from error
    return pickler.file.getvalue(), pickler.attachments, pickler.buffers, refs


def load(data: bytes, attachments: list[object], buffers: list[Any]) -> Any:
    outer = getattr(_loading, "attachments", None)
    try:
        _loading.attachments = attachments
        return pickle.loads(data, buffers=buffers)
    finally:
        _loading.attachments = outer
