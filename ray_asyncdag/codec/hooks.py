"""Joins the native codec to its slow paths in Python."""

import functools
import types

import ray

from ray_asyncdag import _native
from ray_asyncdag._ray import serialization
from ray_asyncdag.base.locks import Condition
from ray_asyncdag.codec import arrow, classes, definitions, object_refs, pickling, reducing, tensors
from ray_asyncdag.errors import GraphMemoryError


def _refuse_dropped() -> None:
    raise GraphMemoryError(
        "A value from another host was dropped, because results and inputs that are still "
        "referenced fill max_memory on this one. Copy or drop the arrays and refs that you keep, "
        "or compile with a larger max_memory."
    )


@functools.cache
def set_up() -> None:
    serialization.register_ray_reducers()
    # Ctrl-C in an encode could otherwise leave it taken, and hang every other thread's Ray calls.
    serialization.wrap_lock(Condition)
    hooks = types.SimpleNamespace(
        custom_reducers=(
            arrow.reducers() | {ray.ObjectRef: object_refs.reduce},
            *serialization.CUSTOM_REDUCERS,
        ),
        describe_class=classes.describe,
        dump_definition=definitions.dump,
        load_definition=definitions.load,
        guard_definition=definitions.guard,
        begin_reducing=reducing.Reducing,
        fill_reduced=reducing.fill,
        dump_value=pickling.dump,
        load_value=pickling.load,
        describe_tensor=tensors.describe,
        gather_tensor=tensors.gather,
        load_tensor=tensors.load,
        refuse_dropped=_refuse_dropped,
    )
    _native.set_codec_hooks(hooks)
