"""Checks compile options, and fills in what `DAGContext` and `RAY_CGRAPH_*` variables set."""

import dataclasses
import difflib
import functools
import inspect
import math
import os
from collections.abc import Callable
from typing import Any, Literal

from ray_asyncdag._ray.compiled_graph import DAGContext
from ray_asyncdag.base import tracing
from ray_asyncdag.base.checks import optional_name, seconds, whole_number
from ray_asyncdag.base.identity import Identity

# A DAGContext field at Ray's default counts as unset, unless its variable is set.
_RAY_DEFAULTS = {
    "submit_timeout": 10,
    "get_timeout": 10,
    "teardown_timeout": 30,
    "buffer_size_bytes": 1_000_000,
    "max_inflight_executions": 10,
    "max_buffered_results": 1000,
    "overlap_gpu_communication": False,
}
STALL_SECONDS = 10.0
_SMALLEST_MEMORY = 1 << 16
_LARGEST_MEMORY = 1 << 46


@dataclasses.dataclass(frozen=True)
class Options:
    """None stands for no limit, except that `max_memory` then has its default."""

    identity: Identity
    trace: bool
    submit_timeout: float | None
    get_timeout: float | None
    max_inflight_executions: int | None
    max_buffered_results: int | None
    overlap_gpu_communication: bool
    default_communicator: Any
    # None if it depends on whether the graph has a stage.
    ordered: bool | None
    max_memory: int | None
    independent_outputs: bool
    on_error: Literal["continue", "stop"]
    restart: bool
    export_metrics: bool
    stall_warning_s: float | None
    tensor_backend: Literal["nccl", "gloo"]


def parse(**given: Any) -> Options:
    """For one graph. The names are those of `compile`."""

    def chosen(option: str) -> tuple[str, Any]:
        if given.get(option) is not None:
            return option, given[option]
        field = option.removeprefix("_")
        return f"DAGContext.{field}", context_setting(field)

    # Channels grow as needed and every graph can be awaited, so these two are only checked.
    _count(*chosen("_buffer_size_bytes"))
    _flag("enable_asyncio", given.get("enable_asyncio"))
    max_memory = _count("max_memory", given.get("max_memory"), _SMALLEST_MEMORY)
    return Options(
        identity=Identity(optional_name(given.get("name"))),
        trace=tracing.is_on() if given.get("trace") is None else _flag("trace", given["trace"]),
        submit_timeout=seconds(*chosen("_submit_timeout")),
        get_timeout=seconds(*chosen("get_timeout")),
        max_inflight_executions=_count(*chosen("_max_inflight_executions")),
        max_buffered_results=_count(*chosen("_max_buffered_results")),
        overlap_gpu_communication=_flag(*chosen("_overlap_gpu_communication")),
        default_communicator=_communicator(given.get("_default_communicator", "create")),
        ordered=None if given.get("ordered") is None else _flag("ordered", given["ordered"]),
        max_memory=max_memory and min(max_memory, _LARGEST_MEMORY),
        independent_outputs=_flag("independent_outputs", given.get("independent_outputs")),
        on_error=_one_of("on_error", given.get("on_error"), "continue", "stop"),
        tensor_backend=_one_of("tensor_backend", given.get("tensor_backend"), "nccl", "gloo"),
        export_metrics=_flag("export_metrics", given.get("export_metrics")),
        stall_warning_s=seconds("stall_warning_s", given.get("stall_warning_s", STALL_SECONDS)),
        restart=_flag("restart", given.get("restart")),
    )


def context_setting(field: str) -> Any:
    """The field's value if the user has set it, and otherwise None."""
    value = getattr(DAGContext.get_current(), field)
    return value if value != _RAY_DEFAULTS[field] or f"RAY_CGRAPH_{field}" in os.environ else None


def teardown_timeout(default: float | None = None) -> float:
    default = default or _RAY_DEFAULTS["teardown_timeout"]
    setting = context_setting("teardown_timeout")
    limit = default if setting is None else seconds("DAGContext.teardown_timeout", setting)
    return math.inf if limit is None else limit


def with_spelling_help[**P, GraphT](compile: Callable[P, GraphT]) -> Callable[P, GraphT]:
    known = list(inspect.signature(compile).parameters)[1:]

    @functools.wraps(compile)
    def checked(*args: P.args, **kwargs: P.kwargs) -> GraphT:
        for name in kwargs.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            raise TypeError(f"Unknown compile option {name!r}. {hint}")
        return compile(*args, **kwargs)

    return checked


def _count(name: str, value: Any, smallest: int = 1) -> int | None:
    return None if value is None else whole_number(name, value, smallest)


def _one_of(name: str, value: Any, default: str, other: str) -> Any:
    if value not in (None, default, other):
        raise ValueError(f'{name} must be "{default}" or "{other}", not {value!r}.')
    return value or default


def _flag(name: str, value: Any) -> bool:
    if value not in (None, False, True):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _communicator(value: Any) -> Any:
    if value is None or value == "create" or hasattr(value, "get_transport_name"):
        return value
    raise ValueError(
        f'_default_communicator must be "create", None or a Communicator, not {value!r}.'
    )
