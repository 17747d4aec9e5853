"""Memory limits, and nothing left behind."""

import asyncio
import gc
import itertools
import os
import socket
import threading
import time

import numpy as np
import psutil
import pytest
import ray
from ray.dag import InputNode

import ray_asyncdag
from ray_asyncdag import GraphMemoryError
from ray_asyncdag.driver.supervision import supervising
from ray_asyncdag.transport import shared_memory
from tests.helpers import HANG_SECONDS, Worker, chain, eventually, graph_mappings, run, shared_bytes

MIB = 1 << 20


def zeros(size):
    return np.zeros(size, "u1")


def test_a_message_over_the_limit_is_refused_and_the_graph_lives(worker, compiled):
    graph = compiled(
        chain((worker, lambda x: zeros(x) if isinstance(x, int) else len(x))), max_memory=8 * MIB
    )
    with pytest.raises(GraphMemoryError, match=r"input needs 9.0 MiB.*max_memory \(8.0 MiB\)"):
        graph.execute(zeros(9 * MIB))
    with pytest.raises(GraphMemoryError, match=r"result of Worker\.apply needs 9.0 MiB"):
        run(graph, 9 * MIB)
    assert run(graph, zeros(7 * MIB)) == len(run(graph, 7 * MIB)) == 7 * MIB


@pytest.mark.parametrize("writer", ["driver", "actor"])
def test_held_results_fill_the_limit_and_dropping_them_frees_it(worker, compiled, writer):
    graph = compiled(chain(worker if writer == "driver" else (worker, zeros)), max_memory=8 * MIB)
    request = zeros(MIB) if writer == "driver" else MIB
    held = [run(graph, request) for _ in range(8)]
    with pytest.raises(GraphMemoryError, match="Copy or drop"):
        run(graph, request)
    held.pop()
    assert len(run(graph, request)) == MIB


