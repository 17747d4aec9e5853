"""Borrows Ray's serializers and its tracking of ObjectRefs and ActorHandles."""

import contextlib
import copyreg
from collections.abc import Callable, Iterator
from typing import Any

import ray.cloudpickle

from ray_asyncdag._ray import global_worker, private

# Where `ray.util.register_serializer`, Ray itself and cloudpickle keep their reducers.
RAY_REDUCERS: dict[type, Callable[[Any], Any]] = private(ray.cloudpickle, "Pickler._dispatch_table")
CUSTOM_REDUCERS = (RAY_REDUCERS, copyreg.dispatch_table)
# The names given to `register_pickle_by_value`.
MODULES_BY_VALUE: set[str] = private(ray.cloudpickle, "cloudpickle._PICKLE_BY_VALUE_MODULES")

# Whether a class, function or module is sent as its name.
is_importable: Callable[[Any], bool] = private(
    ray.cloudpickle, "cloudpickle._should_pickle_by_reference"
)


def is_rays_arrow_reducer(reducer: object) -> bool:
    return getattr(reducer, "__module__", None) == "ray._private.arrow_serialization"


class RefCollector:
    """Notes each ObjectRef and actor handle that this thread pickles, until `finish`.

    Outside this mode Ray pins such refs for the life of the process.
    """

    def __init__(self) -> None:
        worker = global_worker()
        context = self._context = worker.get_serialization_context() if worker.connected else None
        if context is not None:
            self._was_in_band = context.is_in_band_serialization()
            self._outer_refs = context.get_and_clear_contained_object_refs()
            context.set_in_band_serialization()

    def finish(self) -> list[Any]:
        if (context := self._context) is None:
            return []
        refs = context.get_and_clear_contained_object_refs()
        for ref in self._outer_refs:
            context.add_contained_object_ref(ref, allow_out_of_band_serialization=True)
        if not self._was_in_band:
            context.set_out_of_band_serialization()
        return list(refs)


@contextlib.contextmanager
def collecting_refs() -> Iterator[list[Any]]:
    """After the block, the list has an ObjectRef for each ref and actor handle that it pickled."""
    collector, refs = RefCollector(), list[Any]()
    try:
        yield refs
    finally:
        refs += collector.finish()


def register_ray_reducers() -> None:
    """Ray adds its reducers when a process first serializes something."""
    global_worker().get_serialization_context()


def wrap_lock(wrap: Callable[[Any], object]) -> None:
    """Ray takes this lock each time that anybody asks for its serialization context."""
    worker = global_worker()
    worker.lock = wrap(private(worker, "lock"))
