"""ObjectRefs inside a stream's items last until they are read, and not until the stream ends."""

import asyncio
import gc
import itertools
import threading
import time

import psutil
import pytest
import ray

from ray_asyncdag import InputNode, iterate, stage, when
from tests.helpers import HANG_SECONDS, Worker, eventually, run, streamer_like

# Longer than the engine takes to collect refs and let go of them.
PAUSE_SECONDS = 0.3


@pytest.fixture(scope="module")
def actors(shared_workers):
    kinds = ["plain", "async"]
    return [streamer_like(w, kind) for kind, w in zip(kinds, shared_workers, strict=False)]


def boxes(count):
    return ([ray.put(number)] for number in itertools.islice(itertools.count(), count))


def unbox(box):
    return ray.get(box[0], timeout=HANG_SECONDS)


def slow_at_times(box):
    """The writer then runs as far ahead as it may."""
    if unbox(box) % 150 == 0:
        time.sleep(PAUSE_SECONDS)
    return box


async def pass_on(items):
    async for box in items:
        if await box[0] % 150 == 0:
            await asyncio.sleep(PAUSE_SECONDS)
        yield box


ROUTES = {
    "straight": lambda items, actor: items,
    "method": lambda items, actor: actor.apply.bind(slow_at_times, items),
    "stage": lambda items, actor: stage(actor.apply, max_retries=1).bind(slow_at_times, items),
    "iterate": lambda items, actor: stage(actor.generate).bind(pass_on, iterate(items)),
    "when": lambda items, actor: when(actor.apply.bind(bool, items), items, items),
}


@pytest.mark.parametrize("route", ROUTES)
def test_an_endless_stream_frees_the_refs_that_were_read_and_no_others(actors, compiled, route):
    def box_of_an_actor():
        """The object holds the only handle to an actor, whose exit shows that it was freed."""
        actor = Worker.remote()
        return [ray.put(0), ray.put([actor]), ray.get(actor.pid.remote())]

    def generate(_):
        yield box_of_an_actor()
        yield from itertools.islice(boxes(None), 1, None)

    with InputNode() as inp:
        items = stage(actors[0].generate).bind(generate, inp)
        graph = compiled(ROUTES[route](items, actors[1]))
    with graph.stream(None) as stream:
        pid, kept = next(stream)[2], next(stream)
        for number in range(2, 400):
            assert unbox(slow_at_times(next(stream))) == number
        eventually(lambda: not psutil.pid_exists(pid))
        assert unbox(kept) == 1


@pytest.mark.parametrize("count", [5, 200])
def test_refs_in_items_outlive_their_generator(actors, compiled, count):
    with InputNode() as inp:
        graph = compiled(stage(actors[0].generate).bind(lambda n: map(ray.put, range(n)), inp))
    refs = list(graph.stream(count))
    time.sleep(PAUSE_SECONDS)
    gc.collect()
    assert ray.get(refs, timeout=HANG_SECONDS) == [*range(count)]


def test_a_list_of_all_items_keeps_every_ref(actors, compiled):
    def boxes_and_a_pause(count):
        yield from boxes(count)
        time.sleep(PAUSE_SECONDS)

    with InputNode() as inp:
        graph = compiled(stage(actors[0].generate).bind(boxes_and_a_pause, inp))
    assert [*map(unbox, run(graph, 200))] == [*range(200)]


is_decoding, may_go_on = threading.Event(), threading.Event()


def hold_up_decoding():
    is_decoding.set()
    assert may_go_on.wait(HANG_SECONDS)


class SlowToDecode:
    def __reduce__(self):
        return hold_up_decoding, ()


def test_an_item_keeps_its_refs_while_another_thread_reads_past_it(actors, compiled):
    def slow_first(_):
        yield [SlowToDecode(), ray.put("first")]
        yield from boxes(None)

    with InputNode() as inp:
        graph = compiled(stage(actors[0].generate).bind(slow_first, inp))
    first = []
    with graph.stream(None) as stream:
        thread = threading.Thread(target=lambda: first.extend(next(stream)))
        thread.start()
        assert is_decoding.wait(HANG_SECONDS)
        assert [unbox(next(stream)) for _ in range(200)] == [*range(200)]
        time.sleep(PAUSE_SECONDS)
        may_go_on.set()
        thread.join(HANG_SECONDS)
    assert ray.get(first[1], timeout=HANG_SECONDS) == "first"
