"""What a graph computes, for each way of building one."""

import dataclasses
import gc
import types

import pytest
import ray
from ray.dag import InputNode, MultiOutputNode

from tests.helpers import Worker, chain, fan, run


@dataclasses.dataclass
class Pair:
    left: object
    right: object


def test_selectors_pick_arguments_of_the_call(worker, compiled):
    with InputNode() as inp:
        graph = compiled(worker.record.bind(inp[1], inp.x, inp["self"]))
    assert run(graph, "gap", [5, 6], x=1, self=2, surplus=3) == ([5, 6], 1, 2)


@pytest.mark.parametrize(
    ("args", "kwargs", "words"),
    [
        ((), {"x": 1}, "1 positional args, got 0"),
        ((1, 2), {"x": 1}, "got 2"),
        ((1,), {}, "kwarg `x`"),
    ],
)
def test_wrong_arguments_are_refused_and_leave_no_trace(worker, compiled, args, kwargs, words):
    with InputNode() as inp:
        graph = compiled(worker.record.bind(inp[0], inp.x))
    with pytest.raises(ValueError, match=words):
        graph.execute(*args, **kwargs)
    assert run(graph, 1, x=2) == (1, 2)
    assert ray.get(worker.history.remote()) == [(1, 2)]


def test_a_whole_input_takes_no_keyword(worker, compiled):
    with pytest.raises(ValueError, match="kwarg `extra`"):
        compiled(chain(worker)).execute(1, extra=2)


def test_a_constant_is_sent_once_and_its_changes_accumulate(worker, compiled):
    with InputNode() as inp:
        graph = compiled(worker.apply.bind(lambda xs, x: xs.append(x) or xs, [], inp))
    assert [run(graph, i) for i in range(3)] == [[0], [0, 1], [0, 1, 2]]


def test_an_object_ref_constant_arrives_unresolved(worker, compiled):
    with InputNode() as inp:
        graph = compiled(worker.apply.bind(lambda ref, x: ray.get(ref) + x, ray.put(40), inp))
    assert run(graph, 2) == 42


def test_nodes_may_be_keywords_or_nested(workers, compiled):
    a, b, _ = workers
    with InputNode() as inp:
        echoed = a.echo.bind(inp)
        dag = b.record.bind([echoed, {"k": (inp, 1)}], Pair(echoed, "c"), key=echoed, deep=[inp])
    assert run(compiled(dag), 7) == ([7, {"k": (7, 1)}], Pair(7, "c"), {"key": 7, "deep": [7]})


def test_outputs_may_repeat_or_be_inputs_and_constants(worker, compiled):
    with InputNode() as inp:
        node = worker.apply.bind(str, inp)
        graph = compiled(MultiOutputNode([node, node, inp, "constant"]))
    assert run(graph, 1) == ["1", "1", 1, "constant"]


def test_a_multi_output_of_one_gives_a_list(worker, compiled):
    assert run(compiled(fan(worker)), 1) == [1]


def test_several_returns_are_split_and_a_bad_shape_fails_one_execution(workers, compiled):
    a, b, _ = workers
    with InputNode() as inp:
        first, _unused, third = a.echo.options(num_returns=3).bind(inp)
        graph = compiled(MultiOutputNode([b.echo.bind(third), a.echo.bind(first)]))
    assert run(graph, (1, 2, 3)) == run(graph, [1, 2, 3]) == [3, 1]
    for bad in [(1, 2), "abc", 5]:
        with pytest.raises(ValueError, match="num_returns=3"):
            run(graph, bad)
    assert run(graph, (4, 5, 6)) == [6, 4]


def test_an_actor_runs_in_bind_order_and_finishes_one_execution_first(workers, compiled):
    a, b, _ = workers
    with InputNode() as inp:
        first = a.record.bind("first", inp)
        second = a.record.bind("second", b.echo.bind(inp))
        graph = compiled(MultiOutputNode([a.record.bind("third", inp), second, first]))
    ray.get([graph.execute(i)[0] for i in range(20)])
    expected = [(name, i) for i in range(20) for name in ("first", "second", "third")]
    assert ray.get(a.history.remote()) == expected


