"""vLLM's CPU platform, without its need for Triton or its ban on Ray and async scheduling."""

from unittest import mock

from vllm.platforms.cpu import CpuPlatform


class PlainCpuPlatform(CpuPlatform):
    # The tests' Ray nodes have GPUs only as labels.
    ray_device_key = "GPU"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        is_async = vllm_config.scheduler_config.async_scheduling
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
        vllm_config.scheduler_config.async_scheduling = is_async
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.parallel_config.worker_cls = f"{__package__}.worker.PlainCpuWorker"

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def import_kernels(cls):
        """The worker supplies them."""

    @classmethod
    def device_control_id_to_physical_device_id(cls, device_id):
        return 0
