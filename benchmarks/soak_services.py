"""The soak's request graph: a request that outlasts all others, then kills and rolling updates."""

import asyncio
import faulthandler
import os
import random
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray
from ray.exceptions import ActorDiedError

import ray_asyncdag

CLIENTS, BATCH, CALLS_IN_FLIGHT = 32, 4, 2


@ray.remote(num_cpus=0)
class Front:
    def pid(self) -> int:
        return os.getpid()

    async def expand(self, number: int, until: Path | None) -> Any:
        while until and not until.exists():
            await asyncio.sleep(0.1)
        return np.full(20_000, number) if number % 16 == 0 else number


@ray.remote(num_cpus=0, max_restarts=-1)
class Replica:
    def pid(self) -> int:
        return os.getpid()

    def reduce(self, batch: list[Any]) -> list[Any]:
        numbers = [value if isinstance(value, int) else int(value[-1]) for value in batch]
        return [KeyError(n) if n % 1009 == 1 else (n, os.getpid()) for n in numbers]


class Service:
    def __init__(self, resources: Callable[[list[int]], str], hang_seconds: float) -> None:
        self._front, self._replicas = Front.remote(), [Replica.remote() for _ in range(3)]
        self._stage = ray_asyncdag.stage(
            [each.reduce for each in self._replicas],
            max_batch_size=BATCH,
            max_in_flight=CALLS_IN_FLIGHT,
        )
        with ray_asyncdag.InputNode() as inp:
            dag = self._stage.bind(self._front.expand.bind(inp[0], inp[1]))
        self._graph = ray_asyncdag.compile(dag)
        self._resources, self._hang_seconds = resources, hang_seconds
        self._sent = self._lost = 0
        self._served_by: set[int] = set()

    async def _client(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            number = self._sent = self._sent + 1
            future = await self._graph.execute_async(number, None)
            if number % 101 == 0:
                future.cancel()
                continue
            try:
                got, pid = await future
            except KeyError as error:
                assert error.cause.args == (number,)
            except ActorDiedError:
                self._lost += 1
            else:
                assert got == number, f"request {number} gave {got}"
                self._served_by.add(pid)

    def _load(self, is_over: Callable[[], bool]) -> "asyncio.Future[Any]":
        faulthandler.dump_traceback_later(self._hang_seconds, exit=True)
        return asyncio.gather(*(self._client(is_over) for _ in range(CLIENTS)))

    async def _report(self, label: str) -> None:
        pids = await asyncio.gather(*(x.pid.remote() for x in [self._front, *self._replicas]))
        print(f"{label}, {self._sent:,} requests: {self._resources([os.getpid(), *pids])}")

    async def _kill(self, replica: Any) -> None:
        """Returns once the restarted actor has served a request."""
        os.kill(pid := await replica.pid.remote(), signal.SIGKILL)
        self._served_by.clear()
        while (new := await self._pid_of(replica, pid)) == pid or new not in self._served_by:
            await asyncio.sleep(0.05)

    async def _pid_of(self, replica: Any, otherwise: int) -> int:
        try:
            return await replica.pid.remote()
        except ray.exceptions.RayActorError:
            return otherwise

    async def _replace(self, index: int) -> None:
        old, self._replicas[index] = self._replicas[index], Replica.remote()
        await self._stage.add_async(self._replicas[index].reduce)
        await self._stage.remove_async(old.reduce)
        ray.kill(old)

    async def run(self, rng: random.Random, requests: int, changes: int) -> None:
        with self._graph, tempfile.TemporaryDirectory() as folder:
            longest = await self._graph.execute_async(0, end := Path(folder, "end"))
            for fifth in range(1, 6):
                await self._load(lambda goal=requests * fifth // 5: self._sent >= goal)
                await self._report("beside a request that is still running")
            assert not self._lost
            for change in range(changes):
                lost, index = self._lost, rng.randrange(len(self._replicas))
                is_kill = change % 2 == 0
                task = asyncio.ensure_future(
                    self._kill(self._replicas[index]) if is_kill else self._replace(index)
                )
                await asyncio.gather(task, self._load(task.done))
                assert self._lost - lost <= is_kill * BATCH * CALLS_IN_FLIGHT
                if (change + 1) % max(changes // 5, 1) == 0:
                    await self._report(f"{change + 1} changes, {self._lost} lost with a replica")
            assert not longest.done()
            end.touch()
            assert (await longest)[0] == 0
