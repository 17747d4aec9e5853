"""Times the example service's models in its graph, and the same models behind Ray Serve's handles.

    python scripts/local_ray.py python -m benchmarks.answers [--pictures FOLDER]

Both are called from this process, with no HTTP.
"""

import argparse
import asyncio
import itertools
import os
import statistics
import sys
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import ray

from benchmarks import timing
from benchmarks.services import SERVE_TUNING
from ray_asyncdag import direct

EXAMPLES = str(Path(__file__).parent.parent / "examples")
MODEL, CLIENTS, REQUESTS = "distilbert/distilgpt2", 4, 48
QUESTIONS = ["What is the capital of Portugal?", "How many legs does it have?", "Has Venus a moon?"]

Ask = Callable[[str, int], AsyncIterator[str]]


async def measure(name: str, ask: Ask, tokens: int) -> set[tuple[str, str]]:
    async def client(count: int) -> None:
        for question in itertools.islice(questions, count):
            began, words = time.perf_counter(), []
            async for word in ask(question, tokens):
                firsts.extend([] if words else [time.perf_counter() - began])
                words.append(word)
            wholes.append(time.perf_counter() - began)
            answers.add((question, "".join(words)))

    questions, answers = itertools.cycle(QUESTIONS), set()
    for count in (1, REQUESTS // CLIENTS):
        firsts, wholes, began = [], [], time.perf_counter()
        await asyncio.gather(*(client(count) for _ in range(CLIENTS)))
    print(
        f"{name}, {tokens} tokens: {REQUESTS / (time.perf_counter() - began):.1f} a second, "
        f"first token {statistics.median(firsts) * 1e3:.0f} ms, "
        f"p99 {timing.percentile(wholes, 0.99) * 1e3:.0f} ms"
    )
    return answers


def on_serve(models: Any) -> Ask:
    from ray import serve

    class Embedder(models.Embedder):
        @serve.batch(max_batch_size=32, batch_wait_timeout_s=0)
        async def one(self, texts: list[str]) -> list[Any]:
            return list(self.embed(texts))

    class Index(models.Index):
        async def best(self, question: str, vector: Any) -> Any:
            hits = self.search(vector)
            return self.rerank(question, hits) if self.is_unsure(hits) else hits

    class Writer(models.Writer):
        async def words(self, *arguments: Any) -> AsyncIterator[str]:
            for word in self.write(*arguments):
                yield word
                await asyncio.sleep(0)

    def deploy(kind: type, replicas: int, *arguments: Any) -> Any:
        options = dict(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=100)
        logging = {"enable_access_log": False, "log_level": "ERROR"}
        bound = serve.deployment(kind, num_replicas=replicas, logging_config=logging, **options)
        return serve.run(bound.bind(*arguments), name=kind.__name__, route_prefix=None)

    serve.start(proxy_location="Disabled")
    embedder, writer = deploy(Embedder, 2), deploy(Writer, 1, MODEL)
    index = deploy(Index, 1, models.Embedder().embed(models.FACTS))
    return lambda q, tokens: writer.options(stream=True).words.remote(
        q, index.best.remote(q, embedder.one.remote(q)), tokens
    )


def draw(front: Any, folder: Path) -> None:
    front.graph.visualize(str(folder / "answers-graph"))
    (folder / "answers-graph").unlink()
    with front.graph.timeline() as timeline:
        for ref in [front.graph.execute(question=each, tokens=4) for each in QUESTIONS]:
            ref.get()
    timeline.save(folder / "answers-timeline.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pictures", type=Path, help="draw the graph and a timeline there")
    pictures = parser.parse_args().pictures
    sys.path.append(EXAMPLES)
    os.environ.update(SERVE_TUNING, PYTHONPATH=EXAMPLES)
    ray.init(log_to_driver=False, logging_level="error")
    import answer_models
    import answer_service

    async def ours(question: str, tokens: int) -> AsyncIterator[str]:
        words = front.answer.remote(question, tokens, 600)
        assert await anext(words)
        async for word in words:
            yield word

    front = direct(answer_service.Front.remote(MODEL, 100))
    run = asyncio.new_event_loop().run_until_complete
    answers = [run(measure("ray_asyncdag", ours, tokens)) for tokens in (1, 8)]
    if pictures:
        ray.get(front.__ray_call__.remote(draw, pictures.resolve()))
    ray.kill(front)
    ask = on_serve(answer_models)
    assert [run(measure("Serve", ask, tokens)) for tokens in (1, 8)] == answers


if __name__ == "__main__":
    main()
