"""Real vLLM on the engine, against transformers' own tokens."""

import concurrent.futures
import contextlib
import functools
import http.client
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
import ray
import safetensors.torch
import torch
import transformers
from ray.exceptions import ActorDiedError
from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from ray_asyncdag_vllm.executor import Executor
from tests.helpers import eventually
from tests.vllm_plugin.on_cpu import MODEL, OPTIONS

pytestmark = pytest.mark.timeout(600)

PROMPTS = ["The capital of France is", "Once upon a time, in a land far away,", "1, 2, 3, 4,"]
TOKENS = 12
GREEDY = dict(temperature=0, max_tokens=TOKENS)


@pytest.fixture(scope="module")
def expected():
    """For each prompt, its tokens, their text and the first one's log-probability."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)

    def complete(prompt):
        given = tokenizer(prompt, return_tensors="pt")
        tokens = model.generate(**given, max_new_tokens=TOKENS, do_sample=False)[0, -TOKENS:]
        best = model(**given).logits[0, -1].log_softmax(0).max().item()
        return tokens.tolist(), tokenizer.decode(tokens), best

    return list(map(complete, PROMPTS))


@contextlib.contextmanager
def running(model=MODEL, **options):
    """Gives the engine, its executor and the workers' pids, and checks that none is left."""
    llm = LLM(model, distributed_executor_backend="ray", **OPTIONS, **options)
    executor = llm.llm_engine.engine_core.engine_core.model_executor
    try:
        assert type(executor) is Executor
        pids = executor.collective_rpc("set_on_rank", args=(None,))
        yield llm, executor, pids
    finally:
        executor.shutdown()
        ray.util.remove_placement_group(executor.parallel_config.placement_group)
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


def tokens_of(llm, **options):
    outputs = llm.generate(PROMPTS, SamplingParams(**GREEDY), use_tqdm=False, **options)
    return [list(each.outputs[0].token_ids) for each in outputs]


def test_two_stages_with_async_scheduling_and_an_exception_in_the_first(expected, caplog):
    caplog.set_level(logging.WARNING, "ray_asyncdag")
    with running(pipeline_parallel_size=2, async_scheduling=True) as (llm, executor, _):
        assert executor.scheduler_config.async_scheduling
        assert tokens_of(llm) == [tokens for tokens, *_ in expected]

        outputs = llm.generate(PROMPTS, SamplingParams(**GREEDY, logprobs=2), use_tqdm=False)
        firsts = [max(p.logprob for p in each.outputs[0].logprobs[0].values()) for each in outputs]
        assert firsts == pytest.approx([best for *_, best in expected], abs=1e-3)

        choices = StructuredOutputsParams(choice=[" purple", " orange"])
        for each in llm.generate(PROMPTS, SamplingParams(**GREEDY, structured_outputs=choices)):
            assert each.outputs[0].text in (" purple", " orange")

        assert executor.collective_rpc(lambda worker, n: worker.rank + n, args=(5,)) == [5, 6]
        with pytest.raises(RuntimeError, match=r"(?s)failed on rank 1:.*ZeroDivisionError"):
            executor.collective_rpc(lambda worker: 1 / (1 - worker.rank))
        with pytest.raises(TimeoutError):
            executor.collective_rpc(lambda _: time.sleep(0.5), timeout=0.05)
        assert "has stalled" not in caplog.text

        executor.collective_rpc("set_on_rank", args=(0,), kwargs={"fault": "stage 0 broke"})
        began = time.monotonic()
        with pytest.raises(Exception, match=r"(?s)raise ArithmeticError.*stage 0 broke"):
            tokens_of(llm)
        print(f"The engine failed {time.monotonic() - began:.3f} s after the request.")


def test_two_stages_without_async_scheduling_and_a_death_while_idle(expected):
    with running(pipeline_parallel_size=2, async_scheduling=False) as (llm, executor, pids):
        assert tokens_of(llm) == [tokens for tokens, *_ in expected]
        executor.register_failure_callback((has_failed := threading.Event()).set)
        began = time.monotonic()
        os.kill(pids[0], signal.SIGKILL)
        assert has_failed.wait(30)
        print(f"The engine failed {time.monotonic() - began:.3f} s after the death.")
        with pytest.raises(ActorDiedError):
            tokens_of(llm)


