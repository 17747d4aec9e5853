"""Routes Ray's own entry points to this engine."""

from ray_asyncdag._ray import patches
from ray_asyncdag.api import graph, waiting
from ray_asyncdag.api.getting import extend_rays_get
from ray_asyncdag.api.ref import CompiledDAGRef
from ray_asyncdag.driver.live import registry


def install() -> None:
    """Make `dag.experimental_compile(...)` build our graph, and `ray.wait` take its refs.

    Called before `ray.init`, this reaches all the job's workers. Called after, it reaches the
    actors created from then on.
    """
    if not patches.are_applied():
        patches.apply(
            graph.compile,
            lambda get: extend_rays_get(get, frozenset({CompiledDAGRef}), takes_mixed_lists=False),
            waiting.extend_rays_wait,
            registry.before_plain_call,
            registry.around_kill,
        )


def uninstall() -> None:
    """Undo `install()` in this process. Graphs that are already compiled keep running."""
    patches.revert()


def set_up_worker() -> None:
    install()
    patches.run_displaced_setup_hook()
