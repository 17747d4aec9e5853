"""vLLM's CPU worker on the plain kernels. Tests can make it fail, and benchmarks make it idle."""

import os
import time

import torch
from vllm import _cpu_ops
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.cpu_worker import CPUWorker

from tests.vllm_plugin.on_cpu import kernels


class Later(AsyncModelRunnerOutput):
    """The CPU runner has nothing to wait for, where a GPU's returns one of these."""

    def __init__(self, output, ready_at=0):
        self._output, self._ready_at = output, ready_at

    def get_output(self):
        if (left := self._ready_at - time.monotonic()) > 0:
            time.sleep(left)
        return self._output

    def get_kv_connector_output(self):
        return None


class PlainCpuWorker(CPUWorker):
    fault = None
    # If this is set, a step runs no model, and stands for so many seconds on a device.
    device_seconds = None
    _device_is_free_at = 0

    def __init__(self, *args, **kwargs):
        vars(_cpu_ops).update({name: f for name, f in vars(kernels).items() if "cpu" in name})
        # Layers look their kernels up even though the platform has them use torch's.
        for name in ("init_cpu_memory_env", "gelu_new", "silu_and_mul"):
            setattr(torch.ops._C, name, lambda nodes: None)  # noqa: SLF001
        super().__init__(*args, **kwargs)

    def set_on_rank(self, rank, **values):
        if rank in (None, self.rank):
            vars(self).update(values)
        return os.getpid()

    def execute_model(self, scheduled):
        if self.fault:
            raise ArithmeticError(self.fault)
        if self.device_seconds is None:
            return super().execute_model(scheduled)
        self._requests = list(scheduled.num_scheduled_tokens)
        return None if self._requests else ModelRunnerOutput([])

    def sample_tokens(self, grammar):
        if self.device_seconds is None:
            output = super().sample_tokens(grammar)
            is_async = self.scheduler_config.async_scheduling and type(output) is ModelRunnerOutput
            return Later(output) if is_async else output
        output = ModelRunnerOutput(self._requests, [[n] for n in range(len(self._requests))])
        if not self.device_seconds:
            return output
        self._device_is_free_at = (
            max(self._device_is_free_at, time.monotonic()) + self.device_seconds
        )
        return Later(output, self._device_is_free_at)
