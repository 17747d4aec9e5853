"""Answers questions over HTTP: embeds, searches, reranks if unsure, and streams a model's tokens.

    python examples/answer_service.py
    curl -N "localhost:8000/answer?question=How+many+legs+has+a+spider"

One actor owns the graph, so that the requests of all uvicorn workers share its batches.
"""

import argparse
import asyncio
import contextlib
import json
import os
from collections.abc import AsyncIterator
from typing import Annotated, Any

import ray
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse
from ray.exceptions import RayError

import ray_asyncdag
from ray_asyncdag import InputNode, NoReplicaError, Stream, direct, stage, when

NAMESPACE = "answers"
actor = ray.remote(num_cpus=0, max_restarts=-1)


@ray.remote(num_cpus=0)
class Front:
    def __init__(self, model: str, most_open: int) -> None:
        import answer_models as models

        self.new_writer = lambda: actor(models.Writer).remote(model)
        self.writer, self.most_open, self.open = self.new_writer(), most_open, 0
        self.updating = asyncio.Lock()
        embedders = [actor(models.Embedder).options(name=f"embedder-{i}").remote() for i in (0, 1)]
        index = actor(models.Index).remote(embedders[0].embed.remote(models.FACTS))

        embed = stage([each.embed for each in embedders], max_batch_size=32, max_retries=1)
        self.write = stage(self.writer.write)
        with InputNode() as inp:
            hits = index.search.bind(embed.bind(inp.question))
            best = when(index.is_unsure.bind(hits), index.rerank.bind(inp.question, hits), hits)
            words = self.write.bind(inp.question, best, inp.tokens)
        self.graph = ray_asyncdag.compile(words, restart=True)

    async def answer(self, question: str, tokens: int, seconds: float) -> AsyncIterator[Any]:
        """Its first item says whether the request is accepted."""
        if self.open >= self.most_open:
            yield False
            return
        self.open += 1
        loop, words = (
            asyncio.get_running_loop(),
            self.graph.stream(question=question, tokens=tokens),
        )
        deadline = loop.call_later(seconds, words.close)
        try:
            yield True
            async for word in words:
                yield word
            if loop.time() >= deadline.when():
                raise TimeoutError
        finally:
            self.open -= 1
            deadline.cancel()
            words.close()

    async def reload(self) -> None:
        """The old writer finishes the answers that it has begun."""
        async with self.updating:
            await self.write.add_async((new := self.new_writer()).write)
            old, self.writer = self.writer, new
            await self.write.remove_async(old.write)
            ray.kill(old)

    async def stats(self) -> dict[str, Any]:
        return (await asyncio.to_thread(self.graph.stats)).to_dict()


@contextlib.asynccontextmanager
async def connected(app: FastAPI) -> AsyncIterator[None]:
    with ray.init(namespace=NAMESPACE, log_to_driver=False):
        app.state.front = direct(ray.get_actor("front"))
        yield


app = FastAPI(lifespan=connected)


async def open_answer(
    question: Annotated[str, Query(max_length=500)],
    tokens: Annotated[int, Query(ge=1, le=500)] = 32,
    seconds: Annotated[float, Query(gt=0, le=600)] = 30,
) -> AsyncIterator[Stream[str]]:
    """FastAPI ends this when the client leaves, which closes the streams up to the writer."""
    with app.state.front.answer.remote(question, tokens, seconds) as words:
        if not await anext(words):
            raise HTTPException(503, "Too many answers are under way.", {"Retry-After": "1"})
        yield words


@app.get("/answer")
async def answer(words: Annotated[Stream[str], Depends(open_answer)]) -> StreamingResponse:
    async def events() -> AsyncIterator[str]:
        try:
            async for word in words:
                yield f"data: {json.dumps(word)}\n\n"
            yield "event: done\ndata: null\n\n"
        except (RayError, NoReplicaError) as error:
            cause = type(getattr(error, "cause", error)).__name__
            yield f"event: error\ndata: {json.dumps(cause)}\n\n"

    headers = {"X-Worker": str(os.getpid())}
    return StreamingResponse(events(), media_type="text/event-stream", headers=headers)


@app.post("/reload")
async def reload() -> None:
    await app.state.front.reload.remote()


@app.get("/stats")
async def stats() -> Any:
    return await app.state.front.stats.remote()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--most-open", type=int, default=16, help="answers under way at once")
    given = parser.parse_args()
    os.environ["RAY_ADDRESS"] = ray.init(namespace=NAMESPACE).address_info["gcs_address"]
    front = Front.options(name="front").remote(given.model, given.most_open)
    ray.get(front.stats.remote())
    uvicorn.run(
        "answer_service:app",
        host="127.0.0.1",
        port=given.port,
        workers=2,
        timeout_worker_healthcheck=60,
    )
