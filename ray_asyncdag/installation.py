"""Routes Ray's own entry points to this engine."""

import functools
from collections.abc import Callable
from typing import Any

from ray_asyncdag._ray import patches
from ray_asyncdag.api import graph, waiting
from ray_asyncdag.api.output import Output
from ray_asyncdag.driver.live import registry


def install() -> None:
    """Make `dag.experimental_compile(...)` build our graph, and `ray.wait` take its refs.

    Called before `ray.init`, this reaches all the job's workers. Called after, it reaches the
    actors created from then on.
    """
    if not patches.are_applied():
        patches.apply(graph.compile, _extend_wait, registry.before_plain_call, registry.around_kill)


def uninstall() -> None:
    """Undo `install()` in this process. Graphs that are already compiled keep running."""
    patches.revert()


def set_up_worker() -> None:
    install()
    patches.run_displaced_setup_hook()


def _extend_wait(ray_wait: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(ray_wait)
    def wait(ray_waitables: Any, **options: Any) -> Any:
        if isinstance(ray_waitables, list) and any(isinstance(r, Output) for r in ray_waitables):
            return waiting.wait(ray_waitables, **options)
        return ray_wait(ray_waitables, **options)

    return wait
