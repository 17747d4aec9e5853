"""Executions that overtake each other, cancelling and pausing."""

import asyncio
import concurrent.futures
import threading
import time

import numpy as np
import psutil
import pytest
import ray
from ray.exceptions import TaskCancelledError

import ray_asyncdag
from ray_asyncdag import GraphDeadlockError, InputNode, MultiOutputNode, defer
from tests.helpers import HANG_SECONDS, Worker, chain, eventually, refuse_odd, run


@ray.remote(num_cpus=0)
class Sleeper:
    def __init__(self):
        self.running = self.most = 0
        self.events = []

    async def nap(self, seconds):
        self.running += 1
        self.most = max(self.most, self.running)
        self.events.append("began")
        try:
            await asyncio.sleep(seconds)
            return seconds
        except asyncio.CancelledError:
            self.events.append("cancelled")
            raise
        finally:
            self.running -= 1

    async def apply(self, function, *values):
        return function(*values)

    def count_running(self, _):
        return self.running


def state_of(actor):
    return ray.get(actor.__ray_call__.remote(lambda self: (self.most, self.events)))


def napping(actor):
    with InputNode() as inp:
        return actor.nap.bind(inp)


@pytest.fixture(scope="module")
def shared_sleeper(cluster):
    return Sleeper.remote()


@pytest.fixture
def sleeper(shared_sleeper):
    ray.get(shared_sleeper.__ray_call__.remote(lambda self: self.events.clear()))
    return shared_sleeper


def test_a_request_that_never_ends_holds_only_its_own_place(sleeper, compiled):
    graph = compiled(napping(sleeper), ordered=False, _max_inflight_executions=4)
    slow = graph.submit(1000)
    assert list(graph.map([0] * 3000)) == [0] * 3000
    assert (graph.stats().executions, graph.stats().in_flight) == (3001, 1)
    assert slow.cancel()
    graph.drain(HANG_SECONDS)


def test_an_async_actor_runs_up_to_its_concurrency_across_graphs(compiled):
    actor = Sleeper.options(max_concurrency=3).remote()
    graphs = [compiled(napping(actor), ordered=False) for _ in range(2)]
    futures = [graph.submit(0.05) for graph in graphs for _ in range(5)]
    with InputNode() as inp:
        counting = compiled(actor.count_running.bind(inp), ordered=False)
    assert run(counting, 0) < 3
    assert [future.result(HANG_SECONDS) for future in futures] == [0.05] * 10
    assert state_of(actor)[0] == 3


def test_a_threaded_actor_runs_up_to_its_concurrency(compiled):
    def meet(actor, number):
        vars(actor).setdefault("barrier", threading.Barrier(3)).wait(HANG_SECONDS)
        actor.seen.append(threading.get_ident())
        return defer(lambda: refuse_odd(number))

    actor = Worker.options(max_concurrency=3).remote()
    with InputNode() as inp:
        graph = compiled(actor.use.bind(meet, inp), ordered=False)
    futures = [graph.submit(number) for number in range(9)]
    assert [f.exception(HANG_SECONDS) is None for f in futures] == [n % 2 == 0 for n in range(9)]
    assert len(set(ray.get(actor.history.remote()))) == 3


@pytest.mark.parametrize("kind", ["function", "coroutine"])
def test_a_deferred_result_is_overtaken_even_where_its_actor_reads_it(worker, compiled, gate, kind):
    def later(number):
        work = (lambda: number) if number else lambda: gate(number)
        return defer(work if kind == "function" else asyncio.to_thread(work))

    graph = compiled(chain((worker, later), (worker, str)), ordered=False)
    results = graph.map(range(20), ordered=False)
    assert {next(results) for _ in range(19)} == set(map(str, range(1, 20)))
    gate.open()
    assert list(results) == ["0"]


def test_a_plain_actor_takes_the_oldest_execution_first(workers, compiled, gate):
    a, b, _ = workers
    with InputNode() as inp:
        last = a.record.bind("last", a.record.bind("first", a.apply.bind(gate, inp)))
        graph = compiled(MultiOutputNode([last, b.echo.bind(5)]), ordered=False)
    futures = [graph.submit(number) for number in range(3)]
    gate.open()
    assert [future.result(HANG_SECONDS)[1] for future in futures] == [5] * 3
    assert [call[0] for call in ray.get(a.history.remote())] == ["first", "last"] * 3


