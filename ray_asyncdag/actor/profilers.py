"""Ray's profiling variables, which are read in the actor's own environment."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Iterator

import ray

from ray_asyncdag._native import SpanKind
from ray_asyncdag.base.checks import is_switched_on
from ray_asyncdag.compiler.plan import Step

_EVENTS_ATTRIBUTE = "__ray_cgraph_events"
_OPERATIONS = {SpanKind.DECODING: "READ", SpanKind.CALL: "COMPUTE", SpanKind.SENDING: "WRITE"}


def _is_set(name: str) -> bool:
    return is_switched_on(f"RAY_CGRAPH_ENABLE_{name}")


@dataclasses.dataclass
class Record:
    """The fields of Ray's records. Times are those of `time.perf_counter`."""

    actor_classname: str
    actor_name: str
    actor_id: str
    method_name: str
    bind_index: int
    operation: str
    start_t: float
    end_t: float

    def to_dict(self) -> dict[str, object]:
        return dataclasses.asdict(self)


def span_listener(
    instance: object, steps: list[Step]
) -> Callable[[int, SpanKind, int, int], None] | None:
    """With RAY_CGRAPH_ENABLE_PROFILING, a function that adds a span to the actor's records."""
    if not _is_set("PROFILING"):
        return None
    records = vars(instance).setdefault(_EVENTS_ATTRIBUTE, [])
    context = ray.get_runtime_context()
    actor = type(instance).__name__, context.get_actor_name() or "", context.get_actor_id() or ""
    methods = {step.id: (step.method, index) for index, step in enumerate(steps)}

    def append(step: int, kind: SpanKind, begin: int, end: int) -> None:
        if kind in _OPERATIONS:
            records.append(
                Record(*actor, *methods[step], _OPERATIONS[kind], begin / 1e9, end / 1e9)
            )

    return append


def check() -> None:
    if _is_set("NVTX_PROFILING") and _is_set("TORCH_PROFILING"):
        raise ValueError(
            "NVTX and torch profiling cannot both be on. Unset one of their variables."
        )
    for variable, module in (("NVTX_PROFILING", "nvtx"), ("TORCH_PROFILING", "torch")):
        if _is_set(variable):
            importlib.import_module(module)


@contextlib.contextmanager
def around_graph_calls() -> Iterator[None]:
    """Enter on the thread that makes them."""
    with contextlib.ExitStack() as stack:
        if _is_set("NVTX_PROFILING"):
            profile = importlib.import_module("nvtx").Profile()
            profile.enable()
            stack.callback(profile.disable)
        elif _is_set("TORCH_PROFILING"):
            from torch import profiler

            write = profiler.tensorboard_trace_handler("compiled_graph_torch_profiles")
            stack.enter_context(profiler.profile(with_stack=True, on_trace_ready=write))
        yield
