"""Pickles what the native codec cannot write, such as a value that is nested very deeply.

Classes, arrays and tensors inside it are attached to the pickle and still take the native path.
"""

import io
import pickle
import threading
import types
from typing import Any

import ray.cloudpickle

from ray_asyncdag import _native
from ray_asyncdag._ray import serialization
from ray_asyncdag.channels import tensors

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
        if kind is types.FunctionType:
            return NotImplemented if value is attachment else super().reducer_override(value)
        if issubclass(kind, type):
            if not _native.has_definition(value):
                return super().reducer_override(value)
        elif reducer := _RAY_REDUCERS.get(kind) or _STANDARD_REDUCERS.get(kind):
            return reducer(value)
        elif not (_native.is_plain_array(value) or tensors.is_plain(value)):
            return NotImplemented
        self.attachments.append(value)
        return attachment, (len(self.attachments) - 1,)


_RAY_REDUCERS, _STANDARD_REDUCERS = serialization.CUSTOM_REDUCERS


def dump(value: object) -> tuple[bytes, list[Any], list[pickle.PickleBuffer], list[Any]]:
    """The pickle, its attachments, its buffers and the ObjectRefs that it mentions."""
    pickler = _Pickler()
    try:
        refs = serialization.refs_pickled_by(pickler.dump, value)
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
