import asyncio
import concurrent.futures
import gc
import os
import queue
import signal
import sys
import threading
import time
import types

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import ray
import torch
from ray.dag import InputNode
from ray.exceptions import ActorDiedError

from ray_asyncdag import BacklogFullError, GraphMemoryError, NoReplicaError, ReplicaPool
from tests.helpers import HANG_SECONDS, Worker, chain, eventually, refuse_odd


def calls_of(*actors):
    return sorted(
        call for history in ray.get([a.history.remote() for a in actors]) for call in history
    )


def test_every_interface_gives_each_request_its_result(workers):
    async def through_asyncio():
        async def slowly():
            for i in range(20):
                await asyncio.sleep(0)
                yield i

        assert await asyncio.gather(*map(pool.submit_async, range(50))) == list(range(50))
        assert [value async for value in pool.amap(slowly())] == list(range(20))
        assert {value async for value in pool.amap(range(99), ordered=False)} == set(range(99))

    with ReplicaPool(workers, "echo") as pool:
        assert pool.submit(value=1).result() == 1
        assert list(pool.map(range(3000))) == list(range(3000))
        assert sorted(pool.map(range(300), ordered=False)) == list(range(300))
        asyncio.run(through_asyncio())
        assert all(pool.stats().finished)
    with pytest.raises(RuntimeError, match="closed"):
        pool.submit(1)


def test_graphs_as_replicas_and_errors_for_one_request_only(workers, compiled, capsys):
    graphs = [compiled(chain((worker, refuse_odd))) for worker in workers]
    with ReplicaPool(graphs) as pool:
        assert isinstance(pool.submit(1).exception(), KeyError)
        assert isinstance(pool.submit(1, 2).exception(), ValueError)
        results = pool.map([0, 2, 3, 4], progress=True)
        assert [next(results), next(results)] == [0, 2]
        with pytest.raises(KeyError):
            next(results)
    assert not any(graph.is_teardown for graph in graphs)
    assert "2/4" in capsys.readouterr().err


def test_a_stuck_replica_gets_only_its_cap_and_holds_back_no_unordered_result(
    workers, compiled, gate
):
    with ReplicaPool(
        [compiled(chain((workers[0], gate))), compiled(chain(workers[1]))], max_in_flight=3
    ) as pool:
        results = pool.map(range(100), ordered=False)
        early = {next(results) for _ in range(97)}
        gate.open()
        assert early | set(results) == set(range(100))
        assert pool.stats().finished[0] <= 3


def test_backlog_limit_cancellation_and_capture(worker, compiled, gate):
    def hold_then_record(actor, value):
        actor.seen.append(gate(value))

    with ReplicaPool([worker], "use", max_in_flight=1, max_backlog=2) as pool:
        values = [[0], [1], [2]]
        futures = [pool.submit(hold_then_record, value) for value in values]
        values[2].append("changed later")
        with pytest.raises(BacklogFullError, match="max_backlog"):
            pool.submit(hold_then_record, [3])
        assert [futures[0].cancel(), futures[1].cancel()] == [False, True]
        pool.submit(hold_then_record, [4])
        gate.open()
    assert calls_of(worker) == [[0], [2], [4]]


def test_batches_fill_or_time_out_and_skip_cancelled_requests(worker, compiled):
    graph = compiled(
        chain((worker, lambda batch: [tuple(batch)] * len(batch) if batch != ["bad"] else []))
    )
    with ReplicaPool([graph], max_batch_size=3, batch_wait_s=0.3) as pool:
        futures = [pool.submit(i) for i in range(5)]
        assert futures[3].cancel()
        assert [futures[i].result(HANG_SECONDS) for i in (0, 2, 4)] == [(0, 1, 2), (0, 1, 2), (4,)]
        with pytest.raises(ValueError, match="list of 1 results"):
            pool.submit("bad").result()
        with pytest.raises(TypeError, match="one positional"):
            pool.submit(1, 2)


@pytest.mark.parametrize("max_retries", [0, 1])
def test_a_dead_replica_leaves_and_its_requests_are_retried_on_request(worker, max_retries):
    doomed = Worker.remote()
    pid = ray.get(doomed.pid.remote())

    def work(number):
        time.sleep(0.3 if os.getpid() == pid else 0)
        return os.kill(pid, signal.SIGKILL) if os.getpid() == pid else number

    with ReplicaPool([doomed, worker], "apply", max_retries=max_retries) as pool:
        futures = [pool.submit(work, number) for number in range(20)]
        concurrent.futures.wait(futures, HANG_SECONDS)
        failed = [future for future in futures if isinstance(future.exception(), ActorDiedError)]
        assert (0 < len(failed) <= 2) if max_retries == 0 else not failed
        assert all(f in failed or f.result() == number for number, f in enumerate(futures))
        assert pool.stats().lost_replicas == 1