def test_requests_past_their_deadline_do_not_run(workers, compiled, gate, caplog):
    with InputNode() as inp:
        held = workers[0].apply.bind(gate, inp)
        graph = compiled(MultiOutputNode([workers[1].record.bind(held), held]), ordered=False)

    async def request(number):
        await asyncio.gather(*await graph.execute_async(number))

    async def main():
        calls = [asyncio.wait_for(request(number), 0.05) for number in range(60)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert all(isinstance(error, asyncio.TimeoutError) for error in errors)
        given_up, wanted = await graph.execute_async("half wanted")
        assert given_up.cancel()
        gate.open()
        assert await wanted == "half wanted"

    asyncio.run(main())
    graph.drain(HANG_SECONDS)
    assert ray.get(workers[1].history.remote()) == [("half wanted",)]
    assert (graph.stats().cancelled, graph.stats().errors, caplog.text) == (60, 0, "")


def test_cancelling_ends_a_running_coroutine_and_dropping_does_not(sleeper, compiled):
    graph = compiled(napping(sleeper), ordered=False)
    graph.execute(0.2)
    ref, future = graph.execute(1000), graph.submit(1000)
    eventually(lambda: state_of(sleeper)[1] == ["began"] * 3)
    assert [ref.cancel(), ref.cancel(), future.cancel(), future.cancelled()] == [1, 0, 1, 1]
    with pytest.raises(TaskCancelledError):
        ray.get(ref)
    with pytest.raises(concurrent.futures.CancelledError):
        future.result()
    assert concurrent.futures.wait([future], HANG_SECONDS).done == {future}
    graph.drain(HANG_SECONDS)
    assert state_of(sleeper)[1].count("cancelled") == 2


def test_an_ordered_graph_cancels_nothing(worker, compiled, gate):
    graph = compiled(chain((worker, gate)))
    ref = graph.execute(1)
    assert not ref.cancel()
    gate.open()
    assert ray.get(ref) == 1


@pytest.mark.parametrize("ordered", [True, False])
def test_no_request_sees_mixed_versions_across_a_pause(workers, compiled, ordered):
    with InputNode() as node:
        for worker in workers:
            node = worker.use.bind(lambda actor, seen: [*seen, len(actor.seen)], node)
    graph, stop = compiled(node, ordered=ordered), threading.Event()

    def update():
        ray.get([worker.record.remote() for worker in workers])

    async def update_from_a_loop():
        async with graph.paused():
            waiting = asyncio.create_task(graph.execute_async([]))
            await asyncio.to_thread(update)
            with pytest.raises(GraphDeadlockError, match="paused"):
                await graph.execute_async([])
            assert not waiting.done()
        assert await (await waiting) == [11] * 3

    with concurrent.futures.ThreadPoolExecutor() as threads:
        load = threads.submit(
            lambda: {tuple(r) for r in graph.map(iter(lambda: stop.is_set() or [], True))}
        )
        try:
            for _ in range(10):
                with graph.paused():
                    assert graph.stats().in_flight == 0
                    update()
                    with pytest.raises(GraphDeadlockError, match="paused"):
                        graph.execute([])
                time.sleep(0.01)
            asyncio.run(update_from_a_loop())
        finally:
            stop.set()
    assert len(load.result()) > 1
    assert all(len(set(versions)) == 1 for versions in load.result())


def test_memory_and_refs_come_back_while_an_earlier_request_runs(sleeper, workers, compiled):
    async def hold(value):
        await asyncio.sleep(1000 if value is None else 0)
        return value

    with InputNode() as inp:
        dag = sleeper.apply.bind(lambda value: defer(hold(value)), workers[2].echo.bind(inp))
    graph = compiled(dag, ordered=False, max_memory=8 << 20)
    slow = graph.submit(None)
    for size in [1 << 20] * 30 + [5 << 20]:
        assert run(graph, np.ones(size, "u1")).all()
    actor = Worker.remote()
    pid = ray.get(run(graph, [actor])[0].pid.remote())
    del actor
    eventually(lambda: not psutil.pid_exists(pid))
    assert slow.cancel()


def test_stop_on_error_is_refused(worker):
    with pytest.raises(ValueError, match=r"on_error.*needs an ordered graph"):
        ray_asyncdag.compile(chain(worker), ordered=False, on_error="stop")
