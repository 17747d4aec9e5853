import asyncio
import concurrent.futures
import os
import signal
import socket
import threading
import time
import urllib.error
import urllib.request

import pytest
import ray
import uvicorn
from ray.dag import InputNode
from ray.exceptions import ActorDiedError

from examples.batching_server import make_app
from ray_asyncdag import BacklogFullError, NoReplicaError, ReplicaPool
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


def test_the_fastapi_example_sheds_load_and_forgets_clients_that_left(worker, compiled, gate):
    def shout(actor, texts):
        actor.seen += gate(texts)
        return [text.upper() for text in texts]

    def get(text):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://127.0.0.1:{port}/shout?text={text}"
        ) as reply:
            return reply.read()

    with InputNode() as inp:
        graph = compiled(worker.use.bind(shout, inp))
    with (
        ReplicaPool([graph], max_in_flight=1, max_batch_size=4, max_backlog=2) as pool,
        socket.create_server(("127.0.0.1", 0)) as listener,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        port, server = listener.getsockname()[1], uvicorn.Server(uvicorn.Config(make_app(pool)))
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        try:
            first = threads.submit(get, "first")
            gate.until_entered()
            patient = threads.submit(get, "patient")
            with socket.create_connection(("127.0.0.1", port)) as impatient:
                impatient.sendall(b"GET /shout?text=impatient HTTP/1.1\r\nHost: test\r\n\r\n")
                eventually(lambda: pool.stats().backlog == 2)
                with pytest.raises(urllib.error.HTTPError, match="503"):
                    get("surplus")
            eventually(lambda: pool.stats().backlog == 1)
        finally:
            gate.open()
        assert [first.result(), patient.result()] == [b'"FIRST"', b'"PATIENT"']
        server.should_exit = True
    assert calls_of(worker) == ["first", "patient"]
