"""Streams: generators, methods that run for each item, `iterate`, credit and closing."""

import asyncio
import itertools
import os
import signal
import threading
import time

import numpy as np
import pytest
import ray
from ray.exceptions import ActorDiedError

import ray_asyncdag
from ray_asyncdag import InputNode, MultiOutputNode, iterate, stage, when
from tests.helpers import HANG_SECONDS, eventually, run, streamer_like

# Each hop of a stream has 32 items of credit, and no graph here has more than five hops.
MOST_AHEAD = 5 * 32 + 8


@pytest.fixture(scope="module")
def shared_streamers(shared_workers):
    kinds = ["plain", "threaded", "async"]
    return {kind: streamer_like(w, kind) for kind, w in zip(kinds, shared_workers, strict=True)}


@pytest.fixture
def streamers(shared_streamers):
    ray.get([each.reset.remote() for each in shared_streamers.values()], timeout=HANG_SECONDS)
    return shared_streamers


@pytest.fixture(params=["plain", "threaded", "async"])
def streamer(streamers, request):
    return streamers[request.param]


@pytest.fixture(params=["stage", "bind"])
def bound(request):
    """The two ways of binding a method."""
    return stage if request.param == "stage" else lambda method: method.options(num_returns=1)


def count_of(actor, event):
    return ray.get(actor.history.remote()).count(event)


def endless(_):
    return itertools.count()


def three_then_error(_):
    yield from range(3)
    raise KeyError("no fourth")


def until_error(items, kind):
    got = []
    with pytest.raises(kind):
        got.extend(items)
    return got


async def collect(items):
    return [item async for item in items]


def test_items_come_in_order_however_they_are_read(streamer, bound, compiled):
    with InputNode() as inp:
        graph = compiled(bound(streamer.generate).bind(range, inp))
    for count in (0, 1, 3000):
        assert list(graph.stream(count)) == [*range(count)]
        assert asyncio.run(collect(graph.stream(count))) == [*range(count)]
        assert run(graph, count) == [*range(count)]
    assert graph.stats().cancelled == 0


def test_a_method_runs_for_each_item_with_a_fresh_copy_of_its_other_arguments(
    streamers, streamer, bound, compiled
):
    def spoil(item, options):
        options.append(item)
        return options

    with InputNode() as inp:
        items = stage(streamers["plain"].generate).bind(range, inp[0])
        graph = compiled(bound(streamer.apply).bind(spoil, items, inp[1]))
    assert list(graph.stream(100, ["x"])) == [["x", item] for item in range(100)]


def test_a_generator_for_each_item_is_flattened(streamer, bound, compiled):
    with InputNode() as inp:
        items = bound(streamer.generate).bind(range, inp)
        graph = compiled(bound(streamer.generate).bind(range, items))
    assert list(graph.stream(50)) == [each for item in range(50) for each in range(item)]


def test_an_error_arrives_after_the_items_before_it(streamers, streamer, bound, compiled):
    def slowly(item):
        time.sleep(0.01)
        return item

    with InputNode() as inp:
        items = bound(streamer.generate).bind(three_then_error, inp)
        streamers["async"].apply.bind(str, items)
        graph = compiled(bound(streamers["plain"].apply).bind(slowly, items))
    assert until_error(graph.stream(0), KeyError) == [0, 1, 2]
    with pytest.raises(KeyError, match="no fourth"):
        run(graph, 0)