def test_a_pipeline_waits_for_memory_and_stays_under_the_limit(workers, compiled):
    def grow(array):
        return np.full(2 * MIB, array[0], "u1")

    def slow_first(array):
        time.sleep(0.002)
        return int(array[-1])

    before = shared_bytes()
    graph = compiled(chain((workers[0], grow), (workers[1], slow_first)), max_memory=6 * MIB)
    refs = []
    for i in range(100):
        refs.append(graph.execute(np.full(MIB // 2 + 5000 * i, i, "u1")))
        assert shared_bytes() - before < 6.5 * MIB
    assert ray.get(refs) == list(range(100))


def test_a_result_that_waits_for_memory_is_already_captured(workers, compiled, gate):
    def fill(actor, value):
        actor.seen[:] = actor.seen or [zeros(3 * MIB)]
        actor.seen[0][:] = value
        return actor.seen[0]

    a, b, _ = workers
    with InputNode() as inp:
        dag = b.apply.bind(lambda array: int(gate(array).max()), a.use.bind(fill, inp))
    graph = compiled(dag, max_memory=8 * MIB)
    refs = [graph.execute(1), graph.execute(2)]
    eventually(lambda: ray.get(a.use.remote(lambda actor: actor.seen and actor.seen[0][0] == 2)))
    ray.get(a.use.remote(fill, 9))
    gate.open()
    assert ray.get(refs) == [1, 2]


def test_graphs_share_the_default_limit_and_yield_what_they_do_not_use(
    workers, compiled, monkeypatch
):
    monkeypatch.setattr(shared_memory, "_default_budget", {})
    monkeypatch.setattr(shared_memory.this_process, "memory_of_container", lambda: 16 * MIB)
    first, second = (compiled(chain((worker, zeros))) for worker in workers[:2])
    held = run(first, 6 * MIB)
    with pytest.raises(GraphMemoryError):
        run(second, 6 * MIB)
    del held
    assert len(run(second, 6 * MIB)) == 6 * MIB
    second.teardown()
    assert len(run(first, 8 * MIB)) == 8 * MIB


def test_an_idle_graph_gives_its_spare_memory_back(worker, compiled, monkeypatch):
    monkeypatch.setattr(supervising, "_IDLE_TICKS_BEFORE_TRIM", 1)
    before = shared_bytes()
    graph = compiled(chain(worker))
    run(graph, zeros(20 * MIB))
    eventually(lambda: shared_bytes() - before < MIB)


@pytest.mark.skipif(psutil.virtual_memory().available < 16 << 30, reason="needs 16 GiB of memory")
@pytest.mark.slow
def test_a_message_over_four_gibibytes(worker, compiled):
    array = zeros((4 << 30) + 12345)
    array[[0, 1 << 32, -1]] = 1, 2, 3
    result = run(compiled(chain(worker), max_memory=5 << 30), array)
    assert result.shape == array.shape
    assert result[[0, 1, 1 << 32, -1]].tolist() == [1, 0, 2, 3]


def test_teardown_and_collection_leave_no_descriptor_mapping_or_thread(cluster):
    def our_threads(_=None):
        return [t.name for t in threading.enumerate() if t.name.startswith("ray_asyncdag")]

    def handles():
        return sum(psutil.Process(pid).num_fds() + len(graph_mappings(pid)) for pid in pids)

    actor = Worker.remote()
    pids = [os.getpid(), ray.get(actor.pid.remote())]
    ray_asyncdag.compile(chain(actor)).teardown()
    gc.collect()
    eventually(lambda: not our_threads())
    before = handles()
    for round_number in range(20):
        graph = ray_asyncdag.compile(chain(actor))
        assert len(graph.submit(zeros(MIB)).result()) == MIB
        graph.submit(0).add_done_callback(lambda _: None)
        if round_number % 2:
            graph.teardown()
    del graph
    eventually(lambda: not our_threads() and not ray.get(actor.apply.remote(our_threads)))
    eventually(lambda: not graph_mappings(pids[1]))
    # Ray opens a few connections of its own in time. Either way of ending a graph ran ten times.
    eventually(lambda: handles() < before + 10)


def test_a_dropped_graph_lives_for_its_refs_and_finishes_its_executions(workers, gate):
    with InputNode() as inp:
        graph = ray_asyncdag.compile(workers[1].record.bind(workers[0].apply.bind(gate, inp)))
    live, ref = graph.live, graph.execute(1)
    graph.execute(2)
    del graph
    gate.open()
    assert ray.get(ref) == (1,)
    del ref
    live.life.has_ended.result(30)
    assert ray.get(workers[1].history.remote()) == [(1,), (2,)]


def test_an_idle_graph_sleeps(worker, compiled):
    def wake_ups(_):
        with open("/proc/thread-self/status") as status:
            return sum(int(line.split()[1]) for line in status if "ctxt_switches" in line)

    graph = compiled(chain((worker, lambda _: (time.thread_time(), wake_ups(0)))))
    cpu_before, wakes_before = run(graph, 0)
    time.sleep(0.5)
    cpu, wakes = run(graph, 0)
    assert cpu - cpu_before < 0.02
    assert wakes - wakes_before < 500


def test_the_file_server_gives_nothing_to_a_client_without_the_secret():
    def greet(address, data):
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(address.path)
            assert len(client.recv(100)) == 32
            client.sendall(data)
            client.shutdown(socket.SHUT_WR)
            return socket.recv_fds(client, 100, 10)[:2]

    def visit(address):
        with shared_memory.fetch_files(address, 1, 1) as (connection, descriptors), connection:
            return os.fstat(descriptors[0]).st_mode & 0o777

    async def main():
        server = shared_memory.FileServer({1: [region.fileno()]})
        for data in (bytes(68), b"short"):
            assert await asyncio.to_thread(greet, server.address, data) == (b"", [])
        assert await asyncio.to_thread(visit, server.address) == 0o600
        await server.until_admitted([1])
        assert list(server.connections) == [1]
        await server.close()

    with shared_memory.new_region() as region:
        asyncio.run(main())


def test_the_oldest_execution_does_not_wait_for_the_inputs_of_later_ones(worker, compiled, gate):
    def grow(array):
        return zeros(75 * MIB) if gate(array)[0] == 0 else None

    graph = compiled(chain((worker, grow)), max_memory=100 * MIB)
    refs = [graph.execute(np.full(15 * MIB, number, "u1")) for number in range(3)]
    gate.open()
    assert len(ray.get(refs, timeout=HANG_SECONDS)[0]) == 75 * MIB


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("large", ["results", "both"])
def test_a_slow_consumer_of_map_is_not_overrun_by_its_own_results(
    worker, compiled, large, is_async
):
    graph = compiled(chain((worker, lambda x: np.full(MIB, np.max(x), "u1"))), max_memory=5 * MIB)
    items = (np.full(MIB if large == "both" else 1, number, "u1") for number in range(12))

    def consume(number, result):
        assert result[0] == number
        time.sleep(1.2 if number == 1 else 0)
        return number

    async def through_amap():
        numbers = itertools.count()
        return [consume(next(numbers), result) async for result in graph.amap(items)]

    if is_async:
        assert asyncio.run(through_amap()) == list(range(12))
    else:
        assert [consume(*pair) for pair in enumerate(graph.map(items))] == list(range(12))


def test_a_map_that_is_left_unfinished_holds_up_nothing(worker, compiled):
    graph = compiled(chain((worker, zeros)), max_memory=8 * MIB)
    results = graph.map([MIB] * 7)
    next(results)
    assert len(run(graph, 1)) == 1
    assert [len(result) for result in results] == [MIB] * 6
