"""A method's exception reaches its own execution, and nothing else."""

import gc
import threading

import pytest
import ray
from ray.dag import InputNode, MultiOutputNode
from ray.exceptions import RayChannelError, RayTaskError

from tests.helpers import chain, eventually, fan, refuse_odd, run


class NeedsTwo(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class HoldsLock(Exception):
    def __init__(self):
        super().__init__("held")
        self.lock = threading.Lock()


class FailsToLoad:
    def __reduce__(self):
        return refuse_odd, (1,)


def throw(make):
    raise make()


def test_an_error_keeps_class_cause_and_source_line(workers, compiled):
    graph = compiled(chain((workers[0], refuse_odd), workers[1]))
    refs = [graph.execute(i) for i in range(4)]
    for _ in range(2):
        with pytest.raises(KeyError, match="refused 1") as caught:
            ray.get(refs[1])
    assert isinstance(caught.value, RayTaskError)
    assert caught.value.cause.args == ("refused 1",)
    assert 'raise KeyError(f"refused {number}")' in str(caught.value)
    assert ray.get(refs[::2]) == [0, 2]


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: OSError(2, "gone"), FileNotFoundError),
        (TimeoutError, TimeoutError),
        (StopIteration, StopIteration),
        (lambda: NeedsTwo(7, "why"), NeedsTwo),
        (HoldsLock, HoldsLock),
        (lambda: ValueError("long " * 100_000), ValueError),
        (KeyboardInterrupt, RayTaskError),
    ],
)
def test_awkward_exceptions_keep_their_class(worker, compiled, make, kind):
    with pytest.raises(kind):
        run(compiled(chain((worker, throw))), make)


def test_an_error_from_a_nested_ray_call_keeps_its_class(workers, compiled):
    other = workers[1]
    graph = compiled(chain((workers[0], lambda n: ray.get(other.apply.remote(refuse_odd, n)))))
    with pytest.raises(KeyError, match="refused 1"):
        run(graph, 1)


def test_a_returned_exception_is_a_value(worker, compiled):
    assert isinstance(run(compiled(chain((worker, ValueError))), "x"), ValueError)


def test_dependents_are_skipped_and_independent_methods_run(workers, compiled):
    a, b, c = workers
    with InputNode() as inp:
        dependent = b.record.bind(a.apply.bind(refuse_odd, inp))
        graph = compiled(MultiOutputNode([dependent, c.record.bind(inp)]))
    for ref in graph.execute(1):
        with pytest.raises(KeyError):
            ray.get(ref)
    assert run(graph, 2) == [(2,), (2,)]
    assert ray.get([b.history.remote(), c.history.remote()]) == [[(2,)], [(1,), (2,)]]


def test_a_failure_does_not_wait_for_a_slow_branch(workers, compiled, gate):
    a, b, c = workers
    with InputNode() as inp:
        graph = compiled(c.record.bind(a.apply.bind(gate, inp), b.apply.bind(refuse_odd, inp)))
    with pytest.raises(KeyError):
        run(graph, 1)
    gate.open()
    assert run(graph, 2) == (2, 2)


def test_a_failing_leaf_fails_its_execution(workers, compiled):
    with InputNode() as inp:
        dag = workers[0].echo.bind(inp)
        workers[1].apply.bind(refuse_odd, inp)
    with pytest.raises(KeyError):
        run(compiled(dag), 1)


def test_values_that_cannot_be_sent_or_loaded_fail_one_execution(worker, compiled):
    graph = compiled(chain((worker, lambda make: make())))
    with pytest.raises(TypeError, match="serialize") as caught:
        run(graph, threading.Lock)
    assert isinstance(caught.value, RayTaskError)
    for value in (FailsToLoad(), FailsToLoad):
        with pytest.raises(KeyError):
            run(graph, value)
    assert run(graph, int) == 0


def test_an_unpicklable_argument_submits_nothing(worker, compiled):
    with InputNode() as inp:
        graph = compiled(worker.record.bind(inp[0], inp[1]))
    for bad in [("stale", threading.Lock()), (threading.Lock(), "stale")]:
        with pytest.raises(TypeError):
            graph.execute(*bad)
    assert run(graph, 1, 2) == (1, 2)
    assert ray.get(worker.history.remote()) == [(1, 2)]


@pytest.mark.parametrize("independent", [False, True])
def test_only_an_error_that_nobody_retrieves_is_logged(workers, compiled, caplog, independent):
    graph = compiled(fan((workers[0], refuse_odd), workers[1]), independent_outputs=independent)
    with pytest.raises(KeyError):
        ray.get(graph.execute(1)[0])
    graph.execute(3)
    held = graph.execute(5)
    graph.drain()
    del held
    gc.collect()
    eventually(lambda: "refused 3" in caplog.text and "refused 5" in caplog.text)
    assert "refused 1" not in caplog.text
    assert caplog.text.count("never retrieved") == 2


@pytest.mark.parametrize("independent", [False, True])
def test_on_error_stop_runs_nothing_more_on_that_actor(workers, compiled, gate, independent):
    a, b, c = workers
    with InputNode() as inp:
        checked = b.apply.bind(refuse_odd, a.apply.bind(gate, inp))
        dag = c.echo.bind(b.record.bind(checked))
    graph = compiled(dag, on_error="stop", independent_outputs=independent)
    refs = [graph.execute(number) for number in (0, 2, 3, 4)]
    gate.open()
    assert ray.get(refs[:2]) == [(0,), (2,)]
    with pytest.raises(KeyError):
        ray.get(refs[2])
    for action in (refs[3].get, lambda: graph.execute(6)):
        with pytest.raises(RayChannelError, match=r'(?s)on_error="stop".*refused 3') as later:
            action()
        assert isinstance(later.value.__cause__, KeyError)
    assert graph.is_teardown
    assert ray.get(b.history.remote()) == [(0,), (2,)]
