"""Branches, in both kinds of graph."""

import numpy as np
import pytest
import ray

from ray_asyncdag import InputNode, MultiOutputNode, stage, when
from tests.helpers import refuse_odd, run

in_both_orders = pytest.mark.parametrize("ordered", [True, False])


@in_both_orders
def test_only_the_chosen_branch_and_shared_nodes_run(workers, compiled, ordered):
    a, b, c = workers
    with InputNode() as inp:
        shared = a.record.bind(inp)
        is_big = a.apply.bind(lambda pair: pair[0] > 1, shared)
        then = c.record.bind("second", b.record.bind("first", shared))
        dag = a.echo.bind(when(is_big, then, otherwise=shared))
    graph = compiled(dag, ordered=ordered)
    assert list(graph.map(range(3))) == [(0,), (1,), ("second", ("first", (2,)))]
    assert [len(ray.get(each.history.remote())) for each in workers] == [3, 1, 1]
    assert sum(method.skips for method in graph.stats().methods) == 4
    assert "if(%1)" in graph.explain()


def test_a_branch_is_skipped_though_it_reads_a_call_that_must_run(workers, compiled):
    a, b, _ = workers
    with InputNode() as inp:
        test, value = a.record.options(num_returns=2).bind(inp, "value")
        graph = compiled(when(test, b.record.bind(value)))
    assert [run(graph, test) for test in (0, 1)] == [None, ("value",)]
    assert ray.get(b.history.remote()) == [("value",)]


@in_both_orders
def test_inputs_constants_and_other_branches_are_conditions_and_values(worker, compiled, ordered):
    with InputNode() as inp:
        both = when(inp[0], inp[1], otherwise=0)
        inner = when(inp[1], worker.record.bind("inner"))
        dag = MultiOutputNode([when(both, "both", "not both"), when(inp[0], inner, [])])
    graph = compiled(dag, ordered=ordered)
    cases = [(0, 0), (0, 1), ("yes", []), (1, 1)]
    expected = [["not both", []], ["not both", []], ["not both", None], ["both", ("inner",)]]
    assert list(graph.map(cases)) == expected
    assert len(ray.get(worker.history.remote())) == 1


@in_both_orders
def test_a_failure_is_never_hidden_by_a_branch(workers, compiled, ordered):
    a, b, _ = workers
    with InputNode() as inp:
        condition, shared = a.echo.bind(inp[0]), b.apply.bind(refuse_odd, inp[1])
        dag = MultiOutputNode([when(condition, shared), when(inp[2], shared)])
    graph = compiled(dag, ordered=ordered)
    with pytest.raises(KeyError):
        run(graph, False, 1, False)
    with pytest.raises(ValueError, match=r"(?s)echo.*truth value of an array"):
        run(graph, np.ones(2), 0, False)
    assert run(graph, True, 2, False) == [2, None]


def test_stages_are_conditions_and_branches(workers, compiled):
    a, b, c = workers
    with InputNode() as inp:
        is_odd = stage([a.apply, b.apply], max_batch_size=4).bind(
            lambda xs: [x % 2 for x in xs], inp
        )
        when(is_odd, stage(c.record).bind(inp))
        graph = compiled(when(is_odd, stage(a.echo).bind("odd"), inp))
    assert list(graph.map(range(6))) == [0, "odd", 2, "odd", 4, "odd"]
    assert sorted(ray.get(c.history.remote())) == [(1,), (3,), (5,)]


def test_misuse_names_the_remedy(worker, compiled):
    with InputNode() as inp:
        with pytest.raises(TypeError, match="Python's own `if`"):
            when(True, inp)
        with pytest.raises(ValueError, match="one `when` for each value"):
            compiled(when(inp, [worker.echo.bind(inp)]))
    with InputNode() as inp:
        branch = worker.echo.bind(inp)
        with pytest.raises(ValueError, match="a condition before its branches"):
            compiled(when(worker.echo.bind(inp), branch))
