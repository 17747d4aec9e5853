"""Ctrl-C at any line of any public call loses no result and leaves nothing stuck."""

import asyncio
import concurrent.futures
import contextlib
import gc
import random
import signal
import threading
import time

import numpy as np
import pytest
import ray

import ray_asyncdag
from ray_asyncdag import GraphClosedError, RayActorScheduler, ReplicaPool
from ray_asyncdag.base.locks import Condition, Lock
from ray_asyncdag.driver.live import registry
from tests.helpers import HANG_SECONDS, chain, eventually, fan, run
from tests.interrupts import interrupt_each_line

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine .* was never awaited"
    ),
]


def value():
    return [np.arange(5000), type("Local", (), {"size": 3})(), {1.5j}]


def is_right(result):
    return (result[0][-1], result[1].size, result[2]) == (4999, 3, {1.5j})


async def awaited(graph):
    return await (await graph.execute_async(1))


async def amapped(owner):
    return [item async for item in owner.amap(range(3))]


def record(graph):
    with graph.timeline():
        graph.submit(1).result()


CALLS = {
    "execute": lambda graph: graph.execute(value()).get(),
    "full": lambda graph: [graph.submit(i) for i in range(6)],
    "submit": lambda graph: graph.submit(1).result(),
    "callback": lambda graph: graph.submit_with_callback(lambda *_: None, 1),
    "map": lambda graph: list(graph.map(range(6))),
    "execute_async": lambda graph: asyncio.run(awaited(graph)),
    "amap": lambda graph: asyncio.run(amapped(graph)),
    "wait": lambda graph: ray_asyncdag.wait([graph.execute(1), ray.put(1)], num_returns=2),
    "drain": lambda graph: (graph.execute(1), graph.drain()),
    "empty": lambda graph: graph.execute(graph.empty(1 << 18)),
    "refs": lambda graph: graph.execute([ray.put(1)]).get(),
    "stats": lambda graph: (graph.stats(), graph.explain()),
    "timeline": record,
    "on_close": lambda graph: graph.on_close(id),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_graph_goes_on(worker, compiled, call):
    # It takes long enough that every kind of wait goes to sleep.
    dag = chain((worker, lambda x: time.sleep(0.001) or x))
    # An interrupted task keeps its futures for a while, and they rightly count towards the limit.
    limit = None if call == "execute_async" else 2
    graph = compiled(dag, _max_inflight_executions=limit)

    def scenario(interrupted):
        earlier = graph.submit(value())
        interrupted(lambda: CALLS[call](graph))
        gc.collect(1)
        assert is_right(earlier.result(HANG_SECONDS))
        watched = graph.submit(2)
        assert not concurrent.futures.wait([watched], HANG_SECONDS).not_done
        assert ray.get([graph.execute(3), graph.execute(4)], timeout=HANG_SECONDS) == [3, 4]

    assert interrupt_each_line(scenario) >= 5


READS = {
    "result": lambda future: future.result(),
    "exception": lambda future: future.exception(),
    "done": lambda future: (eventually(future.done), hash(future)),
    "callback": lambda future: (future.add_done_callback(id), future.result()),
    "wait": lambda future: concurrent.futures.wait([future]),
}


@pytest.mark.parametrize("read", READS)
def test_a_future_keeps_its_result(workers, compiled, read):
    graph = compiled(fan(*workers[:2]))

    def scenario(interrupted):
        future, has_called = graph.submit(value()), threading.Event()
        interrupted(lambda: READS[read](future))
        future.add_done_callback(lambda _: has_called.set())
        assert all(map(is_right, future.result(HANG_SECONDS)))
        assert has_called.wait(HANG_SECONDS)

    assert interrupt_each_line(scenario) >= 5


def test_a_ref_keeps_its_result(worker, compiled):
    graph = compiled(chain(worker), _max_inflight_executions=1)

    def scenario(interrupted):
        ref = graph.execute(value())
        interrupted(ref.get)
        assert is_right(ref.get(HANG_SECONDS))

    assert interrupt_each_line(scenario) >= 5


def test_a_compile_leaves_no_graph_behind(worker):
    before = set(registry.live_graphs)

    def scenario(interrupted):
        dag = chain(worker)
        interrupted(lambda: ray_asyncdag.compile(dag))
        eventually(lambda: gc.collect(1) < 0 or registry.live_graphs <= before)
        with ray_asyncdag.compile(dag) as graph:
            assert run(graph, 1) == 1

    assert interrupt_each_line(scenario, visits=1) >= 200
    eventually(lambda: before or "ray_asyncdag-supervisor" not in str(threading.enumerate()))


def test_a_teardown_leaves_no_result_hanging(worker):
    def scenario(interrupted):
        graph = ray_asyncdag.compile(chain(worker))
        futures = [graph.submit(i) for i in range(30)]
        interrupted(graph.teardown)
        for number, future in enumerate(futures):
            error = future.exception(HANG_SECONDS)
            assert isinstance(error, GraphClosedError) or future.result() == number
        graph.teardown()
        assert graph.live.life.has_ended.done()

    assert interrupt_each_line(scenario) >= 20


POOL_CALLS = {
    "submit": lambda pool, _: pool.submit([1]).result(),
    "backlog": lambda pool, _: [pool.submit([i]) for i in range(4)],
    "submit_async": lambda pool, _: asyncio.run(pool.submit_async(1)),
    "map": lambda pool, _: list(pool.map(range(4))),
    "amap": lambda pool, _: asyncio.run(amapped(pool)),
    "replicas": lambda pool, other: (pool.add(other), pool.remove(other), pool.stats()),
    "close": lambda pool, _: pool.close(cancel_waiting=False),
}


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 2}], ids=["single", "batched"])
@pytest.mark.parametrize("call", POOL_CALLS)
def test_a_pool_goes_on_and_closes(workers, compiled, call, options):
    graphs = [compiled(chain(worker)) for worker in workers[:2]]

    def scenario(interrupted):
        pool = ReplicaPool(graphs[:1], max_in_flight=1, **options)
        futures = [pool.submit(i) for i in range(3 if call == "close" else 0)]
        interrupted(lambda: POOL_CALLS[call](pool, graphs[1]))
        if call != "close":
            futures = [pool.submit(i) for i in range(3)]
        assert [future.result(HANG_SECONDS) for future in futures] == [0, 1, 2]
        pool.close()

    assert interrupt_each_line(scenario) >= 10


