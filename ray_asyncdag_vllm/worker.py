"""The actor that holds one rank of the model."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.v1.executor.ray_executor_v2 import RayWorkerProc
from vllm.v1.outputs import AsyncModelRunnerOutput

from ray_asyncdag import defer

# After a failure in one of these the ranks are out of step, so it ends the graph at once.
_STEPS = {"execute_model", "sample_tokens", "execute_dummy_batch", "take_draft_token_ids"}

# A method's name or a function of the worker, its args and kwargs, and the one rank that answers.
# The method None loads the model.
Request = tuple[str | Callable[..., Any] | None, tuple[Any, ...], dict[str, Any] | None, int | None]


@dataclass(frozen=True)
class Refusal:
    """The exception of a call that the engine survives, such as `add_lora` with a wrong path."""

    rank: int
    traceback: str


class Worker(RayWorkerProc):
    def initialize_worker(self, *args: Any, **kwargs: Any) -> None:
        """The model is loaded in a graph call, since some of its state belongs to one thread."""
        self._load = functools.partial(super().initialize_worker, *args, **kwargs)

    def wait_for_init(self) -> dict[str, Any]:
        return {"status": self.READY_STR, "handle": None}

    def _not_needed(self, *args: Any) -> None:
        """The graph takes the place of vLLM's queues, and of the loops that serve them."""

    _init_message_queues = run = async_output_busy_loop = _not_needed

    def call(self, request: Request) -> Any:
        method, args, kwargs, answering_rank = request
        if method is None:
            return self._load()
        if method == "sample_tokens" and args and (grammar := args[0]) is not None:
            # Arrays arrive read-only, and torch warns about those.
            grammar.grammar_bitmask = grammar.grammar_bitmask.copy()
        try:
            if isinstance(method, str):
                output = getattr(self.worker, method)(*args, **kwargs or {})
            else:
                output = method(self.worker, *args, **kwargs or {})
        except Exception:
            if method in _STEPS:
                raise
            return Refusal(self.rank, traceback.format_exc())
        if answering_rank is not None and answering_rank != self.rank:
            return None
        if not isinstance(output, AsyncModelRunnerOutput):
            return output
        return defer(output.get_output) if self.use_async_scheduling else output.get_output()
