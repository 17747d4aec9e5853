"""The synchronous interface: refs, timeouts, wait, drain, submit and map."""

import concurrent.futures
import copy
import itertools
import os
import pickle
import queue
import random
import signal
import threading
import time
from unittest import mock

import numpy as np
import pytest
import ray
from ray.dag import InputNode
from ray.exceptions import RayCgraphCapacityExceeded, RayChannelError, RayChannelTimeoutError

import ray_asyncdag
from ray_asyncdag.api import waiting
from tests.helpers import HANG_SECONDS, chain, eventually, fan, refuse_odd, run


def test_refs_are_read_in_any_order_and_more_than_once(worker, compiled):
    graph = compiled(chain(worker))
    refs = [graph.execute(i) for i in range(500)]
    assert ray.get(refs[::-1]) == list(range(500))[::-1]
    assert refs[3].get() == ray.get(refs[3]) == 3


def test_names_of_graph_and_refs(worker, compiled):
    single, multiple = compiled(chain(worker)), compiled(fan(worker, worker))
    assert len(single.get_id()) == 32
    assert str(single) == f"CompiledDAG({single.get_id()})"
    assert str(single.execute(0)).endswith("execution_index=0, channel_index=None)")
    expected = f"CompiledDAGRef({multiple.get_id()}, execution_index=0, channel_index=1)"
    assert str(multiple.execute(0)[1]) == expected


def test_a_ref_cannot_be_copied_or_sent(worker, compiled):
    ref = compiled(chain(worker)).execute(0)
    for action in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(ValueError, match="CompiledDAGRef cannot be"):
            action(ref)
    for action in (ray.put, worker.echo.remote):
        with pytest.raises(TypeError):
            action(ref)


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_timeout_loses_nothing(worker, compiled, gate, timeout):
    ref = compiled(chain((worker, gate))).execute("late")
    with pytest.raises(RayChannelTimeoutError):
        ray.get(ref, timeout=timeout)
    gate.open()
    assert ref.get(timeout=-1) == "late"


def test_timeouts_from_the_context_and_options_apply(worker, compiled, gate, dag_context):
    dag_context.get_timeout = 0.05
    graph = compiled(chain((worker, gate)), 0.05)
    with pytest.raises(RayChannelTimeoutError, match="not ready"):
        ray.get(graph.execute(0))
    with pytest.raises(RayChannelTimeoutError, match="no room"):
        _ = [graph.execute(i) for i in range(100)]


def test_a_full_graph_makes_the_submitter_wait(worker, compiled, gate):
    graph = compiled(chain((worker, gate)))
    refs = []
    submitter = threading.Thread(target=lambda: refs.extend(map(graph.execute, range(200))))
    submitter.start()
    submitter.join(0.2)
    assert len(refs) == 64
    gate.open()
    submitter.join()
    assert ray.get(refs) == list(range(200))


def test_an_explicit_inflight_limit_counts_as_in_ray(worker, compiled):
    graph = compiled(fan(worker, worker), _max_inflight_executions=2)
    first, second = graph.execute(0), graph.execute(1)
    with pytest.raises(RayCgraphCapacityExceeded, match="more than 2 in-flight"):
        graph.execute(2)
    assert ray.get(second[0]) == 1
    third, fourth = graph.execute(2), graph.execute(3)
    del third
    assert run(graph, 4) == [4, 4]
    assert ray.get(first + fourth) == [0, 0, 3, 3]
    for i in range(50):
        graph.execute(i)


def test_an_explicit_buffer_limit_counts_partly_read_executions(worker, compiled):
    graph = compiled(fan(worker, worker), _max_buffered_results=1)
    first, second = graph.execute(0), graph.execute(1)
    assert ray.get(first[0]) == 0
    with pytest.raises(RayCgraphCapacityExceeded, match="buffered results"):
        ray.get(second)
    del first[1]
    assert ray.get(second) == [1, 1]


def test_after_teardown_only_fetched_results_can_be_read(worker, compiled):
    graph = compiled(chain(worker))
    refs = [graph.execute(i) for i in range(3)]
    assert ray.get(refs[1]) == 1
    graph.teardown()
    graph.teardown()
    assert graph.is_teardown
    assert ray.get(refs[0]) == 0
    for action in (refs[2].get, lambda: graph.execute(0)):
        with pytest.raises(RayChannelError, match="Channel closed"):
            action()


