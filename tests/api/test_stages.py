"""Replicas, batches, deaths and changes of a stage. tests/transport runs these across hosts too."""

import asyncio
import concurrent.futures
import dataclasses
import gc
import json
import os
import signal
import threading

import numpy as np
import pandas as pd
import psutil
import pytest
import ray
from ray.exceptions import ActorDiedError

import ray_asyncdag
from ray_asyncdag import InputNode, MultiOutputNode, NoReplicaError, allreduce, stage
from tests.helpers import HANG_SECONDS, eventually, graph_mappings, refuse_odd, run


def through(staged, *arguments, before=None, after=None):
    with InputNode() as node:
        node = staged.bind(*arguments, before.echo.bind(node) if before else node)
        return after.echo.bind(node) if after else node


def stage_stats(graph):
    return graph.stats().stages[0]


def test_all_arguments_of_a_call_reach_one_replica(workers, compiled):
    @dataclasses.dataclass
    class Local:
        number: int

    a, b, c = workers
    with InputNode() as inp:
        joined = stage([a.record, b.record]).bind(c.echo.bind(inp), [inp, 1], text=a.echo.bind(inp))
        graph = compiled(MultiOutputNode([c.echo.bind(joined), joined]))
    items = [Local(i) if i % 2 else np.full(5000, i).tolist() for i in range(300)]
    assert list(graph.map(items)) == [[(x, [x, 1], {"text": x})] * 2 for x in items]
    assert all(ray.get([a.history.remote(), b.history.remote()]))


def test_a_stuck_replica_holds_only_its_cap(workers, compiled, gate):
    a, b, _ = workers
    stuck = ray.get(a.pid.remote())
    staged = stage([a.apply, b.apply], max_in_flight=3)
    graph = compiled(through(staged, lambda x: gate(x) if os.getpid() == stuck else x))
    results = graph.map(range(100), ordered=False)
    early = {next(results) for _ in range(97)}
    assert max(stage_stats(graph).replicas.values()) <= 3
    gate.open()
    assert early | set(results) == set(range(100))


def test_batches_leave_out_failed_and_cancelled_inputs_and_fail_one_by_one(workers, compiled):
    def work(factor, numbers, *, pairs):
        assert pairs == [[number, "nested"] for number in numbers]
        return [KeyError("four") if n == 4 else (factor * n, sorted(numbers)) for n in numbers]

    a, b, _ = workers
    with InputNode() as inp:
        even = a.apply.bind(refuse_odd, inp)
        staged = stage(b.use, max_batch_size=3, batch_wait_s=60)
        node = staged.bind(
            lambda _, *rest: work(*rest[:2], pairs=rest[2]), 10, even, [even, "nested"]
        )
        graph = compiled(node)
    cancelled = graph.execute(0)
    eventually(lambda: stage_stats(graph).queued == 1)
    assert cancelled.cancel()
    eventually(lambda: stage_stats(graph).queued == 0)
    two, three, four, six = map(graph.submit, [2, 3, 4, 6])
    assert [two.result(HANG_SECONDS), six.result()] == [(20, [2, 4, 6]), (60, [2, 4, 6])]
    assert "refused 3" in str(three.exception())
    assert "four" in str(four.exception())
    assert (stage_stats(graph).mean_batch_size, stage_stats(graph).skips) == (3, 1)


def test_a_batch_is_what_waits_or_what_came_before_the_deadline(worker, compiled, gate):
    def sizes(batch):
        return pd.Series([len(gate(batch))] * len(batch), index=batch[::-1])

    graph = compiled(through(stage(worker.apply, max_batch_size=4, max_in_flight=1), sizes))
    futures = [graph.submit(0)]
    gate.until_entered()
    futures += map(graph.submit, range(1, 7))
    eventually(lambda: stage_stats(graph).queued == 6)
    gate.open()
    assert [future.result(HANG_SECONDS) for future in futures] == [1, 4, 4, 4, 4, 2, 2]
    assert (
        run(compiled(through(stage(worker.apply, max_batch_size=4, batch_wait_s=0.02), sizes)), 0)
        == 1
    )


