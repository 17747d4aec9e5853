"""A long run outside CI: mixed executions with flat resources, random kills, then a service."""

from scripts.local_ray import keep_local

keep_local()

import argparse
import asyncio
import faulthandler
import fractions
import os
import random
import signal
import statistics
import threading
import time
from collections import deque
from typing import Any

import numpy as np
import psutil
import ray
from ray.dag import InputNode, MultiOutputNode
from ray.exceptions import ActorDiedError

import ray_asyncdag
from benchmarks.soak_services import Service

HANG_SECONDS = 120
SAMPLES = 10


@ray.remote(num_cpus=0, max_restarts=-1)
class Stage:
    def pid(self) -> int:
        return os.getpid()

    def forward(self, message: tuple[int, Any]) -> tuple[int, Any]:
        if message[0] % 10_007 == 0:
            raise KeyError(message[0])
        return message

    def copy(self, message: tuple[int, Any]) -> tuple[int, Any]:
        number, payload = message
        if not isinstance(payload, np.ndarray):
            return message
        copy = (ray_asyncdag.empty if number % 2 else np.empty)(payload.shape, payload.dtype)
        copy[:] = payload
        return number, copy


def compile_graph(actors: list[Any], **options: Any) -> ray_asyncdag.CompiledDAG:
    first, second, third = actors
    with InputNode() as inp:
        middle = first.forward.bind(inp)
        dag = MultiOutputNode([second.forward.bind(middle), third.copy.bind(middle)])
    return ray_asyncdag.compile(dag, **options)


def make_message(graph: Any, rng: random.Random, number: int) -> tuple[int, Any]:
    kind = rng.random()
    if kind < 0.6:
        return number, number
    if kind < 0.65:
        return number, deque([number, fractions.Fraction(number, 7), number])
    if kind < 0.85:
        return number, [number, "text" * rng.randrange(300), number]
    size = int(2 ** rng.uniform(0, 13 if kind < 0.9995 else 20))
    array = rng.choice([np.empty, graph.empty])(size, int)
    array[:] = number
    return number, array


def check(number: int, outputs: list[tuple[int, Any]]) -> None:
    for got, payload in outputs:
        ends = (payload, payload) if isinstance(payload, int) else (payload[0], payload[-1])
        assert (got, *ends) == (number, number, number), f"execution {number} gave {got}, {ends}"


async def run_executions(graph: Any, rng: random.Random, numbers: range) -> None:
    pending: deque[tuple[int, Any]] = deque()
    held: deque[tuple[int, Any]] = deque(maxlen=100)

    async def settle() -> None:
        number, results = pending.popleft()
        try:
            is_async = asyncio.isfuture(results[0])
            outputs = [await future for future in results] if is_async else ray.get(results)
        except KeyError as error:
            assert error.cause.args == (number,)
            return
        check(number, outputs)
        if number % 50 == 0:
            held.append((number, outputs))
            check(*held[0])

    for number in numbers:
        message = make_message(graph, rng, number)
        results = graph.execute(message) if number & 64 else await graph.execute_async(message)
        if number % 97 or number % 10_007 == 0:
            pending.append((number, results))
        while len(pending) > number // 1000 % 16:
            await settle()
    while pending:
        await settle()


def resources(pids: list[int]) -> str:
    processes = [psutil.Process(pid) for pid in pids]
    private = sum(p.memory_info().rss - p.memory_info().shared for p in processes)
    links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
    files = [link for link in links if "memfd:ray_asyncdag " in os.path.realpath(link)]
    shared = sum({stat.st_ino: stat.st_blocks * 512 for stat in map(os.stat, files)}.values())
    return (
        f"{private / 2**20:.0f} MiB private, {shared / 2**20:.0f} MiB shared, "
        f"{sum(p.num_fds() for p in processes)} descriptors"
    )


def soak(actors: list[Any], rng: random.Random, executions: int) -> None:
    pids = [os.getpid(), *ray.get([actor.pid.remote() for actor in actors])]
    step, began = executions // SAMPLES, time.monotonic()
    with compile_graph(actors) as graph:
        for start in range(1, executions + 1, max(step, 1)):
            faulthandler.dump_traceback_later(HANG_SECONDS + step / 5000, exit=True)
            asyncio.run(run_executions(graph, rng, range(start, start + step)))
            seconds = time.monotonic() - began
            print(f"{start + step - 1:>12,} in {seconds:4.0f} s: {resources(pids)}", flush=True)


def kill_at_random(actors: list[Any], rng: random.Random, kills: int) -> None:
    def kill(pid: int) -> None:
        killed_at.append(time.monotonic())
        os.kill(pid, signal.SIGKILL)

    killed_at: list[float] = []
    delays = []
    with compile_graph(actors, restart=True) as graph:
        for _ in range(kills):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            check(1, ray.get(graph.execute((1, 1))))
            pid = ray.get(rng.choice(actors).pid.remote())
            threading.Timer(rng.uniform(0, 0.05), kill, [pid]).start()
            try:
                asyncio.run(run_executions(graph, rng, range(1, 10**9)))
            except ActorDiedError:
                delays.append(time.monotonic() - killed_at[-1])
        check(1, ray.get(graph.execute((1, 1))))
        pids = [os.getpid(), *ray.get([actor.pid.remote() for actor in actors])]
        print(
            f"{kills} kills, no hang and no wrong result; the error came after "
            f"{statistics.median(delays):.2f} s (median), {max(delays):.2f} s (most); "
            f"{resources(pids)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--executions", type=int, default=10_000_000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--changes", type=int, default=400, help="replica kills and updates")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    ray.init("local", num_cpus=1, include_dashboard=False, log_to_driver=False)
    actors, rng = [Stage.remote() for _ in range(3)], random.Random(arguments.seed)
    if arguments.executions:
        soak(actors, rng, arguments.executions)
    if arguments.kills:
        kill_at_random(actors, rng, arguments.kills)
    if arguments.requests:
        service = Service(resources, HANG_SECONDS)
        asyncio.run(service.run(rng, arguments.requests, arguments.changes))


if __name__ == "__main__":
    main()
