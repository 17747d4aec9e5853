"""The only code that touches private parts of Ray. CI runs it on the oldest and newest Ray."""

import functools
import operator
from typing import Any

import ray

TESTED_VERSIONS = "2.55 to 2.61"


class UnsupportedRayError(RuntimeError):
    """This version of Ray lacks something that ray_asyncdag needs."""


def private(owner: object, path: str) -> Any:
    """Look up a dotted attribute of Ray's, or say which versions have it."""
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError as error:
        raise UnsupportedRayError(
            f"ray_asyncdag needs `{path}`, which Ray {ray.__version__} does not have. "
            f"Install a Ray version from {TESTED_VERSIONS}."
        ) from error


@functools.cache
def global_worker() -> Any:
    return private(ray, "_private.worker.global_worker")