def test_several_results_and_async_replicas(compiled):
    @ray.remote(num_cpus=0)
    class Divider:
        def __init__(self):
            self.arrived, self.all_there = 0, asyncio.Event()

        @ray.method(num_returns=2)
        async def divide(self, number):
            self.arrived += 1
            if self.arrived == 32:
                self.all_there.set()
            await self.all_there.wait()
            return divmod(number, 10)

    with InputNode() as inp:
        tens, ones = stage(Divider.remote().divide).bind(inp)
    assert list(compiled(MultiOutputNode([ones, tens])).map(range(32))) == [
        [n % 10, n // 10] for n in range(32)
    ]


@pytest.mark.parametrize("max_retries", [0, 1])
def test_a_death_touches_only_what_the_replica_held(
    workers, new_worker, compiled, gate, max_retries
):
    def work(actor, array):
        if os.getpid() == pid:
            actor.seen.append(array)
            gate(None)
        return int(array[0])

    doomed = new_worker()
    pid = ray.get(doomed.pid.remote())
    staged = stage([doomed.use, workers[1].use], max_retries=max_retries)
    graph = compiled(through(staged, work, before=workers[0], after=workers[2]))
    futures = [graph.submit(np.full(100_000, number)) for number in range(30)]
    gate.until_entered()
    eventually(lambda: sum(future.done() for future in futures) >= 28)
    held = [future for future in futures if not future.done()]
    os.kill(pid, signal.SIGKILL)
    for number, future in enumerate(futures):
        if isinstance(error := future.exception(HANG_SECONDS), ActorDiedError):
            assert future in held
            assert max_retries == 0
            assert "stage(Worker).use" in str(error)
        else:
            assert future.result() == number
    assert run(graph, np.ones(5)) == 1
    assert stage_stats(graph).lost_replicas == 1
    eventually(lambda: graph.stats().arena_bytes["leased"] == 0)


def test_requests_wait_for_a_restart_and_fail_once_none_is_coming(new_worker, compiled):
    actor = new_worker(max_restarts=1)
    staged = stage(actor.apply, max_retries=1)
    graph = compiled(through(staged, lambda _: os.getpid()))
    first = run(graph, 0)
    os.kill(first, signal.SIGKILL)
    second = run(graph, 0)
    assert second != first
    os.kill(second, signal.SIGKILL)
    with pytest.raises(NoReplicaError, match=r"stage\(Worker\).apply.*add\(\)"):
        run(graph, 0)
    staged.add((fresh := new_worker()).apply)
    assert run(graph, 0) == ray.get(fresh.pid.remote())


def test_a_rolling_update_under_load_fails_nothing(workers, new_worker, compiled):
    staged, stop = stage(workers[0].record), threading.Event()
    graphs = [compiled(through(staged, after=workers[2])) for _ in range(2)]

    def load(graph):
        count = 0
        while not stop.is_set():
            assert list(graph.map(range(20))) == [(i,) for i in range(20)]
            count += 20
        return count

    with concurrent.futures.ThreadPoolExecutor() as threads:
        loads = [threads.submit(load, graph) for graph in graphs]
        try:
            for old, new in [workers[:2], workers[1::-1]] * 3:
                asyncio.run(staged.add_async(new.record))
                staged.remove(old.record)
                count = ray.get(old.use.remote(lambda actor: len(actor.seen)))
                run(graphs[0], 0)
                assert ray.get(old.use.remote(lambda actor: len(actor.seen))) == count
        finally:
            stop.set()
    assert sum(each.result() for each in loads) + 6 == sum(
        map(len, ray.get([w.history.remote() for w in workers[:2]]))
    )
    assert [len(stage_stats(graph).replicas) for graph in graphs] == [1, 1]


def test_a_removed_replica_keeps_its_arrays_and_ends_with_its_handle(
    worker, new_worker, compiled, gate
):
    def keep(actor, array):
        actor.seen.append(gate(array))
        return os.getpid()

    old = new_worker()
    staged = stage(old.use)
    graph = compiled(through(staged, keep))
    future = graph.submit(np.full(100_000, 7))
    gate.until_entered()
    staged.add(worker.use)
    with pytest.raises(TimeoutError, match="still held"):
        staged.remove(old.use, timeout=0.05)
    gate.open()
    pid = future.result(HANG_SECONDS)
    for _ in range(40):
        run(graph, np.zeros(100_000))
        assert ray.get(old.use.remote(lambda actor: actor.seen[0].min())) == 7
    ray.get(worker.reset.remote())
    del old
    eventually(lambda: gc.collect() < 0 or not psutil.pid_exists(pid))
    eventually(lambda: graph.stats().arena_bytes["leased"] == 0)


def test_refs_reach_a_replica_and_come_back_from_it(workers, compiled):
    def swap(actor, box):
        actor.seen.append(box[0])
        return [ray.put(ray.get(box[0]) + 1)]

    graph = compiled(through(stage([each.use for each in workers[:2]]), swap, before=workers[2]))
    boxes = list(graph.map([ray.put(number)] for number in range(20)))
    graph.teardown()
    gc.collect()
    assert [ray.get(ref) for (ref,) in boxes] == list(range(1, 21))
    kept = ray.get([each.use.remote(lambda actor: ray.get(actor.seen)) for each in workers[:2]])
    assert sorted(kept[0] + kept[1]) == list(range(20))


def test_replicas_rejoin_when_the_graph_restarts(workers, new_worker, compiled):
    first = new_worker(max_restarts=1)
    graph = compiled(through(stage([w.echo for w in workers]), before=first), restart=True)
    session = graph.live.session
    ray.kill(first, no_restart=False)
    eventually(lambda: graph.live.session is not session)
    assert list(graph.map(range(50))) == list(range(50))


def test_every_view_of_a_graph_shows_its_stage(workers, compiled, gate, tmp_path, caplog):
    staged = stage([w.apply for w in workers[:2]], max_batch_size=4, max_in_flight=1)
    with InputNode() as inp:
        graph = compiled(ray_asyncdag.when(inp, staged.bind(gate, inp)), stall_warning_s=0.5)
    with graph.timeline() as timeline:
        futures = [graph.submit(number) for number in range(20)]
        eventually(lambda: "queued for its 2 replicas" in caplog.text)
        gate.open()
        assert [future.result(HANG_SECONDS) for future in futures] == [None, *range(1, 20)]
    assert "executions running" in caplog.text
    assert graph.explain().count("replica of") == 2
    assert "batches of up to 4" in graph.explain()
    assert "2 replicas, " in graph.visualize(format="ascii")
    assert "label=then" in graph.visualize(tmp_path / "graph")
    assert "stage(Worker).apply: 2 replicas" in str(graph.stats())
    timeline.save(tmp_path / "trace.png")
    timeline.save(tmp_path / "trace.json")
    events = [
        e
        for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
        if e["ph"] == "X"
    ]
    sizes = [e["args"].get("batch_size", 1) for e in events if e["name"].endswith(".apply")]
    assert (sum(sizes), max(sizes)) == (19, 4)
    assert [sum(e["name"] == name for e in events) for name in ("[queued]", "[skipped]")] == [19, 1]


def test_misuse_names_the_node_and_the_remedy(workers, compiled):
    a, b, _ = workers
    graph = compiled(through(stage(a.apply, max_batch_size=2), lambda batch: [*batch, 0]))
    with pytest.raises(ValueError, match=r"Worker\[\w+\].apply was given a batch of 1.*list of 2"):
        run(graph, 0)
    for methods, error, text in [
        ([], ValueError, "at least one"),
        (a, TypeError, "methods of running actors"),
        ([a.echo, a.echo], ValueError, "already"),
    ]:
        with pytest.raises(error, match=text):
            stage(methods)
    with pytest.raises(ValueError, match="not in the stage"):
        stage(a.echo).remove(b.echo)
    with pytest.raises(AttributeError, match=r"`stage` or `when`.*ray_asyncdag.compile"):
        through(stage(a.echo), after=b).execute(0)
    with pytest.raises(ValueError, match="Leave ordered=True out"):
        compiled(through(stage(a.echo)), ordered=True)
    with InputNode() as inp, pytest.raises(ValueError, match=r"from Worker.*ReplicaPool"):
        compiled(stage(b.echo).bind(a.echo.bind(inp).with_tensor_transport("nccl")))
    with InputNode() as inp, pytest.raises(ValueError, match=r"allreduce of Worker.*ReplicaPool"):
        compiled(
            MultiOutputNode(allreduce.bind([a.echo.bind(inp), b.echo.bind(inp)])), ordered=False
        )
    with InputNode() as inp:
        dag = b.echo.bind(a.echo.bind(inp).with_tensor_transport())
    assert (
        "host memory, because other channels need one order"
        in compiled(dag, ordered=False).explain()
    )


def test_teardown_under_load_leaves_nothing(workers, compiled):
    def state():
        gc.collect()
        return sum(len(graph_mappings(pid)) for pid in pids)

    pids = ray.get([worker.pid.remote() for worker in workers])
    before = state()
    for _ in range(3):
        staged = stage([worker.echo for worker in workers[:2]], max_batch_size=4)
        graph = compiled(through(staged, before=workers[2]))
        futures = [graph.submit(np.ones(50_000)) for _ in range(100)]
        graph.teardown()
        assert not concurrent.futures.wait(futures, HANG_SECONDS).not_done
    del futures
    eventually(lambda: state() <= before)


def test_large_values_wait_for_memory_on_their_way_through_a_stage(workers, compiled):
    staged = stage([worker.apply for worker in workers[:2]], max_batch_size=4)
    with InputNode() as inp:
        arrays = workers[2].apply.bind(lambda number: np.full(1 << 17, number), inp)
        negated = staged.bind(lambda batch: [-array for array in batch], arrays)
        graph = compiled(workers[2].apply.bind(np.max, negated), max_memory=24 << 20)
    assert list(graph.map(range(300))) == [-number for number in range(300)]