def test_a_scheduler_keeps_its_slots(worker):
    with RayActorScheduler([worker], lambda actor, x: actor.echo.remote(x), 1) as scheduler:

        def scenario(interrupted):
            interrupted(lambda: ray.get([scheduler.submit(i) for i in range(2)]))
            assert ray.get([scheduler.submit(i) for i in range(2)], timeout=HANG_SECONDS) == [0, 1]
            eventually(lambda: scheduler.stats().unfinished == 0)

        assert interrupt_each_line(scenario) >= 20


def test_real_signals_at_random_moments_leave_a_pool_working(worker, compiled):
    """These also land inside the standard library."""
    rng, graph = random.Random(0), compiled(chain(worker))

    def interrupt(*_):
        raise KeyboardInterrupt

    # This timer counts CPU time, and leaves the one that pytest-timeout uses alone.
    before = signal.signal(signal.SIGPROF, interrupt)
    with ReplicaPool([graph]) as pool:
        for _ in range(500):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_PROF, rng.uniform(0.0001, 0.003))
                for _ in range(2000):
                    assert pool.submit(1).result(HANG_SECONDS) == graph.submit(1).result() == 1
            assert pool.submit(2).result(HANG_SECONDS) == 2
    signal.signal(signal.SIGPROF, before)


@pytest.mark.timeout(method="thread")
@pytest.mark.parametrize("make", [Lock, Condition])
def test_a_real_signal_never_leaves_a_lock_taken(make):
    """A tracer cannot stop between `__enter__` and its block, as a signal can."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(300):
            lock = make()
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.0003)
                while True:
                    with lock:
                        pass
            assert not lock._lock._is_owned()  # noqa: SLF001
    finally:
        signal.signal(signal.SIGALRM, before)
