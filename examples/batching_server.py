"""A FastAPI server on a ReplicaPool: requests are batched, overload is a 503, and a request whose
client has gone before it is sent never runs.

    python examples/batching_server.py --port 8000
    curl "localhost:8000/shout?text=hello"
"""

import argparse
import asyncio
import time
from dataclasses import asdict
from typing import Any

import ray
import uvicorn
from fastapi import FastAPI, HTTPException, Request, Response

from ray_asyncdag import BacklogFullError, NoReplicaError, ReplicaPool

CLIENT_CLOSED_REQUEST = 499


@ray.remote(num_cpus=0)
class Model:
    def shout(self, texts: list[str]) -> list[str]:
        # Like a GPU, it takes as long for a batch as for one request.
        time.sleep(0.01)
        return [text.upper() for text in texts]


async def until_disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def make_app(pool: ReplicaPool) -> FastAPI:
    app = FastAPI()

    @app.get("/shout")
    async def shout(text: str, request: Request) -> Any:
        # The server does not cancel a handler when its client goes, so the handler has to look.
        answer = asyncio.create_task(pool.submit_async(text))
        gone = asyncio.create_task(until_disconnected(request))
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else Response(status_code=CLIENT_CLOSED_REQUEST)
        except (BacklogFullError, NoReplicaError) as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from error
        finally:
            answer.cancel()
            gone.cancel()

    @app.get("/stats")
    async def stats() -> dict[str, Any]:
        return asdict(pool.stats())

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    models = [Model.remote() for _ in range(2)]
    with ReplicaPool(
        models, "shout", max_batch_size=16, batch_wait_s=0.002, max_backlog=256
    ) as pool:
        uvicorn.run(make_app(pool), host="127.0.0.1", port=port)