def test_replicas_come_and_go_while_requests_run(workers):
    a, b, _ = workers
    with ReplicaPool([a], "record") as pool:
        futures = [pool.submit(i) for i in range(500)]
        pool.add(b)
        pool.remove(a)
        on_a = calls_of(a)
        futures += [pool.submit(i) for i in range(500, 600)]
        assert (
            [future.result() for future in futures] == calls_of(a, b) == [(i,) for i in range(600)]
        )
        assert calls_of(a) == on_a
        with pytest.raises(ValueError, match="already"):
            pool.add(b)
        pool.remove(b)
        with pytest.raises(NoReplicaError):
            pool.submit(0)


@pytest.mark.parametrize(
    ("method", "options", "error"),
    [
        (None, {}, TypeError),
        ("absent", {}, AttributeError),
        ("echo", {"max_in_flight": 0}, ValueError),
        ("echo", {"batch_wait_s": 1}, ValueError),
    ],
)
def test_bad_arguments_are_refused(worker, method, options, error):
    with pytest.raises(error):
        ReplicaPool([worker], method, **options)


BATCH_RESULTS = {
    "series": lambda batch: pd.Series(batch, index=batch[::-1]),
    "frame": lambda batch: pd.DataFrame({0: batch}, index=batch[::-1]),
    "table": lambda batch: pa.table({"a": batch, "b": batch, "c": batch}),
    "array": np.array,
}


@pytest.mark.parametrize("kind", BATCH_RESULTS)
def test_a_batchs_results_go_by_position(worker, compiled, kind):
    graph = compiled(chain((worker, BATCH_RESULTS[kind])))
    with ReplicaPool([graph], max_batch_size=3, batch_wait_s=5) as pool:
        for batch in ([2, 0, 1], [7, 8, 9]):
            results = [future.result(HANG_SECONDS) for future in list(map(pool.submit, batch))]
            assert [r["a"] if kind == "table" else np.asarray(r).item() for r in results] == batch


@pytest.mark.parametrize(
    ("bad", "error"),
    [(threading.Lock(), TypeError), (np.zeros(1 << 20), GraphMemoryError)],
    ids=["unpicklable", "too large"],
)
def test_a_request_that_cannot_be_sent_fails_alone(worker, compiled, bad, error):
    graph = compiled(chain(worker), max_memory=1 << 20)
    with ReplicaPool([graph], max_batch_size=3, batch_wait_s=0.1) as pool:
        first, refused, last = map(pool.submit, ["a", bad, "c"])
        assert isinstance(refused.exception(HANG_SECONDS), error)
        assert [first.result(HANG_SECONDS), last.result(HANG_SECONDS)] == ["a", "c"]


class Session:
    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()


def named(name):
    return types.SimpleNamespace(name=name)


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 4}], ids=["single", "batched"])
def test_a_waiting_request_is_captured_as_ray_would_send_it(worker, options):
    class Local:
        size = 1

    ray.util.register_serializer(Session, serializer=lambda s: s.name, deserializer=named)
    array, shared = np.ones(50_000), [1]
    request = [torch.nn.Linear(4, 1)(torch.ones(4)), Session("a"), Local(), ray.put(5), array]
    with ReplicaPool([worker], "echo", max_in_flight=1, **options) as pool:
        futures = [pool.submit([*request, shared, shared]) for _ in range(9)]
        array[:] = 2
        del request
        for future in futures:
            tensor, session, local, ref, ones, one, other = future.result(HANG_SECONDS)
            assert (tensor.requires_grad, session.name, type(local)) == (True, "a", Local)
            assert (ray.get(ref), ones.max(), one is other) == (5, 1, True)
    ray.util.deregister_serializer(Session)


def test_a_waiting_request_meets_selectors_and_tensor_hints(worker, compiled):
    with InputNode() as inp:
        graph = compiled(worker.record.bind(inp["a"].with_tensor_transport(), inp["b"]))
    request = {"a": torch.ones(2, requires_grad=True), "b": [2]}
    with ReplicaPool([graph], max_retries=1) as pool:
        for future in (pool.submit(request), pool.submit(**request)):
            tensor, other = future.result(HANG_SECONDS)
            assert (tensor.requires_grad, other) == (False, [2])