def test_threads_share_a_graph(workers, compiled):
    graph = compiled(chain(*workers))

    def client(number):
        return [run(graph, np.full(300 * i, number)).sum() for i in range(150)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for number, sums in enumerate(pool.map(client, range(8))):
            assert sums == [300 * i * number for i in range(150)]


def test_ctrl_c_ends_a_get_and_the_ref_still_works(worker, compiled, gate):
    ref = compiled(chain((worker, gate))).execute(1)
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        ray.get(ref)
    gate.open()
    assert ray.get(ref) == 1


def test_interrupts_at_any_point_never_mix_executions(workers, compiled):
    class Interrupt(BaseException):
        pass

    def interrupt(*_):
        if is_armed:
            raise Interrupt

    a, b, c = workers
    with InputNode() as inp:
        graph = compiled(
            c.apply.bind(lambda x, y: (x, y[0]), a.echo.bind(inp[0]), b.echo.bind(inp[1]))
        )
    rng, interruptions, is_armed = random.Random(0), 0, False
    previous = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.001, 0.001)
        for i in itertools.count():
            try:
                is_armed = True
                result = run(graph, i, [i, rng.choice([None, range(3), np.ones(900)])])
                is_armed = False
                assert result == (i, i)
            except Interrupt:
                is_armed = False
                if (interruptions := interruptions + 1) == 200:
                    break
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    # Compiling makes Ray calls on another thread, which a lock that was left taken would stop.
    assert run(compiled(chain(a)), 1) == 1


def test_wait_spans_graphs_and_object_refs_and_consumes_nothing(workers, compiled, gate):
    slow = compiled(chain((workers[0], gate))).execute("slow")
    failed = compiled(chain((workers[1], refuse_odd))).execute(1)
    plain = ray.put("plain")
    assert ray_asyncdag.wait([slow, failed]) == ([failed], [slow])
    assert ray_asyncdag.wait([slow], timeout=0.05) == ([], [slow])
    assert ray_asyncdag.wait([slow, plain, failed], num_returns=2) == ([plain, failed], [slow])
    threading.Timer(0.05, gate.open).start()
    assert ray_asyncdag.wait([slow, failed], num_returns=2) == ([slow, failed], [])
    assert ray.get(slow) == "slow"
    with pytest.raises(KeyError):
        ray.get(failed)
    with pytest.raises(ValueError, match="num_returns"):
        ray_asyncdag.wait([slow], num_returns=2)


def test_drain_waits_for_everything_submitted(workers, compiled, gate):
    with InputNode() as inp:
        graph = compiled(workers[1].record.bind(workers[0].apply.bind(gate, inp)))
    for i in range(5):
        graph.execute(i)
    with pytest.raises(RayChannelTimeoutError):
        graph.drain(timeout=0.05)
    gate.open()
    graph.drain()
    assert len(ray.get(workers[1].history.remote())) == 5


def test_submit_gives_a_standard_future(workers, compiled):
    graph = compiled(fan((workers[0], refuse_odd), workers[1]))
    futures = [graph.submit(i) for i in range(100)]
    assert isinstance(futures[0], concurrent.futures.Future)
    assert set(concurrent.futures.as_completed(futures, HANG_SECONDS)) == set(futures)
    assert futures[4].result() == [4, 4]
    assert isinstance(futures[5].exception(), KeyError)
    polled = graph.submit(2)
    graph.drain()
    assert concurrent.futures.wait([polled], timeout=0).done == {polled}


def test_a_submit_callback_runs_with_nobody_waiting_and_may_block(worker, compiled, gate):
    graph = compiled(chain((worker, gate)))
    outcome = concurrent.futures.Future()
    future = graph.submit(1)
    future.add_done_callback(lambda done: outcome.set_result(run(graph, done.result() + 1)))
    with pytest.raises(concurrent.futures.TimeoutError):
        future.result(0.01)
    assert not future.cancel()
    del future
    gate.open()
    assert outcome.result(HANG_SECONDS) == 2


