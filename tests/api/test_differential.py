"""Random graphs, values, failures, drops and cancellations, against a plain evaluation."""

import asyncio
import random
import zlib

import numpy as np
import pytest
import ray
from ray.dag import InputNode, MultiOutputNode

from tests.helpers import HANG_SECONDS


class Refused(Exception):
    pass


def digest(value):
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if isinstance(value, dict):
        return digest(list(value.values()))
    return zlib.crc32(repr([*map(digest, value)] if isinstance(value, list) else value).encode())


def random_value(rng):
    size = rng.choice([0, 3, 100, 300, 20_000])
    array = np.random.default_rng(rng.getrandbits(32)).integers(99, size=size)
    return rng.choice([size, array, array[::2], array.tobytes(), {"a": array, "b": range(size)}])


def compute(log, label, returns, *inputs):
    """Depends on every input and on all that the actor has run before."""
    seed = digest([label, len(log), list(inputs)])
    log.append(seed)
    rng = random.Random(seed)
    if rng.random() < 0.04:
        raise Refused(label)
    passed_on = [value for value in inputs if isinstance(value, np.ndarray)]
    values = [rng.choice([random_value(rng), *passed_on]) for _ in range(returns)]
    return values[0] if returns == 1 else tuple(values)


def on_actor(actor, *args):
    return compute(actor.seen, *args)


class RandomGraph:
    def __init__(self, rng, workers):
        self.logs = [[] for _ in workers]
        self.calls = []
        with InputNode() as inp:
            nodes = [inp[0], inp[1]]
            for label in range(rng.randint(1, 9)):
                actor, returns = rng.randrange(len(workers)), rng.choice([1, 1, 2])
                sources = (
                    [0, 1] if not label else rng.choices(range(len(nodes)), k=rng.randint(1, 3))
                )
                method = workers[actor].use.options(num_returns=returns)
                bound = method.bind(on_actor, label, returns, *(nodes[i] for i in sources))
                nodes += [bound] if returns == 1 else bound
                self.calls.append((actor, returns, sources))
        self.outputs = rng.choices(range(len(nodes)), k=rng.randint(1, 3))
        self.dag = MultiOutputNode([nodes[i] for i in self.outputs])

    def evaluate(self, arguments, independent):
        """For each output: its digest, or the set of labels whose failure it may report."""
        values, failures = list(arguments), set()
        for label, (actor, returns, sources) in enumerate(self.calls):
            inputs = [values[i] for i in sources]
            if failed := set().union(*(v for v in inputs if isinstance(v, set))):
                values += [failed] * returns
                continue
            try:
                result = compute(self.logs[actor], label, returns, *inputs)
                values += [result] if returns == 1 else result
            except Refused:
                failures.add(label)
                values += [{label}] * returns
        if failures and not independent:
            return [failures] * len(self.outputs)
        return [
            values[i] if isinstance(values[i], set) else digest(values[i]) for i in self.outputs
        ]


async def exercise(rng, model, graph, independent):
    pending, kept = [], []

    async def settle(result, expected):
        try:
            value = await result if asyncio.isfuture(result) else ray.get(result)
        except Refused as error:
            assert error.cause.args[0] in expected
        else:
            assert digest(value) == expected
            kept.append((value, expected))

    for _ in range(80):
        arguments = random_value(rng), random_value(rng)
        results = (
            graph.execute(*arguments)
            if rng.random() < 0.5
            else await graph.execute_async(*arguments)
        )
        for result, expected in zip(results, model.evaluate(arguments, independent), strict=True):
            fate = rng.random()
            if fate < 0.1 and asyncio.isfuture(result):
                result.cancel()
            elif fate > 0.2:
                pending.append((result, expected))
        while pending and rng.random() < 0.55:
            await settle(*pending.pop(rng.randrange(len(pending))))
    await asyncio.gather(*(settle(*entry) for entry in pending))
    await graph.drain_async()
    return kept


@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph_agrees_with_plain_evaluation(workers, compiled, seed):
    rng = random.Random(seed)
    model, independent = RandomGraph(rng, workers), rng.random() < 0.4
    graph = compiled(model.dag, independent_outputs=independent)
    kept = asyncio.run(asyncio.wait_for(exercise(rng, model, graph, independent), HANG_SECONDS))
    graph.teardown()
    assert [digest(value) for value, _ in kept] == [expected for _, expected in kept]
    assert ray.get([worker.history.remote() for worker in workers]) == model.logs
