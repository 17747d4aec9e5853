"""Joins the native codec to its slow paths in Python."""

import functools
import types

from ray_asyncdag import _native
from ray_asyncdag._ray import serialization
from ray_asyncdag.channels import classes, pickling, tensors


@functools.cache
def set_up() -> None:
    hooks = types.SimpleNamespace(
        custom_reducers=serialization.CUSTOM_REDUCERS,
        describe_class=classes.describe,
        dump_class=classes.dump,
        load_class=classes.load,
        dump_value=pickling.dump,
        load_value=pickling.load,
        describe_tensor=tensors.describe,
        gather_tensor=tensors.gather,
        load_tensor=tensors.load,
    )
    _native.set_codec_hooks(hooks)
    serialization.register_ray_reducers()