def test_a_callback_hears_a_value_an_error_and_a_teardown(worker, compiled, gate):
    heard = queue.SimpleQueue()

    def on_done(value, error):
        heard.put((value, error))

    graph = compiled(chain((worker, lambda number: 6 // number)))
    with pytest.raises(TypeError, match="on_done"):
        graph.submit_with_callback(3)
    graph.submit_with_callback(on_done, 3)
    assert heard.get(timeout=HANG_SECONDS) == (2, None)
    graph.submit_with_callback(on_done, 0)
    assert isinstance(heard.get(timeout=HANG_SECONDS)[1], ZeroDivisionError)

    stuck = compiled(chain((worker, gate)))
    stuck.submit_with_callback(on_done, 1)
    stuck.submit_with_callback(on_done, 2)
    threading.Timer(0.3, gate.open).start()
    stuck.teardown()
    heard.get(timeout=HANG_SECONDS)
    assert isinstance(heard.get(timeout=HANG_SECONDS)[1], ray_asyncdag.GraphClosedError)


def test_map_is_ordered_lazy_and_overlaps_stages(workers, compiled):
    graph = compiled(chain(*workers))
    assert list(graph.map(range(1000))) == list(range(1000))
    assert list(itertools.islice(graph.map(itertools.count()), 5)) == list(range(5))
    assert list(graph.map([])) == []

    def stamp(times):
        began = time.monotonic()
        time.sleep(0.02)
        return [*times, began]

    stamps = list(compiled(chain((workers[0], stamp), (workers[1], stamp))).map([[]] * 5))
    assert stamps[1][0] < stamps[0][1] + 0.02


def test_map_unpacks_items_for_several_inputs(worker, compiled):
    with InputNode() as inp:
        assert list(
            compiled(worker.record.bind(inp[1], inp[0])).map(zip("ab", "cd", strict=True))
        ) == [
            ("c", "a"),
            ("d", "b"),
        ]
    with InputNode() as inp:
        assert list(compiled(worker.record.bind(inp.x)).map([{"x": 1}])) == [(1,)]


@pytest.mark.parametrize(("bad", "error"), [(1, KeyError), (threading.Lock(), TypeError)])
def test_map_raises_at_the_item_that_failed(worker, compiled, bad, error):
    results = compiled(chain((worker, refuse_odd))).map([0, 2, bad, 4])
    assert [next(results), next(results)] == [0, 2]
    with pytest.raises(error):
        next(results)


def test_map_shows_progress(worker, compiled, capsys):
    assert sum(compiled(chain(worker)).map(range(7), progress=True)) == 21
    assert "7/7" in capsys.readouterr().err


def test_a_ref_says_whether_it_is_ready(worker, compiled, gate):
    ref = compiled(chain((worker, gate))).execute(1)
    assert not ref.ready()
    gate.open()
    eventually(ref.ready)
    assert ref.get(0) == 1


@pytest.mark.parametrize("graphs", [0, 1, 2])
def test_another_thread_wakes_a_waiter_through_a_future(
    workers, compiled, gate, graphs, monkeypatch
):
    monkeypatch.setattr(waiting, "_LONGEST_SLEEP_SECONDS", 1000)
    refs = [compiled(chain((worker, gate))).execute(1) for worker in workers[:graphs]]
    stop = concurrent.futures.Future()
    with mock.patch.object(concurrent.futures.Future, "add_done_callback", autospec=True) as add:
        idle = concurrent.futures.Future()
        for _ in range(3):
            assert ray_asyncdag.wait([*refs, idle], timeout=0) == ([], [*refs, idle])
        assert add.call_count == 1
    threading.Timer(0.05, stop.set_result, [None]).start()
    assert ray_asyncdag.wait([*refs, stop]) == ([stop], refs)


def test_wait_takes_submitted_futures_beside_both_kinds_of_ref(worker, compiled):
    graph = compiled(chain((worker, refuse_odd)))
    mixed = [graph.submit(1), graph.execute(2), ray.put(3), graph.submit(4)]
    assert mixed[3].result() == 4
    assert ray_asyncdag.wait(mixed, num_returns=4) == (mixed, [])
    with pytest.raises(ValueError, match="unique"):
        ray_asyncdag.wait([mixed[0]] * 2)


@pytest.mark.parametrize("kind", [list, set])
def test_the_standard_waits_see_a_submitted_future_whenever_it_ends(worker, compiled, gate, kind):
    graph = compiled(chain((worker, gate)))
    futures = kind(graph.submit(i) for i in range(3))
    assert not concurrent.futures.wait(futures, timeout=0.01).done
    assert all(future.running() for future in futures)
    gate.open()
    assert sorted(f.result() for f in concurrent.futures.as_completed(futures, 30)) == [0, 1, 2]
    unread = [graph.submit(i) for i in range(3)]
    graph.drain()
    assert not concurrent.futures.wait(kind(unread), timeout=0).not_done