def test_a_restarting_replica_blocks_no_submit_and_its_requests_are_retried(worker, compiled, gate):
    @ray.remote(num_cpus=0, max_restarts=1)
    class SlowToReturn:
        def __init__(self):
            if ray.get_runtime_context().was_current_actor_reconstructed:
                gate(None)

        def echo(self, value):
            return value if gate.is_open() else os._exit(1)

    graphs = [compiled(chain(SlowToReturn.remote()), restart=True), compiled(chain(worker))]
    with ReplicaPool(graphs, max_retries=1) as pool:
        assert list(pool.map(range(10))) == list(range(10))
        gate.until_entered()
        assert [pool.submit(i).result(HANG_SECONDS) for i in range(10)] == list(range(10))
        gate.open()
        eventually(lambda: pool.submit(1).result(HANG_SECONDS) and pool.stats().finished[0])


def test_a_callback_that_exits_or_blocks_holds_up_nothing_else(worker, compiled, caplog):
    graph, may_end, seen = compiled(chain(worker)), threading.Event(), queue.SimpleQueue()
    graph.submit_with_callback(lambda *_: sys.exit(1), 0)
    graph.submit_with_callback(lambda *_: may_end.wait(), 0)
    with ReplicaPool([graph], max_batch_size=2, batch_wait_s=0.05) as pool:
        pool.submit(1).add_done_callback(lambda _: seen.put(pool.submit(2).result(HANG_SECONDS)))
        assert seen.get(timeout=HANG_SECONDS) == 2
        pool.submit(3).add_done_callback(lambda done: (time.sleep(0.1), seen.put(done.result())))
    assert seen.get_nowait() == 3
    may_end.set()
    assert "SystemExit" in caplog.text


def test_an_actor_that_has_left_the_pool_exits_with_its_last_handle(worker):
    old = Worker.remote()
    with ReplicaPool([old], "pid") as pool:
        pid = pool.submit().result()
        pool.add(worker)
        pool.remove(old)
        del old
        eventually(lambda: gc.collect() < 0 or not psutil.pid_exists(pid))


def test_a_slow_consumer_of_map_is_not_overrun_by_its_own_results(worker, compiled):
    graph = compiled(chain((worker, lambda n: np.full(1 << 20, n, "u1"))), max_memory=8 << 20)
    with ReplicaPool([graph]) as pool:
        for number, result in enumerate(pool.map(range(20))):
            assert result[0] == number
            time.sleep(1.2 if number == 1 else 0)


def test_an_exception_among_a_batchs_results_fails_one_request(worker, compiled):
    graph = compiled(chain((worker, lambda batch: [n or KeyError("zero") for n in batch])))
    with ReplicaPool([graph], max_batch_size=3, batch_wait_s=5) as pool:
        one, zero, two = map(pool.submit, [1, 0, 2])
        assert (one.result(HANG_SECONDS), type(zero.exception()), two.result()) == (1, KeyError, 2)


def test_an_idle_death_is_noticed_and_a_restarted_actor_rejoins(cluster):
    doomed, returning = Worker.remote(), Worker.options(max_restarts=1).remote()
    with ReplicaPool([doomed, returning], "pid", max_retries=1) as pool:
        ray.kill(doomed)
        eventually(lambda: pool.stats().lost_replicas == 1)
        os.kill(first := pool.submit().result(HANG_SECONDS), signal.SIGKILL)
        assert pool.submit().result(HANG_SECONDS) != first
        assert (len(pool.stats().finished), pool.stats().lost_replicas) == (1, 1)


def test_replicas_change_from_a_loop_and_a_removal_may_time_out(workers, gate):
    async def main():
        held = asyncio.create_task(pool.submit_async(gate, 1))
        await asyncio.to_thread(gate.until_entered)
        await pool.add_async(workers[1])
        with pytest.raises(TimeoutError, match="still had requests"):
            await pool.remove_async(workers[0], timeout=0.05)
        assert await asyncio.gather(*(pool.submit_async(int, i) for i in range(9))) == [*range(9)]
        gate.open()
        assert await held == 1

    with ReplicaPool(workers[:1], "apply") as pool:
        asyncio.run(main())
        assert pool.stats().finished == (9,)


def test_a_backlog_is_worked_off_with_nobody_waiting(worker):
    pool = ReplicaPool([worker], "record")
    for number in range(200):
        pool.submit(number)
    del pool
    eventually(lambda: calls_of(worker) == [(number,) for number in range(200)])
