"""`on_close` tells why a graph has ended."""

import queue
import sys

import pytest
import ray

import ray_asyncdag
from ray_asyncdag import GraphDiedError
from tests.helpers import HANG_SECONDS, Worker, chain, refuse_odd, run


def test_teardown_returns_after_the_callbacks_even_if_one_fails_or_tears_down(worker, caplog):
    heard = []
    with ray_asyncdag.compile(chain(worker)) as graph:
        graph.on_close(lambda _: sys.exit(1))
        graph.on_close(lambda _: graph.teardown())
        graph.on_close(heard.append)
        with pytest.raises(TypeError, match="callback must be a function"):
            graph.on_close("log")
        assert (run(graph, 1), heard) == (1, [])
    assert len(heard) == 1
    assert "torn down" in str(heard[0])
    assert "SystemExit" in caplog.text


def test_a_death_is_heard_with_nobody_waiting_and_a_restart_is_not(compiled):
    actor, heard = Worker.options(max_restarts=1).remote(), queue.SimpleQueue()
    graph = compiled(chain(actor), restart=True)
    graph.on_close(heard.put)
    first = graph.live.session
    ray.kill(actor, no_restart=False)
    while graph.live.session is first:
        graph.submit(1).exception(HANG_SECONDS)
    assert heard.empty()
    ray.kill(actor)
    assert isinstance(heard.get(timeout=HANG_SECONDS), GraphDiedError)


def test_a_stop_is_heard_with_its_exception_while_a_method_still_runs(workers, compiled, gate):
    graph = compiled(chain((workers[0], refuse_odd), (workers[1], gate)), on_error="stop")
    graph.on_close((heard := queue.SimpleQueue()).put)
    earlier = graph.submit(0)
    gate.until_entered()
    graph.submit(1).exception(HANG_SECONDS)
    assert isinstance(heard.get(timeout=HANG_SECONDS).__cause__, KeyError)
    gate.open()
    assert earlier.result(HANG_SECONDS) == 0


def test_collection_is_heard(worker):
    ray_asyncdag.compile(chain(worker)).on_close((heard := queue.SimpleQueue()).put)
    assert "garbage collected" in str(heard.get(timeout=HANG_SECONDS))
