"""Pickles and loads classes and other globals apart from messages.

csrc/codec/definitions.h decides when that has to be done again.
"""

import hashlib
import io
import pickle
from typing import Any

import ray.cloudpickle

from ray_asyncdag.codec.reach import Reach, reach_of

_LARGEST_BYTES = 1 << 20

# The global. For a class that travels by value, also the attributes that loading it sets, and the
# names of all that it has.
Loaded = tuple[Any, dict[str, Any], list[str]]


class _Pickler(ray.cloudpickle.Pickler):
    def __init__(self, root: object) -> None:
        self.file = io.BytesIO()
        self.attributes: dict[str, Any] = {}
        self._root = root
        super().__init__(self.file)

    def reducer_override(self, value: Any) -> Any:
        recipe = super().reducer_override(value)
        if not isinstance(value, type) or recipe is NotImplemented or len(recipe) <= 2:
            return recipe
        # The first two parts make or find the class. Its own definition sets its attributes.
        if value is not self._root:
            return recipe[:2]
        self.attributes.update(recipe[2][0])
        self.attributes.pop("_abc_impl", None)
        return recipe


def dump(value: Any) -> tuple[int, bytes, Reach] | None:
    """A token, the pickle and its guard, or None if the value has to travel inside a message."""
    if (reach := reach_of(value)) is None:
        return None
    pickler = _Pickler(value)
    try:
        pickler.dump((value, pickler.attributes, sorted(vars(value)) if reach.is_by_value else []))
    except Exception:
        # Pickling the whole message fails in the same way, and says why.
        return None
    pickled = pickler.file.getvalue()
    if len(pickled) > _LARGEST_BYTES or not reach.guard.holds():
        return None
    return int.from_bytes(hashlib.sha256(pickled).digest()[:8], "little"), pickled, reach


load = pickle.loads


def guard(loaded: Loaded) -> tuple[Reach, bool] | None:
    """Also says whether the global now has nothing that its definition lacks."""
    value, attributes, names = loaded
    if (reach := reach_of(value)) is None:
        return None
    if not names:
        return reach, not reach.is_by_value
    own = vars(value)
    # Another thread may have loaded another state of the class meanwhile.
    if any(name not in own or own[name] is not attribute for name, attribute in attributes.items()):
        return None
    return reach, own.keys() <= {*names, "__dict__", "__weakref__"}