def test_a_failure_in_one_item_closes_the_generator(streamers, streamer, bound, compiled):
    with InputNode() as inp:
        items = bound(streamer.generate).bind(endless, inp)
        graph = compiled(bound(streamers["plain"].apply).bind(lambda x: 1 // (x - 2), items))
    with pytest.raises(ZeroDivisionError):
        run(graph, 0)
    assert until_error(graph.stream(0), ZeroDivisionError) == [-1, -1]
    eventually(lambda: count_of(streamer, "closed") == 2)


def test_a_failure_does_not_wait_for_the_generators_other_readers(streamers, bound, compiled):
    actor = streamers["plain"]
    with InputNode() as inp:
        items = bound(actor.generate).bind(endless, inp)
        bound(actor.apply).bind(str, items)
        failing = bound(actor.apply).bind(lambda x: 1 // (x - 2), items)
        graph = compiled(bound(actor.apply).bind(max, items, failing))
    assert until_error(graph.stream(0), ZeroDivisionError) == [0, 1]
    graph.drain(HANG_SECONDS)


def test_an_item_that_cannot_be_sent_ends_its_stream(streamer, bound, compiled):
    with InputNode() as inp:
        graph = compiled(bound(streamer.generate).bind(lambda _: [1, threading.Lock(), 3], inp))
    assert until_error(graph.stream(0), TypeError) == [1]
    eventually(lambda: count_of(streamer, "closed") == 1)


def test_an_unread_stream_parks_only_its_own_producer(streamer, bound, compiled):
    with InputNode() as inp:
        items = bound(streamer.generate).bind(range, inp)
        graph = compiled(bound(streamer.apply).bind(int, items))
    unread = [graph.stream(10**9) for _ in range(6)]
    assert sum(graph.stream(2000)) == sum(range(2000))
    assert count_of(streamer, "item") - 2000 <= 6 * MOST_AHEAD
    assert [next(each) for each in unread] == [0] * 6


@pytest.mark.parametrize("how", ["close", "with", "drop", "timeout", "teardown"])
def test_ending_a_stream_closes_its_generators_all_the_way_up(streamer, bound, compiled, how):
    with InputNode() as inp:
        items = bound(streamer.generate).bind(endless, inp)
        graph = compiled(bound(streamer.generate).bind(endless, items))

    async def read_until_timeout(stream):
        async with stream:
            await asyncio.wait_for(collect(stream), 0.05)

    stream = graph.stream(0)
    assert next(stream) == 0
    if how == "close":
        stream.close()
        assert list(stream) == []
    elif how == "with":
        with stream:
            next(stream)
    elif how == "drop":
        del stream
    elif how == "timeout":
        with pytest.raises(asyncio.TimeoutError):
            asyncio.run(read_until_timeout(stream))
    else:
        graph.teardown()
        until_error(stream, ray_asyncdag.GraphClosedError)
    eventually(lambda: count_of(streamer, "closed") == 2)
    if how != "teardown":
        graph.drain(HANG_SECONDS)


def test_closing_cancels_a_generator_that_is_waiting(streamers, bound, compiled):
    with InputNode() as inp:
        graph = compiled(bound(streamers["async"].yield_and_hang).bind(inp))
    with graph.stream("only") as stream:
        assert next(stream) == "only"
    graph.drain(HANG_SECONDS)
    assert count_of(streamers["async"], "cleaned up") == 1


def test_generators_of_a_plain_actor_take_turns(streamers, compiled, gate):
    def letters(letter):
        return [gate(letter)] * 10

    actor = streamers["plain"]
    with InputNode() as inp:
        items = actor.generate.options(num_returns=1).bind(letters, inp)
        graph = compiled(actor.record.bind(items))
    refs = [graph.execute(letter) for letter in "ab"]
    time.sleep(0.1)
    gate.open()
    ray.get(refs)
    order = "".join(each[0] for each in ray.get(actor.history.remote()) if isinstance(each, tuple))
    assert "abab" in order


def test_a_thousand_streams_are_each_whole(streamers, bound, compiled):
    async def read_all():
        return await asyncio.gather(*(collect(graph.stream(n, n + 70)) for n in range(1100)))

    with InputNode() as inp:
        graph = compiled(bound(streamers["plain"].generate).bind(range, inp[0], inp[1]))
    assert asyncio.run(read_all()) == [[*range(n, n + 70)] for n in range(1100)]


def test_items_of_different_executions_share_batches(streamers, streamer, compiled):
    def sizes(items, labels):
        return [
            KeyError() if x == 2 and label == "bad" else (x, len(set(labels)))
            for x, label in zip(items, labels, strict=True)
        ]

    with InputNode() as inp:
        items = stage(streamers["plain"].generate).bind(range, inp[0])
        batched = stage(streamer.apply, max_batch_size=12, batch_wait_s=HANG_SECONDS)
        graph = compiled(batched.bind(sizes, items, inp[1]))
    one, other, bad = (graph.stream(4, label) for label in ("one", "other", "bad"))
    assert list(one) == list(other) == [(item, 3) for item in range(4)]
    assert until_error(bad, KeyError) == [(0, 3), (1, 3)]


def test_a_batch_that_does_not_fill_runs_when_it_is_due(streamers, streamer, compiled):
    with InputNode() as inp:
        items = stage(streamers["plain"].generate).bind(range, inp)
        graph = compiled(
            stage(streamer.apply, max_batch_size=99, batch_wait_s=0.02).bind(list, items)
        )
    assert list(graph.stream(70)) == [*range(70)]


def test_the_items_of_a_stream_stay_on_one_replica(streamers, compiled):
    with InputNode() as inp:
        items = stage(streamers["plain"].generate).bind(range, inp)
        replicas = stage([each.apply for each in streamers.values()])
        graph = compiled(replicas.bind(lambda item: (item, os.getpid()), items))
    streams = [graph.stream(500) for _ in range(6)]
    firsts = [next(stream) for stream in streams]
    for (_, pid), stream in zip(firsts, streams, strict=True):
        assert list(stream) == [(item, pid) for item in range(1, 500)]
    assert len({pid for _, pid in firsts}) == 3


@pytest.mark.parametrize("retries", [0, 1])
def test_a_death_ends_only_the_streams_of_that_generator(workers, streamers, compiled, retries):
    doomed = streamer_like(workers[2], "plain")
    with InputNode() as inp:
        replicas = stage([doomed.generate, streamers["plain"].generate], max_retries=retries)
        graph = compiled(replicas.bind(lambda n: ((x, os.getpid()) for x in range(n)), inp))
    by_pid = {next(stream)[1]: stream for stream in [graph.stream(1000), graph.stream(1000)]}
    lost, (spared,) = by_pid.pop(pid := ray.get(doomed.pid.remote())), by_pid.values()
    os.kill(pid, signal.SIGKILL)
    items = [item for item, _ in until_error(lost, ActorDiedError)]
    assert items == [*range(1, len(items) + 1)]
    assert [item for item, _ in spared] == [*range(1, 1000)]


@pytest.mark.parametrize("retries", [0, 1])
def test_the_items_that_a_dead_replica_held_are_retried(workers, streamers, compiled, retries):
    doomed, source = streamer_like(workers[2], "plain"), streamers["threaded"]
    with InputNode() as inp:
        replicas = stage(doomed.apply, max_retries=retries)
        items = stage(source.generate).bind(range, inp)
        graph = compiled(replicas.bind(lambda item: (item, os.getpid()), items))
    _, pid = next(stream := graph.stream(1000))
    replicas.add(streamers["plain"].apply)
    os.kill(pid, signal.SIGKILL)
    items = [item for item, _ in (stream if retries else until_error(stream, ActorDiedError))]
    assert items == [*range(1, 1000 if retries else len(items) + 1)]
    eventually(lambda: count_of(source, "closed") == 1)


def test_a_condition_chooses_a_whole_stream(streamers, bound, compiled):
    first, second = streamers["plain"], streamers["async"]
    with InputNode() as inp:
        numbers = bound(first.generate).bind(range, inp[0])
        letters = bound(second.generate).bind(str, inp[0])
        graph = compiled(when(inp[1], numbers, when(inp[2], letters, inp[3])))
    assert list(graph.stream(100, True, True, True)) == [*range(100)]
    assert count_of(second, "closed") == 0
    assert list(graph.stream(12, False, True, True)) == ["1", "2"]
    assert list(graph.stream(12, False, False, "one")) == ["one"]
    assert count_of(first, "closed") == 1
    with InputNode() as inp:
        graph = compiled(when(inp, bound(first.generate).bind(range, inp)))
    assert [run(graph, 0), run(graph, 2)] == [[], [0, 1]]


def test_a_condition_that_is_a_stream_chooses_for_each_item(streamers, bound, compiled):
    actor = streamers["threaded"]
    with InputNode() as inp:
        items = bound(streamers["plain"].generate).bind(range, inp)
        is_odd = bound(actor.apply).bind(lambda item: item % 2, items)
        offset = actor.apply.bind(abs, inp)
        graph = compiled(when(is_odd, bound(actor.record).bind(items, offset), otherwise=items))
    assert list(graph.stream(200)) == [(x, 200) if x % 2 else x for x in range(200)]
    assert len(ray.get(actor.history.remote())) == 100


def test_iterate_gives_one_call_the_whole_stream(streamers, streamer, bound, compiled):
    async def total(items):
        return sum([item async for item in items])

    async def pairs(items):
        async for item in items:
            yield item, await anext(items)

    reader = streamers["async"]
    with InputNode() as inp:
        items = bound(streamer.generate).bind(range, inp)
        summed = bound(reader.apply).bind(total, iterate(items))
        graph = compiled(
            MultiOutputNode([summed, bound(reader.generate).bind(pairs, iterate(items))])
        )
    assert run(graph, 300) == [sum(range(300)), [(x, x + 1) for x in range(0, 300, 2)]]


def test_an_iterator_raises_the_error_and_an_early_return_closes_the_stream(
    streamers, bound, compiled
):
    async def first_five(items):
        got = []
        try:
            while len(got) < 5:
                got.append(await anext(items))
        except KeyError:
            got.append("error")
        return got

    with InputNode() as inp:
        items = bound(streamers["plain"].generate).bind(inp, 0)
        graph = compiled(bound(streamers["async"].apply).bind(first_five, iterate(items)))
    assert run(graph, three_then_error) == [0, 1, 2, "error"]
    assert run(graph, endless) == [0, 1, 2, 3, 4]
    assert count_of(streamers["plain"], "closed") == 2


def test_streams_of_one_source_can_be_iterated_one_after_the_other(streamers, bound, compiled):
    async def one_by_one(*streams):
        return [await collect(stream) for stream in streams]

    actor = streamers["async"]
    with InputNode() as inp:
        items = bound(actor.generate).bind(range, inp)
        texts = bound(actor.apply).bind(str, items)
        graph = compiled(bound(actor.apply).bind(one_by_one, iterate(texts), iterate(items)))
    assert run(graph, 999) == [[*map(str, range(999))], [*range(999)]]


def test_several_outputs_of_one_stream_come_as_lists(streamers, compiled):
    actor = streamers["plain"]
    with InputNode() as inp:
        items = stage(actor.generate).bind(range, inp)
        high, low = stage(actor.apply.options(num_returns=2)).bind(divmod, items, 10)
        graph = compiled(MultiOutputNode([low, items, high, low]))
    assert list(graph.stream(99)) == [[x % 10, x, x // 10, x % 10] for x in range(99)]


def test_large_items_fit_in_little_memory_beside_an_unread_stream(streamer, bound, compiled):
    def arrays(count):
        array = np.zeros(1 << 20, "u1")
        for number in range(count):
            array[:] = number
            yield array

    with InputNode() as inp:
        graph = compiled(bound(streamer.generate).bind(arrays, inp), max_memory=12 << 20)
    with graph.stream(200) as unread:
        assert [int(array[-1]) for array in graph.stream(100)] == [*range(100)]
        time.sleep(0.6)
        assert [int(array[-1]) for array in unread] == [*range(200)]
    eventually(lambda: graph.stats().arena_bytes["leased"] == 0)
    with pytest.raises(ray_asyncdag.GraphMemoryError):
        run(graph, 100)


def test_a_stream_of_a_full_graph_starts_when_it_is_read(streamers, compiled):
    with InputNode() as inp:
        graph = compiled(stage(streamers["plain"].generate).bind(iter, inp))
    with graph.paused():
        given = [1, 2]
        first, second = graph.stream(given), graph.stream(given)
        given.clear()
    assert list(first) == asyncio.run(collect(second)) == [1, 2]


def test_a_plain_bind_of_a_generator_works_under_install(streamers, installed):
    with InputNode() as inp:
        dag = streamers["plain"].generate.bind(range, inp)
    with dag.experimental_compile() as graph:
        assert list(graph.stream(3)) == [0, 1, 2]
        assert "yielding items" in graph.explain()


def test_streams_that_could_not_flow_are_refused(streamers, compiled):
    plain, reader = streamers["plain"], streamers["async"]

    def refuse(build, message, **options):
        with InputNode() as inp:
            one, other = (stage(plain.generate).bind(range, inp) for _ in range(2))
            dag = build(inp, one, other)
        with pytest.raises((ValueError, TypeError), match=message):
            compiled(dag, **options).stream(1)

    refuse(lambda _, a, b: plain.record.bind(a, b), "two different streams")
    refuse(lambda _, a, b: reader.apply.bind(a, iterate(b)), "for all its streams")
    refuse(lambda _, a, b: plain.record.bind(a, reader.apply.bind(sum, iterate(a))), "deadlock")
    refuse(lambda inp, a, b: reader.apply.bind(sum, iterate(inp)), "no stream")
    refuse(lambda _, a, b: iterate(a), "only be an argument")
    refuse(lambda _, a, b: plain.apply.bind(sum, iterate(a)), "async def")
    refuse(lambda _, a, b: stage(plain.generate, max_batch_size=2).bind(range, a), "batches")
    refuse(lambda _, a, b: stage(plain.generate, max_in_flight=2).bind(range, a), "max_in_flight")
    refuse(lambda _, a, b: a, "unordered", ordered=True)
    refuse(lambda _, a, b: MultiOutputNode([a, b]), "same generator")
    refuse(lambda inp, a, b: plain.record.bind(inp), "Use execute")
    with pytest.raises(ValueError, match="all be generators"):
        stage([plain.generate, reader.apply])


def test_a_pool_streams_from_actors_and_graphs(streamers, compiled):
    with InputNode() as inp:
        graph = compiled(stage(streamers["async"].generate).bind(inp[0], inp[1]))
    with ray_asyncdag.ReplicaPool([streamers["plain"], graph], "generate") as pool:
        unread = [pool.stream(endless, 0) for _ in range(10)]
        assert list(pool.stream(range, 100)) == pool.submit(range, 100).result() == [*range(100)]
        assert until_error(pool.stream(three_then_error, 0), KeyError) == [0, 1, 2]
        assert [next(each) for each in unread] == [0] * 10
        unread.clear()
    assert count_of(streamers["plain"], "closed") + count_of(streamers["async"], "closed") == 13


def test_a_pools_streams_wait_for_a_place_and_move_on_after_a_death(workers, streamers, gate):
    async def read_all():
        return await asyncio.gather(*(collect(pool.stream(range, n)) for n in range(50, 60)))

    doomed = streamer_like(workers[2], "plain")
    options = dict(max_in_flight=1, max_retries=1)
    with ray_asyncdag.ReplicaPool([doomed, streamers["plain"]], "generate", **options) as pool:
        stream = pool.stream(gate, "ab")
        gate.until_entered()
        ray.kill(doomed)
        time.sleep(0.3)
        gate.open()
        assert list(stream) == ["a", "b"]
        with pool.stream(endless, 0) as first:
            pool.stream(endless, 0).close()
            next(first)
        assert asyncio.run(read_all()) == [[*range(n)] for n in range(50, 60)]