def test_values_pass_by_reference_inside_an_actor(worker, compiled):
    graph = compiled(chain((worker, lambda _: (n for n in range(4))), (worker, sum)))
    assert run(graph, None) == 6


def test_two_methods_never_share_a_value_from_outside(worker, compiled):
    def mark(label):
        return lambda marks: marks.append(label) or marks

    assert run(compiled(fan((worker, mark("a")), (worker, mark("b")))), []) == [["a"], ["b"]]


def test_a_result_is_captured_before_the_next_step_changes_it(worker, compiled):
    with InputNode() as inp:
        made = worker.apply.bind(list, inp)
        graph = compiled(MultiOutputNode([made, worker.apply.bind(list.pop, made)]))
    assert run(graph, (1, 2)) == [[1, 2], 2]


def test_sources_and_leaves_run_once_for_each_execution(workers, compiled):
    source, middle, leaf = workers
    with InputNode() as inp:
        dag = middle.record.bind(inp, source.record.bind())
        leaf.record.bind(inp)
    graph = compiled(dag)
    assert [run(graph, i) for i in range(100)] == [(i, ()) for i in range(100)]
    assert ray.get(source.history.remote()) == [()] * 100
    assert ray.get(leaf.history.remote()) == [(i,) for i in range(100)]


def test_a_graph_keeps_its_actors_alive(cluster, compiled):
    graph = compiled(chain(Worker.remote()))
    gc.collect()
    assert run(graph, 1) == 1


def test_a_thousand_outputs_and_a_thousand_hops(workers, compiled):
    assert run(compiled(fan(*workers * 333)), 5) == [5] * 999
    assert run(compiled(chain(*workers * 333)), 5) == 5


SETTINGS = types.SimpleNamespace(a=1, b=2)


@pytest.mark.parametrize(
    ("select", "args", "kwargs"),
    [
        (lambda inp: (inp[0], inp[1]), ([5, 6, 7],), {}),
        (lambda inp: (inp[1],), ("ab",), {}),
        (lambda inp: (inp["a"], inp["b"]), ({"a": 1, "b": 2},), {}),
        (lambda inp: (inp.a, inp.b), (SETTINGS,), {}),
        (lambda inp: (inp[0], inp["a"]), ({0: 1, "a": 2},), {}),
        (lambda inp: (inp[-1],), ([5, 6],), {}),
        (lambda inp: (inp[-1], inp[0]), (5, 6, 7), {}),
        (lambda inp: (inp, inp[0]), ([5, 6],), {}),
        (lambda inp: (inp[0], inp.a), (5,), {"a": 6}),
    ],
)
def test_selectors_that_ray_would_refuse_read_as_without_compiling(
    worker, compiled, select, args, kwargs
):
    with InputNode() as inp:
        dag = worker.record.bind(*select(inp))
    assert run(compiled(dag), *args, **kwargs) == ray.get(dag.execute(*args, **kwargs))


def test_one_argument_for_an_unused_selector_is_refused_if_that_is_ambiguous(worker, compiled):
    with InputNode() as inp:
        first, _ = inp[0], inp[1]
        graph = compiled(worker.echo.bind(first))
    assert [run(graph, "a", "b"), run(graph, 5)] == ["a", 5]
    with pytest.raises(ValueError, match="could mean all of it or its first item"):
        graph.execute(["a", "b"])


def test_a_selector_that_cannot_pick_from_the_one_argument_says_so(worker, compiled):
    with InputNode() as inp:
        graph = compiled(worker.echo.bind(inp.c))
    with pytest.raises(ValueError, match=r"got 1; and inp\.c cannot pick from"):
        graph.execute(SETTINGS)
