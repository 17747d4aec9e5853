"""Direct handles. A test that takes `wrap` runs on plain Ray handles too, and must agree."""

import asyncio
import gc
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import ray
from ray.exceptions import GetTimeoutError, RayActorError, TaskCancelledError

import ray_asyncdag
from ray_asyncdag import direct
from ray_asyncdag.direct_calls import link
from tests.api import test_streams
from tests.helpers import HANG_SECONDS, eventually, refuse_odd, streamer_like

shared_streamers, streamers = test_streams.shared_streamers, test_streams.streamers
streamer = test_streams.streamer


@pytest.fixture(params=["ray", "direct"])
def wrap(request):
    return direct if request.param == "direct" else lambda actor: actor


def get(refs):
    return ray.get(refs, timeout=HANG_SECONDS)


def values_of(stream):
    return (get(item) if isinstance(item, ray.ObjectRef) else item for item in stream)


def outcome(ref):
    try:
        return get(ref)
    except KeyError as error:
        return str(error.cause)


def add(*values, extra=0):
    return sum(values) + extra


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_gives_what_plain_handles_give(streamers, seed):
    def program(wrap):
        rng, refs, streams = random.Random(seed), [ray.put(1), ray.put(2)], []
        actors = list(map(wrap, streamers.values()))
        for _ in range(120):
            actor, arguments = rng.choice(actors), rng.choices([*refs[-3:], *refs[:2], 3, 4], k=2)
            match rng.randrange(8):
                case 0:
                    refs.append(actor.apply.remote(refuse_odd, arguments[0]))
                case 1:
                    streams.append(actor.generate.remote(range, rng.randrange(40)))
                case 2:
                    refs += actor.apply.options(num_returns=2).remote(divmod, rng.randrange(9), 7)
                case 3:
                    outcome(refs[-1])
                case 4:
                    refs.append(actor.echo.remote(value=arguments[0]))
                case _:
                    refs.append(actor.apply.remote(add, *arguments))
        return list(map(outcome, refs)), [list(values_of(each)) for each in streams]

    assert program(direct) == program(lambda actor: actor)


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_calls_start_in_order_also_past_the_window(streamers, gate, kind):
    actor, count = direct(streamers[kind]), 3000

    def note(instance, number):
        instance.seen.append(number)

    actor.apply.remote(gate, 0)
    refs = [actor.use.remote(note, number) for number in range(count)]
    gate.open()
    get(refs)
    assert get(actor.history.remote()) == [*range(count)]


def test_a_call_waits_for_its_argument_and_later_calls_wait_for_it(streamers, wrap, gate):
    first, second = wrap(streamers["threaded"]), wrap(streamers["plain"])
    second.record.remote(first.apply.remote(gate, "ref"))
    second.record.remote(streamers["threaded"].apply.remote(gate, "object"))
    last = second.record.remote("last")
    assert ray.wait([last], timeout=0.1) == ([], [last])
    gate.open()
    assert get(second.history.remote()) == [("ref",), ("object",), ("last",)]


def test_arguments_are_captured_apart_and_nested_refs_stay_refs(streamer, wrap):
    actor, shared, ref = wrap(streamer), [1], ray.put(np.arange(100_000))
    for _ in range(2):
        answer = actor.apply.remote(lambda a, b: (a is b, a, b), shared, shared)
        shared.append(2)
        assert get(answer) == (False, shared[:-1], shared[:-1])
        assert get(actor.echo.remote([ref])) == [ref]
        assert get(actor.echo.remote(actor.apply.remote(lambda x: x[0], [ref]))) == ref
        assert get([actor.apply.remote(np.sum, ref), ray.put(1)]) == [get(ref).sum(), 1]


def test_errors_name_the_method_and_bad_calls_fail_at_once(streamer, wrap):
    actor = wrap(streamer)
    with pytest.raises(KeyError, match=r"Streamer\.apply"):
        get(actor.apply.remote(refuse_odd, 1))
    for bad in (
        lambda: actor.echo.remote(),
        lambda: actor.echo.remote(threading.Lock()),
        actor.echo,
    ):
        with pytest.raises(TypeError):
            bad()
    with pytest.raises(AttributeError):
        actor.missing.remote()
    with pytest.raises(TypeError):
        get(actor.apply.remote(threading.Lock))
    stream = actor.generate.remote(test_streams.three_then_error, 0)
    assert test_streams.until_error(values_of(stream), KeyError) == [0, 1, 2]


def test_refs_work_with_await_wait_future_and_timeouts(streamers, wrap, gate):
    async def gather():
        return await asyncio.gather(*[actor.echo.remote(number) for number in range(5)])

    actor = wrap(streamers["threaded"])
    slow, quick, stored = actor.apply.remote(gate, 1), actor.echo.remote(2), ray.put(3)
    assert ray.wait([slow, quick, stored], num_returns=2) == ([quick, stored], [slow])
    assert asyncio.run(gather()) == [*range(5)]
    with pytest.raises(GetTimeoutError):
        ray.get([quick, slow], timeout=0.01)
    futures = [slow.future(), actor.echo.remote(4).future()]
    gate.open()
    assert [each.result(HANG_SECONDS) for each in futures] == [1, 4]


