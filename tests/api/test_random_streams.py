"""Random streaming graphs with stages, batches, branches, failures, slow readers and closes."""

import asyncio
import itertools
import random

import pytest

from ray_asyncdag import InputNode, iterate, stage, when
from tests.api import test_streams
from tests.helpers import HANG_SECONDS, eventually

shared_streamers, streamers = test_streams.shared_streamers, test_streams.streamers


class Refused(Exception):
    pass


def mix(salt, *values):
    if (number := (salt + sum(values) * 31) % 1009) == 0:
        raise Refused
    return number


def mix_all(salt, *columns):
    def outcome(row):
        try:
            return mix(salt, *row)
        except Refused as error:
            return error

    return list(map(outcome, zip(*columns, strict=True)))


def spread(salt, value):
    return (mix(salt, value, each) for each in range(value % 3))


async def running_sums(most, items):
    total = 0
    for _ in range(most):
        if (item := await anext(items, None)) is None:
            return
        yield (total := total + item)


def add_step(rng, actors, items, scalar):
    """Returns its node, and a function that does the same to plain items and a scalar."""

    def method(name, among=actors, **options):
        if not options and rng.random() < 0.5:
            return getattr(rng.choice(among), name).options(num_returns=1)
        replicas = rng.sample(among, rng.randint(1, len(among)))
        return stage([getattr(each, name) for each in replicas], **options)

    salt, kind = rng.randrange(1000), rng.randrange(7)
    if kind == 0:
        node = method("apply").bind(mix, salt, items, scalar)
        return node, lambda xs, s: (mix(salt, x, s) for x in xs)
    if kind == 1:
        batched = method(
            "apply", max_batch_size=rng.choice([3, 50]), batch_wait_s=rng.choice([0, 1e-3])
        )
        return batched.bind(mix_all, salt, items, scalar), lambda xs, s: (
            mix(salt, x, s) for x in xs
        )
    if kind == 2:
        node = method("generate").bind(spread, salt, items)
        return node, lambda xs, _: (y for x in xs for y in spread(salt, x))
    if kind == 3:
        node = method("apply").bind(mix, salt, items, method("apply").bind(mix, 1, items))
        return node, lambda xs, _: (mix(salt, x, mix(1, x)) for x in xs)
    if kind == 4:
        is_odd = method("apply").bind((1).__and__, items)
        node = when(is_odd, method("apply").bind(mix, salt, items), items)
        return node, lambda xs, _: (mix(salt, x) if x % 2 else x for x in xs)
    if kind == 5:
        is_odd = method("apply").bind((1).__and__, scalar)
        node = when(is_odd, method("generate").bind(spread, salt, items), items)
        return node, lambda xs, s: (y for x in xs for y in (spread(salt, x) if s % 2 else [x]))
    most = rng.choice([5, 1000])
    node = method("generate", among=actors[-1:]).bind(running_sums, most, iterate(items))
    return node, lambda xs, _: itertools.accumulate(itertools.islice(xs, most))


@pytest.mark.parametrize("seed", range(25))
def test_a_random_stream_agrees_with_plain_generators(streamers, compiled, seed):
    rng, actors, plain_steps = random.Random(seed), list(streamers.values()), []
    with InputNode() as inp:
        node = stage([each.generate for each in actors]).bind(range, inp[0], inp[1])
        for _ in range(rng.randint(1, 4)):
            node, plain = add_step(rng, actors, node, inp[1])
            plain_steps.append(plain)
    graph = compiled(node)

    def expected(start, stop):
        items, got = range(start, stop), []
        for plain in plain_steps:
            items = plain(items, stop)
        try:
            got.extend(items)
        except Refused:
            got.append(Refused)
        return got

    async def request(start, stop, most, pause):
        got = []
        async with graph.stream(start, stop) as stream:
            await asyncio.sleep(pause)
            try:
                while len(got) < most and (item := await anext(stream, None)) is not None:
                    got.append(item)
            except Refused:
                got.append(Refused)
        assert got == expected(start, stop)[:most]

    async def all_requests():
        starts = [rng.randrange(1000) for _ in range(24)]
        plans = [
            (
                s,
                s + rng.choice([0, 1, 32, 33, 150]),
                rng.choice([0, 3, 999, 999]),
                rng.choice([0, 0.02]),
            )
            for s in starts
        ]
        await asyncio.gather(*itertools.starmap(request, plans))
        await graph.drain_async()

    asyncio.run(asyncio.wait_for(all_requests(), HANG_SECONDS))
    eventually(lambda: graph.stats().arena_bytes["leased"] == 0)
