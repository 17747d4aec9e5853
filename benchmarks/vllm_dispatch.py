"""Times a step's way to two ranks and back, beside vLLM's own executors.

`scripts/check-vllm --benchmark` runs it. The steps come from vLLM's real scheduler, and the workers
run no model.
"""

import copy
import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

from benchmarks import timing
from tests.vllm_plugin.on_cpu import MODEL, OPTIONS

OURS = "ray_asyncdag"
# The requests and the tokens of each prompt, and which of the scheduler's steps is replayed.
STEPS = {
    "decode of 1, µs": (1, 16, 4),
    "decode of 32, µs": (32, 16, 4),
    "decode of 256, µs": (256, 16, 4),
    "prefill of 16 x 512, µs": (16, 512, 0),
}
DEVICE_SECONDS, SECONDS = 0.005, 2


def real_step(llm: Any, executor: Any, requests: int, tokens: int, index: int) -> Any:
    from vllm import SamplingParams

    steps, execute = [], executor.execute_model

    def record(step: Any, **options: Any) -> Any:
        steps.extend([copy.deepcopy(step)] * bool(step.num_scheduled_tokens))
        return execute(step, **options)

    executor.execute_model = record
    prompts = [
        {"prompt_token_ids": list(range(n + 300, n + 300 + tokens))} for n in range(requests)
    ]
    llm.generate(
        prompts, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True), use_tqdm=False
    )
    del executor.execute_model
    assert len(steps[index].num_scheduled_tokens) == requests
    return steps[index]


def replay(executor: Any, step: Any, ahead: int) -> list[float]:
    """Waits as vLLM's engine does, with `ahead` more steps under way."""
    times, futures, end = [], [], time.perf_counter() + SECONDS
    while (began := time.perf_counter()) < end:
        executed = executor.execute_model(step, non_block=True)
        futures.append((executor.sample_tokens(None, non_block=True), executed))
        if len(futures) > ahead:
            sampled, _ = futures.pop(0)
            while not sampled.poll():
                sampled.wait_briefly((), time.monotonic() + 1)
            assert len(sampled.result().req_ids) == len(step.num_scheduled_tokens)
            times.append(time.perf_counter() - began)
    for sampled, _ in futures:
        sampled.result()
    return times


def measure(name: str) -> dict[str, float]:
    import ray
    from vllm import LLM

    if name != "mp":
        ray.init(num_gpus=2, include_dashboard=False)
    sizes = dict(
        max_model_len=1024,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=400 << 20,
        block_size=32,
    )
    backend = "mp" if name == "mp" else "ray"
    options = dict(tensor_parallel_size=2, async_scheduling=True, enable_prefix_caching=False)
    llm = LLM(MODEL, distributed_executor_backend=backend, **OPTIONS | sizes | options)
    executor = llm.llm_engine.engine_core.engine_core.model_executor
    pids = executor.collective_rpc("set_on_rank", args=(None,), kwargs={"device_seconds": 0})
    steps = {row: real_step(llm, executor, *shape) for row, shape in STEPS.items()}
    time.sleep(timing.SETTLE_SECONDS)
    figures = {row: statistics.median(replay(executor, s, 0)) * 1e6 for row, s in steps.items()}
    executor.collective_rpc("set_on_rank", args=(None,), kwargs={"device_seconds": DEVICE_SECONDS})
    before = timing.cpu_seconds([os.getpid(), *pids])
    times = replay(executor, steps["decode of 32, µs"], 1)
    figures["step of 5 ms, µs"] = statistics.median(times) * 1e6
    figures["cores busy meanwhile"] = (timing.cpu_seconds([os.getpid(), *pids]) - before) / SECONDS
    executor.shutdown()
    return figures


def main() -> None:
    columns = {}
    for name in ("mp", "ray", OURS):
        variables = dict(RAY_ASYNCDAG_VLLM=str(name == OURS), VLLM_ENABLE_V1_MULTIPROCESSING="0")
        # Ray would otherwise run its workers at a lower priority than those of `mp`.
        environment = {**os.environ, **variables, "RAY_worker_niceness": "0"}
        command = [sys.executable, "-m", "benchmarks.vllm_dispatch", name]
        output = subprocess.check_output(command, env=environment, text=True)
        columns[name] = json.loads(output.rpartition(timing.REPORT_PREFIX)[2].splitlines()[0])
    print(f"{'':26}{''.join(f'{name:>14}' for name in columns)}  against the better")
    for row, ours in columns[OURS].items():
        cells = "".join(f"{column[row]:14,.2f}" for column in columns.values())
        print(f"{row:26}{cells}{min(columns['mp'][row], columns['ray'][row]) / ours:8.1f}x")


if __name__ == "__main__":
    timing.report(**measure(sys.argv[1])) if sys.argv[1:] else main()
