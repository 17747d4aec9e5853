"""A small LLM server: distilgpt2 over two pipeline stages, with continuous batching.

Requests take turns in two batches, so that both stages have work. With async scheduling, a batch's
next step is submitted before its last tokens are known, and the stages fill those in themselves.
It reports tokens per second, and checks its greedy tokens against those of transformers.
"""

import argparse
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llm_stages
import ray
import torch
from llm_stages import MODEL, Stage, Step
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_asyncdag
from ray_asyncdag import InputNode

STAGES, BATCH_SIZE = 2, 2
ENGINES = ("plain", "ray", "ray_asyncdag")
PROMPTS = [
    "The quickest way to learn a language is",
    "Once upon a time, in a small town by the sea,",
    "A good compiler",
    "The weather tomorrow will",
    "In the middle of the night she heard",
    "Three things matter in cooking:",
]
Execute = Callable[[Step], Any]
request_ids = itertools.count()


@dataclass
class Request:
    prompt: list[int]
    wanted: int
    id: int = field(default_factory=lambda: next(request_ids))
    scheduled: int = 0
    tokens: list[int] = field(default_factory=list)


class Scheduler:
    def __init__(self, requests: list[Request], is_async: bool) -> None:
        self.by_id = {request.id: request for request in requests}
        self._is_async = is_async
        self._waiting = deque(requests)
        self._batches: deque[list[Request]] = deque([] for _ in range(STAGES))
        self._finished: list[int] = []

    def next_step(self) -> Step | None:
        """None if the batch whose turn it is has to wait for its tokens, or all is scheduled."""
        for _ in range(STAGES):
            batch = self._batches[0]
            if not self._is_async and any(len(r.tokens) < r.scheduled for r in batch):
                return None
            self._batches.rotate()
            self._finished += [r.id for r in batch if r.scheduled == r.wanted]
            batch[:] = [r for r in batch if r.scheduled < r.wanted]
            while self._waiting and len(batch) < BATCH_SIZE:
                batch.append(self._waiting.popleft())
            if batch:
                step = Step({r.id: self._new_tokens(r) for r in batch}, self._finished)
                self._finished = []
                return step
        return None

    def _new_tokens(self, request: Request) -> list[int] | None:
        request.scheduled += 1
        if request.scheduled == 1:
            return request.prompt
        return None if self._is_async else request.tokens[-1:]


def serve(execute: Execute, requests: list[Request], is_async: bool, pause: float) -> None:
    scheduler, in_flight = Scheduler(requests, is_async), deque()
    while True:
        while len(in_flight) < STAGES + is_async and (step := scheduler.next_step()):
            if pause:
                time.sleep(pause)
            in_flight.append(execute(step))
        if not in_flight:
            return
        for request_id, token in ray.get(in_flight.popleft(), timeout=120).items():
            scheduler.by_id[request_id].tokens.append(token)


@contextlib.contextmanager
def pipeline(engine: str, first: Any, last: Any, is_async: bool) -> Iterator[tuple[Execute, Any]]:
    """Gives the function that starts a step, and the compiled graph if there is one."""
    if engine == "plain":
        yield lambda step: last.second_half.remote(first.first_half.remote(step), False), None
        return
    with InputNode() as step:
        dag = last.second_half.bind(first.first_half.bind(step), is_async)
    graph = dag.experimental_compile() if engine == "ray" else ray_asyncdag.compile(dag)
    try:
        yield graph.execute, graph
    finally:
        graph.teardown()


def greedy_tokens(prompts: list[list[int]], lengths: list[int]) -> list[list[int]]:
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    model.generation_config.eos_token_id = None
    return [
        model.generate(torch.tensor([prompt]), max_new_tokens=length, do_sample=False)[
            0, -length:
        ].tolist()
        for prompt, length in zip(prompts, lengths, strict=True)
    ]


def main(engines: list[str], tokens: int, pause: float, pictures: Path | None) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    lengths = [tokens + 2 * index for index in range(len(prompts))]
    expected = greedy_tokens(prompts, lengths)

    ray.cloudpickle.register_pickle_by_value(llm_stages)
    first, last = Stage.remote(is_first=True), Stage.remote(is_first=False)
    ray.get([last.connect.remote(first.listen.remote()), first.accept.remote()])
    runs = [(engine, False) for engine in engines] + [("ray_asyncdag", True)] * (
        "ray_asyncdag" in engines
    )
    # Ray's Compiled Graph goes last, because its teardown sometimes hangs.
    for engine, is_async in sorted(runs, key=lambda run: run[0] == "ray"):
        with pipeline(engine, first, last, is_async) as (execute, graph):
            serve(execute, [Request(prompt, 2) for prompt in prompts], is_async, pause)
            requests = list(map(Request, prompts, lengths))
            began = time.perf_counter()
            serve(execute, requests, is_async, pause)
            rate = sum(lengths) / (time.perf_counter() - began)
            assert [request.tokens for request in requests] == expected
            print(f"{engine + ', async scheduling' * is_async:32}{rate:8.1f} tokens/s", flush=True)
            if pictures and engine == "ray_asyncdag":
                brief = [Request(prompts[0][:1], 5) for _ in range(STAGES * BATCH_SIZE)]
                with graph.timeline() as timeline:
                    serve(execute, brief, is_async, pause)
                timeline.save(pictures / f"llm-async-{'on' if is_async else 'off'}.png")
    print(f"{PROMPTS[0]}{tokenizer.decode(expected[0])!r}")
    print("The greedy tokens equal those of transformers.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--tokens", type=int, default=48, help="the shortest answer's length")
    parser.add_argument(
        "--scheduling-ms",
        type=float,
        default=0,
        help="a pause before each step, in place of a large server's scheduler",
    )
    parser.add_argument("--timelines", type=Path, help="a folder for pictures of a few steps")
    arguments = parser.parse_args()
    main(arguments.engines, arguments.tokens, arguments.scheduling_ms / 1000, arguments.timelines)
