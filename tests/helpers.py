"""Actors and small tools that many tests use."""

import asyncio
import contextlib
import inspect
import os
import time
from pathlib import Path

import ray
from ray.dag import InputNode, MultiOutputNode
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

ROOT = Path(__file__).parent.parent
HANG_SECONDS = 30


@ray.remote(num_cpus=0)
class Worker:
    def __init__(self):
        self.reset()

    def reset(self):
        self.seen = []

    def history(self):
        return self.seen

    def pid(self):
        return os.getpid()

    def echo(self, value):
        return value

    def record(self, *values, **named):
        self.seen.append((*values, named) if named else values)
        return self.seen[-1]

    def apply(self, function, *values):
        return function(*values)

    def use(self, function, *values):
        return function(self, *values)


@ray.remote(num_cpus=0)
class Streamer(Worker.__ray_actor_class__):
    def generate(self, function, *values):
        try:
            for item in function(*values):
                self.seen.append("item")
                yield item
        finally:
            self.seen.append("closed")


@ray.remote(num_cpus=0)
class AsyncStreamer(Worker.__ray_actor_class__):
    async def apply(self, function, *values):
        result = function(*values)
        return await result if inspect.iscoroutine(result) else result

    async def generate(self, function, *values):
        try:
            if inspect.isasyncgen(items := function(*values)):
                async for item in items:
                    yield item
                return
            for item in items:
                self.seen.append("item")
                yield item
        finally:
            self.seen.append("closed")

    async def yield_and_hang(self, value):
        try:
            yield value
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            self.seen.append("cleaned up")


def streamer_like(worker, kind, **options):
    """A plain, threaded or async actor on the worker's node."""
    node = ray.get(worker.apply.remote(lambda: ray.get_runtime_context().get_node_id()))
    options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=False)
    if kind == "threaded":
        options["max_concurrency"] = 3
    return (AsyncStreamer if kind == "async" else Streamer).options(**options).remote()


class Gate:
    """Holds a method until the test opens it. Files reach even an actor that takes no calls."""

    def __init__(self, folder):
        self._entered, self._opened = folder / "entered", folder / "opened"

    def __call__(self, value):
        self._entered.touch()
        while not self.is_open():
            time.sleep(0.002)
        return value

    def until_entered(self):
        eventually(self._entered.exists)

    def is_open(self):
        return self._opened.exists()

    def open(self):
        self._opened.touch()


def eventually(condition, seconds=HANG_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"{condition} did not come true"
        time.sleep(0.005)


def chain(*stages):
    """A stage is an actor, which echoes, or an actor and the function that it applies."""
    with InputNode() as node:
        for stage in stages:
            node = _bind(stage, node)
    return node


def fan(*stages):
    with InputNode() as inp:
        return MultiOutputNode([_bind(stage, inp) for stage in stages])


def _bind(stage, node):
    return (
        stage[0].apply.bind(stage[1], node) if isinstance(stage, tuple) else stage.echo.bind(node)
    )


def run(graph, *args, **kwargs):
    return ray.get(graph.execute(*args, **kwargs), timeout=HANG_SECONDS)


def refuse_odd(number):
    if number % 2:
        raise KeyError(f"refused {number}")
    return number


def shared_bytes(pid="self"):
    """The memory behind each graph's file that the process has open."""
    sizes = {}
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(entry).startswith("/memfd:ray_asyncdag "):
                sizes[entry.stat().st_ino] = entry.stat().st_blocks * 512
    return sum(sizes.values())


def graph_mappings(pid="self"):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [line for line in lines if "memfd:ray_asyncdag" in line]