def test_async_and_threaded_actors_run_calls_side_by_side(streamers, wrap):
    def meet(instance):
        return vars(instance).setdefault("barrier", threading.Barrier(3)).wait(HANG_SECONDS)

    threaded, awaiting = wrap(streamers["threaded"]), wrap(streamers["async"])
    assert sorted(get([threaded.use.remote(meet) for _ in range(3)])) == [0, 1, 2]
    sleeping = awaiting.apply.remote(asyncio.sleep, 1000)
    assert get(awaiting.echo.remote(1)) == 1
    ray.cancel(sleeping)
    with pytest.raises(TaskCancelledError):
        get(sleeping)


def test_a_cancelled_call_does_not_run(streamers, gate):
    actor = direct(streamers["plain"])
    actor.apply.remote(gate, 0)
    early = actor.record.remote("early")
    gate.until_entered()
    late = actor.record.remote(streamers["threaded"].apply.remote(gate, "late"))
    for ref in (early, late):
        ray.cancel(ref)
    time.sleep(0.2)
    gate.open()
    for ref in (early, late):
        with pytest.raises(TaskCancelledError):
            get(ref)
    assert get(actor.history.remote()) == []


def test_a_death_fails_pending_and_later_calls(worker, wrap, gate):
    actor = wrap(streamer_like(worker, "plain"))
    pending = [actor.apply.remote(gate, 0), actor.echo.remote(1)]
    gate.until_entered()
    ray.kill(actor)
    for ref in [*pending, actor.echo.remote(2)]:
        with pytest.raises(RayActorError):
            get(ref)
    with pytest.raises(RayActorError):
        list(values_of(actor.generate.remote(range, 3)))


@pytest.mark.parametrize("retries", [0, -1])
def test_a_handle_follows_a_restart(worker, wrap, gate, retries):
    def has_restarted():
        try:
            return get(actor.pid.remote()) != pid
        except RayActorError:
            return False

    actor = wrap(streamer_like(worker, "plain", max_restarts=1, max_task_retries=retries))
    pid = get(actor.pid.remote())
    pending = [actor.apply.remote(gate, 0), *(actor.record.remote(n) for n in range(3))]
    gate.until_entered()
    os.kill(pid, signal.SIGKILL)
    gate.open()
    if retries:
        assert get(pending[1:]) == [(0,), (1,), (2,)]
        # Ray's own retries may overtake each other.
        assert wrap is not direct or get(actor.history.remote()) == get(pending[1:])
    else:
        with pytest.raises(RayActorError):
            get(pending[0])
    eventually(has_restarted)


def test_exceptions_are_retried_if_asked(streamers, wrap):
    def fail_twice(instance):
        instance.seen.append(None)
        return refuse_odd(len(instance.seen) < 3)

    method = wrap(streamers["plain"]).use.options(max_task_retries=2, retry_exceptions=[KeyError])
    assert get(method.remote(fail_twice)) is False


def test_a_handle_works_in_any_process_and_on_its_own_actor(streamers):
    async def call(handle):
        return await handle.echo.remote(7), [x async for x in handle.generate.remote(range, 2)]

    target = direct(streamers["plain"])
    assert get(streamers["threaded"].apply.remote(lambda h: get(h.echo.remote(7)), target)) == 7
    for handle in (target, direct(streamers["async"])):
        assert get(direct(streamers["async"]).apply.remote(call, handle)) == (7, [0, 1])


def test_a_process_that_has_compiled_nothing_can_send_any_value(run_script):
    program = """
        from ray_asyncdag import direct
        from tests.helpers import Worker
        connect()
        print(ray.get(direct(Worker.remote()).apply.remote(lambda r: len(r), range(3)), timeout=30))
    """
    assert run_script(program) == "3\n"


def test_an_actor_ends_with_its_last_handle_and_call(worker, gate):
    gc.disable()
    try:
        actor = direct(streamer_like(worker, "plain"))
        process = psutil.Process(get(kept := actor.pid.remote()))
        last = actor.apply.remote(gate, 1)
        del actor
        gate.until_entered()
        gate.open()
        eventually(lambda: not process.is_running())
    finally:
        gc.enable()
    assert get([kept, last]) == [process.pid, 1]


def test_handles_that_come_and_go_keep_the_order(streamers):
    for number in range(200):
        direct(streamers["plain"]).record.remote(number)
        time.sleep(0.01 * (number % 50 == 0))
    assert get(direct(streamers["plain"]).history.remote()) == [(n,) for n in range(200)]
    eventually(lambda: "ray_asyncdag-direct" not in {t.name for t in threading.enumerate()})


def test_the_backlog_has_a_limit(worker, gate, monkeypatch):
    monkeypatch.setattr(link.shared_memory, "default_limit", lambda: 3 << 20)
    actor = direct(streamer_like(worker, "plain"))
    monkeypatch.undo()
    actor.rays_handle.apply.remote(gate, 0)
    refs = [actor.apply.remote(len, bytes(1 << 20)) for _ in range(2)]
    with pytest.raises(ray_asyncdag.GraphMemoryError, match="Wait for some results"):
        actor.apply.remote(len, bytes(1 << 20))
    gate.open()
    assert get(refs) == [1 << 20] * 2


def test_what_is_no_actor_or_cannot_travel_is_refused(streamers):
    with pytest.raises(TypeError, match="handle of an actor"):
        direct(object())
    actor = direct(streamers["plain"])
    for _ in range(2):
        get(ref := actor.echo.remote(1))
        with pytest.raises(TypeError, match="get its value first"):
            actor.echo.remote([ref])
