"""Random unordered graphs with stages, branches, failures, cancellations and kills."""

import asyncio
import collections
import os
import random
import signal
import time

import pytest
import ray
from ray.exceptions import ActorDiedError

from ray_asyncdag import InputNode, MultiOutputNode, stage, when
from tests.api.test_differential import Refused, compute, digest, random_value
from tests.helpers import HANG_SECONDS, Worker, eventually

REQUESTS = 80


def plainly(label, returns, *inputs):
    return compute([], label, returns, *inputs) if returns else digest(list(inputs)) % 2


def one(actor, label, returns, number, *inputs):
    actor.seen.append((label, number))
    if (label + number) % 7 == 0:
        time.sleep(0.001)
    return plainly(label, returns, *inputs)


def batch(actor, label, returns, *columns):
    def outcome(row):
        try:
            return one(actor, label, returns, *row)
        except Refused as error:
            return error

    return [outcome(row) for row in zip(*columns, strict=True)]


class RandomService:
    """Its steps are (sources, returns, first value). `returns` is 0 for a test, None for `when`."""

    def __init__(self, rng, actors, doomed, retries):
        def add(bound, sources, returns):
            self.steps.append((sources, returns, len(nodes)))
            nodes.extend(bound if returns == 2 else [bound])
            visible.extend(range(self.steps[-1][2], len(nodes)))
            return len(nodes) - 1

        def add_call(returns):
            first = [0, 1] if not self.steps else []
            sources = [*first, visible[-1], *rng.choices(visible, k=rng.randint(0, 1))]
            target, function = rng.choice(actors).use.options(num_returns=returns or 1), one
            if rng.random() < 0.5:
                replicas = [*rng.sample(actors, rng.randint(1, 3)), *doomed]
                size = rng.choice([None, 1, 4])
                function = batch if size else one
                target = stage(
                    [each.use.options(num_returns=returns or 1) for each in replicas],
                    max_batch_size=size,
                    batch_wait_s=rng.choice([0, 0.001]) if size else 0,
                    max_retries=retries,
                )
            arguments = len(self.steps), returns, inp[2], *(nodes[i] for i in sources)
            return add(target.bind(function, *arguments), sources, returns)

        def add_branch():
            """A node that always runs, or one that only this branch can read."""
            if rng.random() < 0.3:
                always.append(rng.choice(visible))
                return always[-1]
            count = len(visible)
            for _ in range(rng.randint(1, 2)):
                add_step()
            last, visible[count:] = visible[-1], []
            return last

        def add_step():
            if 0 < len(self.steps) < 10 and rng.random() < 0.3:
                sources = [add_call(0), add_branch(), add_branch()]
                add(when(*(nodes[i] for i in sources)), sources, None)
            else:
                add_call(rng.choice([1, 1, 2]))

        self.steps, visible, always = [], [0, 1], []
        with InputNode() as inp:
            nodes = [inp[0], inp[1]]
            for _ in range(rng.randint(1, 6)):
                add_step()
        self.outputs = [len(nodes) - 1, *always]
        self.dag = MultiOutputNode([nodes[i] for i in self.outputs])

    def evaluate(self, arguments):
        """Each output's digest or Refused, the labels of the calls made, and if any failed."""
        values, ran = dict(enumerate(arguments)), set()

        def value(index):
            if index not in values:
                run_step(max(i for i, step in enumerate(self.steps) if step[2] <= index))
            return values[index]

        def run_step(label):
            sources, returns, first = self.steps[label]
            if returns is None:
                test = value(sources[0])
                chosen = test if test is Refused else value(sources[1 if test else 2])
                # A failure is never hidden by the branch that is not chosen.
                has_failed = any(values.get(source) is Refused for source in sources)
                values[first] = Refused if has_failed else chosen
                return
            inputs, results = [value(source) for source in sources], [Refused, Refused]
            if not any(each is Refused for each in inputs):
                ran.add(label)
                try:
                    result = plainly(label, returns, *inputs)
                    results = result if returns == 2 else [result]
                except Refused:
                    pass
            values.update(enumerate(results[: returns or 1], first))

        for index in sorted(self.outputs):
            value(index)
        # A node that nobody reads runs for its side effects.
        read = {source for sources, *_ in self.steps for source in sources}
        for _, returns, first in self.steps:
            if read.isdisjoint(range(first, first + (returns or 1))):
                value(first)
        outputs = [value(index) for index in self.outputs]
        has_failed = any(each is Refused for each in values.values())
        return [x if x is Refused else digest(x) for x in outputs], ran, has_failed


async def exercise(rng, model, graph, independent, kill, may_die):
    """Returns the calls that each request which was neither cancelled nor failed must have run."""
    needed = {}

    async def request(number, arguments, cancels):
        expected, ran, has_failed = model.evaluate(arguments)
        if has_failed and not independent:
            expected = [Refused] * len(expected)
        futures = await graph.execute_async(*arguments, number)
        if cancels:
            await asyncio.sleep(0.0002 * (number % 5))
            return [future.cancel() for future in futures]
        outcomes = await asyncio.gather(*futures, return_exceptions=True)
        if may_die and any(isinstance(each, ActorDiedError) for each in outcomes):
            return None
        assert [Refused if isinstance(x, Refused) else digest(x) for x in outcomes] == expected
        if not has_failed:
            needed[number] = ran
        return None

    async def client(numbers):
        for number in numbers:
            if number == REQUESTS // 2:
                kill()
            await request(number, *plans[number])

    plans = [((random_value(rng), random_value(rng)), rng.random() < 0.15) for _ in range(REQUESTS)]
    await asyncio.gather(*(client(range(first, REQUESTS, 8)) for first in range(8)))
    await graph.drain_async()
    return needed


@pytest.fixture(scope="module")
def threaded(cluster):
    return Worker.options(max_concurrency=4).remote()


@pytest.mark.parametrize("seed", range(30))
def test_a_random_service_agrees_with_plain_evaluation(
    workers, threaded, new_worker, compiled, seed
):
    rng, actors = random.Random(seed), [*workers, threaded]
    ray.get(threaded.reset.remote())
    doomed = [new_worker()] if seed % 5 == 0 else []
    pids = ray.get([each.pid.remote() for each in doomed])
    retries, independent = rng.choice([0, 1]), rng.random() < 0.4
    model = RandomService(rng, actors, doomed, retries)
    graph = compiled(model.dag, ordered=False, independent_outputs=independent)

    def kill():
        for pid in pids:
            os.kill(pid, signal.SIGKILL)

    running = exercise(rng, model, graph, independent, kill, doomed and not retries)
    needed = asyncio.run(asyncio.wait_for(running, HANG_SECONDS))
    eventually(lambda: graph.stats().arena_bytes["leased"] == 0)
    logs = ray.get([actor.history.remote() for actor in actors])
    calls = collections.Counter(call for log in logs for call in log)
    assert set(calls.values()) <= {1}
    for number, labels in needed.items():
        ran = {label for label, each in calls if each == number}
        assert ran == (labels & ran if doomed else labels)