def test_tensor_parallelism(expected):
    with running(tensor_parallel_size=2) as (llm, executor, _):
        assert tokens_of(llm) == [tokens for tokens, *_ in expected]
        executor.check_health()


def test_a_lora_adapter_and_one_that_cannot_be_loaded(tmp_path):
    """vLLM's GPT-2 takes no adapters, so this uses a small Llama."""
    name, layer = "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers.20.mlp.down_proj"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    weight = model.get_submodule(layer).weight.data
    torch.manual_seed(0)
    down, up = torch.randn(8, weight.shape[1]) / 8, torch.randn(weight.shape[0], 8) / 2
    weights = {f"base_model.model.{layer}.lora_{k}.weight": w for k, w in (("A", down), ("B", up))}
    safetensors.torch.save_file(weights, tmp_path / "adapter_model.safetensors")
    config = dict(r=8, lora_alpha=8, target_modules=["down_proj"], peft_type="LORA")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    def reference():
        given = map(transformers.AutoTokenizer.from_pretrained(name).encode, PROMPTS)
        generate = functools.partial(model.generate, max_new_tokens=TOKENS, do_sample=False)
        return [generate(torch.tensor([each]))[0, len(each) :].tolist() for each in given]

    plain = reference()
    weight += up @ down
    with running(name, pipeline_parallel_size=2, enable_lora=True) as (llm, executor, _):
        with pytest.raises(RuntimeError, match="add_lora failed on rank"):
            executor.add_lora(LoRARequest("missing", 2, str(tmp_path / "missing")))
        assert tokens_of(llm) == plain
        adapted = tokens_of(llm, lora_request=LoRARequest("tuned", 1, str(tmp_path)))
        assert adapted == reference() != plain
        assert executor.list_loras() == {1}
        assert executor.remove_lora(1)


def test_two_hosts_with_two_ranks_each(expected):
    with running(tensor_parallel_size=2, pipeline_parallel_size=2) as (llm, executor, _):
        assert len({each.node_id for each in executor.ray_worker_handles}) == 2
        assert tokens_of(llm) == [tokens for tokens, *_ in expected]


def test_an_unsupported_feature_is_refused_by_name():
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    with (
        pytest.raises(ValueError, match="does not support KV transfer"),
        running(kv_transfer_config=connector),
    ):
        pass


def test_vllm_serve_with_concurrent_clients_and_a_death(expected):
    def request(path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link:
            link.request(
                "POST" if body else "GET",
                path,
                body and json.dumps(body),
                {"Content-Type": "application/json"},
            )
            return (response := link.getresponse()).status, response.read()

    def is_up():
        assert server.poll() is None
        with contextlib.suppress(ConnectionError):
            return request("/health")[0] == 200

    def complete(prompt):
        _, body = request("/v1/completions", {"model": MODEL, "prompt": prompt, **GREEDY})
        return json.loads(body)["choices"][0]["text"]

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--{k.replace('_', '-')}" + f"={v}" * (v is not True) for k, v in OPTIONS.items()]
    flags += f"--host 127.0.0.1 --port {port} -pp 2 --distributed-executor-backend ray".split()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, *flags]
    environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with subprocess.Popen(command, env=environment) as server:
        try:
            eventually(is_up, 400)
            with concurrent.futures.ThreadPoolExecutor(12) as threads:
                assert list(threads.map(complete, PROMPTS * 4)) == [t for _, t, _ in expected] * 4
            actors = [ray.get_actor(**each) for each in ray.util.list_named_actors(True)]
            assert [hasattr(each, "call") for each in actors] == [True, True]
            ray.kill(actors[0])
            server.wait(60)
            eventually(lambda: not ray.util.list_named_actors(True))
        finally:
            server.terminate()
