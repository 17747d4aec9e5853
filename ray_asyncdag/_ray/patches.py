"""The places where install() hooks into Ray, and the way back."""

import functools
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ray
import ray.actor
import ray.dag
import ray.job_config

from ray_asyncdag._ray import compiled_graph, private

Function = Callable[..., Any]

_HOOK_KEY = "worker_process_setup_hook"
_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
_NEXT_HOOK_VARIABLE = "RAY_ASYNCDAG_NEXT_SETUP_HOOK"
_OUR_HOOK = "ray_asyncdag.installation.set_up_worker"

_originals: list[tuple[object, str, Function]] = []


def are_applied() -> bool:
    return bool(_originals)


def apply(
    compile_graph: Function,
    extend_get: Callable[[Function], Function],
    extend_wait: Callable[[Function], Function],
    before_plain_call: Callable[[Any], None],
    around_kill: Callable[[Any], AbstractContextManager[None]],
) -> None:
    def wrap_plain_call(call: Function) -> Function:
        @functools.wraps(call)
        def plain_call(handle: Any, *args: Any, **kwargs: Any) -> Any:
            before_plain_call(handle)
            return call(handle, *args, **kwargs)

        return plain_call

    def wrap_kill(kill: Function) -> Function:
        @functools.wraps(kill)
        def kill_actor(actor: Any, **options: Any) -> Any:
            with around_kill(actor) if isinstance(actor, ray.actor.ActorHandle) else nullcontext():
                return kill(actor, **options)

        return kill_actor

    compiled_graph.rays_method()
    worker_module = private(ray, "_private.worker")
    patches: list[tuple[object, str, Callable[[Function], Function]]] = [
        (ray.dag.DAGNode, "experimental_compile", lambda _: compile_graph),
        (ray.dag.DAGNode, "with_tensor_transport", lambda _: compiled_graph.with_tensor_transport),
        (ray.actor.ActorMethod, "_bind", _taking_generators),
        (ray, "get", extend_get),
        (ray, "wait", extend_wait),
        (ray, "kill", wrap_kill),
        (ray.actor.ActorHandle, "_actor_method_call", wrap_plain_call),
        (worker_module, "connect", _hooking_the_job),
        (worker_module, "upload_worker_process_setup_hook_if_needed", _hooking_last),
        (ray.actor.ActorClass, "_remote", _hooking_the_actor),
    ]
    # Look all of them up first, so that a missing one leaves Ray untouched.
    _originals.extend([(owner, name, private(owner, name)) for owner, name, _ in patches])
    for (owner, name, original), (_, _, wrap) in zip(_originals, patches, strict=True):
        setattr(owner, name, wrap(original))


def extend(name: str, wrap: Callable[[Function], Function]) -> None:
    """Wraps one of Ray's functions for good, so that `revert` leaves the wrapper in place."""
    setattr(ray, name, wrap(getattr(ray, name)))
    _originals[:] = [(o, n, wrap(f) if (o, n) == (ray, name) else f) for o, n, f in _originals]


def revert() -> None:
    while _originals:
        setattr(*_originals.pop())


def run_displaced_setup_hook() -> None:
    """Ray has one slot for a setup hook; ours runs the one that it took the slot from."""
    if key := os.environ.get(_NEXT_HOOK_VARIABLE):
        run = private(ray, "_private.runtime_env.setup_hook.load_and_execute_setup_hook")
        if error := run(key):
            raise RuntimeError(error)


def _taking_generators(bind: Function) -> Function:
    """Ray compares `num_returns` with 1, and that of a generator is the text "streaming"."""

    @functools.wraps(bind)
    def bind_one(method: Any, *args: Any, **options: Any) -> Any:
        if isinstance(options.get("num_returns") or private(method, "_num_returns"), str):
            options["num_returns"] = 1
        return bind(method, *args, **options)

    return bind_one


def _with_our_hook(runtime_env: Any, inherited: Any) -> dict[str, Any]:
    variables = dict(runtime_env.get("env_vars") or {})
    current = {**(inherited.get("env_vars") or {}), **variables}.get(_HOOK_VARIABLE)
    if current != _OUR_HOOK:
        variables[_HOOK_VARIABLE] = _OUR_HOOK
        variables[_NEXT_HOOK_VARIABLE] = current or ""
    return {**runtime_env, "env_vars": variables}


def _hooking_the_job(connect: Function) -> Function:
    """Ray looks for a setup hook only in a runtime_env that is not empty."""

    @functools.wraps(connect)
    def connect_with_hook(*args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("job_config") or ray.job_config.JobConfig()
        if kwargs.get("mode") == ray.SCRIPT_MODE and not config.runtime_env:
            config.set_runtime_env({"env_vars": {_NEXT_HOOK_VARIABLE: ""}})
            kwargs["job_config"] = config
        return connect(*args, **kwargs)

    return connect_with_hook


def _hooking_last(upload_users_hook: Function) -> Function:
    """By then Ray has turned the user's hook, a name or a function, into a variable."""

    def upload(runtime_env: Any, worker: Any) -> Any:
        hooked = _with_our_hook(upload_users_hook(runtime_env, worker), {})
        # Jobs that inherit this runtime_env refuse a hook that differs from the variable.
        if _HOOK_KEY in hooked:
            hooked[_HOOK_KEY] = _OUR_HOOK
        return hooked

    return upload


def _hooking_the_actor(create: Function) -> Function:
    @functools.wraps(create)
    def create_with_hook(actor_class: Any, *args: Any, **options: Any) -> Any:
        # If Ray is not running, this call starts it, and the job gets the hook.
        if ray.is_initialized():
            own = options.get("runtime_env") or {}
            hooked = _with_our_hook(own, ray.get_runtime_context().runtime_env)
            if hooked["env_vars"] != (own.get("env_vars") or {}):
                options["runtime_env"] = ray.runtime_env.RuntimeEnv(**hooked)
        return create(actor_class, *args, **options)

    return create_with_hook
