"""vLLM's Ray executor, with one ordered graph in place of its message queues."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger
from vllm.v1.executor import ray_executor_v2
from vllm.v1.executor.ray_executor_v2 import RayExecutorV2

import ray_asyncdag
from ray_asyncdag import CompiledDAG, GraphClosedError, InputNode, MultiOutputNode
from ray_asyncdag_vllm import VARIABLE
from ray_asyncdag_vllm.answer import Answer
from ray_asyncdag_vllm.worker import Worker

# Under this name, its lines go where vLLM's do.
logger = init_logger("vllm.ray_asyncdag")


def take_over_ray_backend() -> None:
    """vLLM places and sets up the workers as ever, but has these three classes hard-coded."""
    ray_executor_v2.RayExecutorV2 = Executor
    ray_executor_v2.RayWorkerProc = Worker
    ray_executor_v2.MessageQueue = _NoQueue


class _NoQueue:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """It stands where vLLM would open a queue, and opens nothing."""

    @classmethod
    def create_from_handle(cls, *args: Any) -> "_NoQueue":
        return cls()

    export_handle = wait_until_ready = shutdown = __init__


def check_features(config: Any) -> None:
    parallel = config.parallel_config
    is_used = {
        "data parallelism": parallel.data_parallel_size > 1,
        "elastic expert parallelism": parallel.enable_elastic_ep,
        "fault tolerance": parallel.enable_fault_tolerance,
        "KV transfer connectors": config.kv_transfer_config is not None,
        "encoder cache transfer connectors": config.ec_transfer_config is not None,
    }
    if used := [name for name in is_used if is_used[name]]:
        raise ValueError(
            f"The executor of ray_asyncdag does not support {' or '.join(used)}. Turn that off, "
            f"or unset {VARIABLE} to use vLLM's own executor."
        )


class Executor(RayExecutorV2):
    _graph: CompiledDAG | None = None
    is_ending = False
    failure_callback: Callable[[], None] | None

    def _init_executor(self) -> None:
        check_features(self.vllm_config)
        # In a process that vLLM has spawned, this class may be here before the plugin has run.
        take_over_ray_backend()
        try:
            super()._init_executor()
        except BaseException:
            self.shutdown()
            raise

    def _post_init_executor(self) -> None:
        with InputNode() as request:
            calls = [each.actor.call.bind(request) for each in self.ray_worker_handles]
        # Loading or compiling a model may take any time, and steps have vLLM's own timeout.
        self._graph = ray_asyncdag.compile(
            MultiOutputNode(calls), independent_outputs=True, on_error="stop", stall_warning_s=None
        )
        self.collective_rpc(None)
        logger.info("%d workers take their calls through ray_asyncdag.", len(calls))

    def start_worker_monitor(self, inline: bool = False) -> None:
        assert self._graph is not None
        self._graph.on_close(functools.partial(_fail, weakref.ref(self)))

    def collective_rpc(
        self,
        method: str | Callable[..., Any] | None,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        non_block: bool = False,
        unique_reply_rank: int | None = None,
        kv_output_aggregator: None = None,
        ec_output_aggregator: None = None,
    ) -> Any:
        """There are no aggregators, since the connectors that need them are refused."""
        assert self._graph is not None
        refs = self._graph.execute((method, args, kwargs, unique_reply_rank))
        answer = Answer(method, refs, unique_reply_rank, timeout)
        return answer if non_block else answer.result()

    def shutdown(self) -> None:
        self.is_ending = True
        if self._graph is not None:
            self._graph.teardown(kill_actors=True)
        super().shutdown()


def _fail(weak: "weakref.ref[Executor]", cause: GraphClosedError) -> None:
    if (executor := weak()) is None or executor.is_ending:
        return
    logger.error("A worker has failed, so the engine ends. %s", cause)
    executor.is_failed = True
    callback, executor.failure_callback = executor.failure_callback, None
    if callback is not None:
        callback()
    executor.shutdown()
