"""The compiler needs no cluster: these tests bind Ray's real nodes to handles of no actor."""

import dataclasses
import types

import pytest
import ray
from hypothesis import given
from hypothesis import strategies as st
from ray.dag import ClassMethodNode, InputNode, MultiOutputNode

from ray_asyncdag.compiler import discover
from ray_asyncdag.compiler.channels import ChannelFacts
from ray_asyncdag.compiler.passes import finish_plan, read_dag
from ray_asyncdag.compiler.plan import DRIVER, Done, Result, Signature, Start
from ray_asyncdag.compiler.verify import verify


class Unplaced(ray.actor.ActorHandle):
    def __init__(self, name, actor_id=None):
        self._ray_actor_id = actor_id or ray.ActorID.from_random()
        self._ray_actor_creation_function_descriptor = types.SimpleNamespace(class_name=name)
        self._ray_dag_bind_index, self._ray_method_is_generator = 0, {}

    def __del__(self):
        pass

    def __reduce__(self):
        return object, ()

    def bind(self, method, *args, **kwargs):
        self._ray_dag_bind_index += 1
        resolved = {"parent_class_node": self, "bind_index": self._ray_dag_bind_index}
        return ClassMethodNode(method, args, kwargs, {"num_returns": 1}, resolved)


@pytest.fixture
def a():
    return Unplaced("A")


@pytest.fixture
def b():
    return Unplaced("B")


def plan_of(dag, **facts):
    return finish_plan(read_dag(dag)[0], ChannelFacts(**facts))


def test_plan_prints_each_actors_steps_and_edges(a, b):
    with InputNode() as inp:
        scaled = a.bind("scale", a.bind("load", inp[0]), factor=2)
        dag = MultiOutputNode([b.bind("join", scaled, inp.extra), scaled])
    assert str(plan_of(dag)).splitlines() == [
        "A:",
        "  %0 = load(input[0])",
        "  %1 = scale(%0, factor=constant[0])",
        "B:",
        "  %2 = join(%1, input['extra'])",
        "edges:",
        "  input[0]: driver -> A",
        "  %1: A -> driver, B",
        "  input['extra']: driver -> B",
        "  %2: B -> driver",
        "outputs: %2, %1",
    ]


def test_steps_of_one_actor_follow_bind_order_not_output_order(a):
    with InputNode() as inp:
        first, second = a.bind("first", inp), a.bind("second", inp)
    plan = plan_of(MultiOutputNode([second, first]))
    assert [step.method for step in plan.steps] == ["first", "second"]


def test_a_copied_handle_is_the_same_actor_and_data_decides_its_order(a, b):
    copy = Unplaced("A", vars(a)["_ray_actor_id"])
    with InputNode() as inp:
        dag = copy.bind("third", b.bind("between", a.bind("second", a.bind("first", inp))))
    plan = plan_of(dag)
    assert [step.method for step in plan.steps_by_process()[1]] == ["first", "second", "third"]


def test_sources_wait_for_the_driver_and_leaves_report_to_it(a, b):
    with InputNode() as inp:
        dag = b.bind("join", a.bind("source"), inp)
        b.bind("leaf", inp)
    edges = {edge.value: edge.readers for edge in plan_of(dag).edges}
    assert edges[Start()] == (1,)
    assert edges[Done(2)] == (DRIVER,)


def test_signature_counts_gaps_and_allows_unused_selectors(a):
    with InputNode() as inp:
        _ = inp[3], inp.unused
        dag = a.bind("f", inp[1], inp["name"])
    assert plan_of(dag).signature == Signature(2, 4, ("name",), True, {1, "name"}, {"unused"}, True)


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda a, inp: a.bind("f", 1), ValueError, "No InputNode"),
        (lambda a, inp: a.bind("f", inp, InputNode()), AssertionError, "2 InputNodes"),
        (lambda a, inp: ray.remote(lambda x: x).bind(inp), NotImplementedError, "into an actor"),
        (lambda a, inp: MultiOutputNode([[a.bind("f", inp)]]), ValueError, "nodes inside"),
        (lambda a, inp: [a.bind("f", inp)], TypeError, "MultiOutputNode"),
    ],
)
def test_bad_graphs_are_refused_with_a_remedy(a, build, error, words):
    with InputNode() as inp, pytest.raises(error, match=words):
        plan_of(build(a, inp))


def test_method_of_an_unstarted_actor_is_refused():
    @ray.remote
    class Later:
        def f(self, value):
            return value

    with InputNode() as inp, pytest.raises(ValueError, match=r"Actor\.remote"):
        plan_of(Later.bind().f.bind(inp))


def test_a_node_compiles_again_but_a_second_output_does_not(a):
    with InputNode() as inp:
        first, second = a.bind("f", inp), a.bind("g", inp)
    assert plan_of(first) == plan_of(first)
    with pytest.raises(ValueError, match="compiled more than once"):
        plan_of(second)
    assert plan_of(first).outputs == (Result(0),)


def test_too_many_nodes_are_refused(a, monkeypatch):
    monkeypatch.setattr(discover, "MOST_NODES", 10)
    with InputNode() as node:
        for _ in range(10):
            node = a.bind("f", node)
    with pytest.raises(ValueError, match="more than 10 nodes"):
        plan_of(node)


def test_a_deep_graph_needs_no_recursion(a, b):
    with InputNode() as node:
        for actor in [a, b] * 2500:
            node = actor.bind("f", node)
    assert len(plan_of(node).edges) == 5001


def with_step(plan, index, **changes):
    steps = list(plan.steps)
    steps[index] = dataclasses.replace(steps[index], **changes)
    return dataclasses.replace(plan, steps=tuple(steps))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda plan: with_step(plan, 0, operands=(Result(1),)), "cannot run before"),
        (lambda plan: with_step(plan, 0, operands=()), "without end"),
        (lambda plan: with_step(plan, 1, operands=(Result(0, 1),)), "never returned"),
        (lambda plan: dataclasses.replace(plan, edges=plan.edges[1:]), "no edge brings"),
        (lambda plan: dataclasses.replace(plan, edges=plan.edges[:-1]), "to the driver"),
        (lambda p: dataclasses.replace(p, edges=p.edges[:-1], outputs=()), "never reports"),
    ],
)
def test_verifier_refuses_a_plan_that_could_deadlock(a, b, damage, words):
    with InputNode() as inp:
        plan = plan_of(b.bind("g", a.bind("f", inp)))
    with pytest.raises(ValueError, match=f"would deadlock.*{words}"):
        verify(damage(plan))


@given(st.data())
def test_any_bound_graph_compiles_in_bind_order_with_one_edge_a_value(data):
    actors = [Unplaced(name) for name in "ABC"]
    bound = {name: [] for name in "ABC"}
    with InputNode() as inp:
        nodes = [inp]
        for index in range(data.draw(st.integers(1, 12))):
            which = data.draw(st.integers(0, 2))
            arguments = data.draw(st.lists(st.sampled_from(nodes), min_size=1, max_size=3))
            nodes.append(actors[which].bind(f"m{index}", *arguments))
            bound["ABC"[which]].append(f"m{index}")
    plan = plan_of(data.draw(st.sampled_from(nodes[1:])))
    for process, steps in plan.steps_by_process().items():
        assert [step.method for step in steps] == bound[plan.names[process]]
    assert len({edge.value for edge in plan.edges}) == len(plan.edges)
    assert all(edge.writer not in edge.readers for edge in plan.edges)
