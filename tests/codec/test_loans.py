"""Arrays from `empty()`: sent without a copy, and still captured at the moment of sending."""

import ctypes
import multiprocessing
import os

import numpy as np
import pytest
import ray
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ray.dag import InputNode

import ray_asyncdag
from tests.helpers import chain, eventually, fan, graph_mappings, run, shared_bytes

COUNT = 1 << 20
BYTES = 4 * COUNT
both_kinds = pytest.mark.parametrize("dtype", [np.float32, torch.float32], ids=["numpy", "torch"])


def filled(make, value, dtype=np.float32, count=COUNT):
    array = make(count, dtype)
    array[:] = value
    return array


def values_in(array):
    return {float(array.min()), float(array.max())}


def is_lent(array):
    address = np.asarray(array).ctypes.data
    ranges = (line.split()[0].split("-") for line in graph_mappings())
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


@both_kinds
def test_an_input_reaches_every_reader_and_comes_back_without_a_copy(workers, compiled, dtype):
    graph = compiled(fan(*workers))
    before = shared_bytes()
    array = filled(graph.empty, 3, dtype)
    results = [run(graph, array) for _ in range(3)]
    assert all(values_in(each) == {3} for outputs in results for each in outputs)
    assert all(type(each) is type(array) and is_lent(each) for each in results[-1])
    assert shared_bytes() - before < 1.1 * BYTES


@both_kinds
def test_a_result_is_made_in_place(workers, compiled, dtype):
    def make(value):
        array = filled(ray_asyncdag.empty, value, dtype)
        assert is_lent(array)
        return array

    graph = compiled(chain((workers[0], make), workers[1]))
    before = shared_bytes()
    for value in range(5):
        assert values_in(run(graph, value)) == {value}
    assert shared_bytes() - before < 1.1 * BYTES


WAYS_TO_WRITE = {
    "array": lambda array: array,
    "view": lambda array: array[:],
    "memoryview": lambda array: np.asarray(memoryview(array)),
    "torch": torch.from_numpy,
    "pointer": lambda array: np.ctypeslib.as_array(
        array.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), array.shape
    ),
}


@pytest.mark.parametrize("count", [100, 50_000, COUNT])
@pytest.mark.parametrize("way", WAYS_TO_WRITE)
def test_no_way_of_writing_later_reaches_the_reader(worker, compiled, gate, way, count):
    graph = compiled(chain((worker, gate)))
    array = filled(graph.empty, 1, count=count)
    writer = WAYS_TO_WRITE[way](array)
    first = graph.execute(array)
    writer[count // 2] = 2
    second = graph.execute(array)
    writer[:] = 3
    gate.open()
    assert [values_in(each) for each in ray.get([first, second])] == [{1}, {1, 2}]
    assert values_in(array) == {3}


def test_a_system_call_that_writes_later_does_not_reach_the_reader(worker, compiled):
    graph = compiled(chain(worker))
    array = filled(graph.empty, 1)
    result = run(graph, array)
    with open("/dev/zero", "rb", buffering=0) as zeros:
        zeros.readinto(array)
    assert (values_in(result), values_in(array)) == ({1}, {0})


def test_readers_that_write_to_a_lent_tensor_disturb_nobody(workers, compiled):
    a, b, _ = workers
    stages = [(actor, lambda t, n=n: t.add_(n)) for n, actor in enumerate([a, a, b], start=1)]
    graph = compiled(fan(*stages))
    tensor = filled(graph.empty, 0, torch.float32)
    assert [values_in(each) for each in run(graph, tensor)] == [{1}, {2}, {3}]
    assert values_in(tensor) == {0}


@both_kinds
def test_an_actor_may_keep_and_refill_its_buffer(worker, compiled, dtype):
    def refill(actor, value):
        actor.seen = actor.seen or [ray_asyncdag.empty(COUNT, dtype)]
        actor.seen[0][:] = value
        return actor.seen[0]

    with InputNode() as inp:
        graph = compiled(worker.use.bind(refill, inp))
    assert [values_in(each) for each in list(graph.map(range(4)))] == [{0}, {1}, {2}, {3}]


@pytest.fixture(scope="module")
def echo_graph(shared_workers):
    with ray_asyncdag.compile(chain(*shared_workers[:2])) as graph:
        yield graph


slices = st.tuples(st.integers(0, COUNT - 1), st.integers(1, COUNT)).map(
    lambda pair: slice(pair[0], pair[0] + pair[1])
)


@settings(max_examples=40)
@given(
    st.sampled_from([np.float32, torch.float32]),
    st.lists(st.tuples(st.sampled_from(["write", "send", "renew"]), st.integers(0, 9), slices)),
)
def test_any_history_behaves_as_with_ordinary_arrays(echo_graph, dtype, actions):
    """Each result joins the arrays that are written and sent, if it is writable."""
    pairs = [(filled(echo_graph.empty, 0, dtype), np.zeros(COUNT, np.float32))]
    for step, (action, which, part) in enumerate(actions[:10], start=1):
        array, model = pairs[which % len(pairs)]
        if action == "renew":
            pairs[which % len(pairs)] = filled(echo_graph.empty, step, dtype), np.full(COUNT, step)
        elif action == "send":
            pairs.append((run(echo_graph, array[part]), model[part].copy()))
        elif np.asarray(array).flags.writeable:
            array[part] = model[part] = step
    assert all(np.array_equal(array, model) for array, model in pairs)


def test_each_graph_of_an_actor_lends_its_own_memory(worker, compiled):
    graphs = [compiled(chain((worker, lambda v: filled(ray_asyncdag.empty, v)))) for _ in "ab"]
    held = [run(graph, 1) for graph in graphs * 2]
    assert [graph.live.session.memory.committed_bytes // BYTES for graph in graphs] == [2, 2]
    assert all(values_in(array) == {1} for array in held)


def test_async_methods_and_deferred_work_can_borrow(compiled):
    @ray.remote(num_cpus=0)
    class Waiter:
        async def now(self, _):
            return is_lent(ray_asyncdag.empty(COUNT))

        async def later(self, now):
            return ray_asyncdag.defer(lambda: (now, is_lent(ray_asyncdag.empty(COUNT))))

    actor = Waiter.remote()
    with InputNode() as inp:
        assert run(compiled(actor.later.bind(actor.now.bind(inp))), 0) == (True, True)
    assert not ray.get(actor.now.remote(0))


def test_without_a_graph_or_without_room_it_is_an_ordinary_array(worker, compiled):
    assert not is_lent(ray_asyncdag.empty(COUNT))
    graph = compiled(chain((worker, values_in)), max_memory=3 * BYTES)
    arrays = [filled(graph.empty, value) for value in range(4)]
    assert [is_lent(array) for array in arrays] == [True, False, False, False]
    assert [run(graph, array) for array in arrays] == [{0}, {1}, {2}, {3}]


def test_a_loan_outlives_its_graph_works_in_another_and_is_then_freed(worker, compiled):
    other = compiled(chain((worker, values_in)))
    run(other, np.ones(COUNT, np.float32))
    eventually(lambda: other.live.session.memory.leased_bytes == 0)
    before = set(graph_mappings())
    with ray_asyncdag.compile(chain(worker)) as graph:
        run(graph, filled(graph.empty, 0))
        array = filled(graph.empty, 1)
    with pytest.raises(ray_asyncdag.GraphClosedError):
        graph.empty(1)
    array[0] = 2
    assert run(other, array) == {1, 2}
    del array, graph
    eventually(lambda: set(graph_mappings()) <= before)


@pytest.mark.parametrize("count", [50_000, COUNT])
def test_a_forked_child_and_its_parent_each_have_their_own(worker, compiled, count):
    graph = compiled(chain(worker))
    array = filled(graph.empty, 1, count=count)
    fork = multiprocessing.get_context("fork")
    has_written = fork.Event()

    def child_main():
        has_written.wait()
        seen = values_in(array)
        array[:] = 3
        os._exit(seen != {1})

    child = fork.Process(target=child_main)
    child.start()
    array[0] = 2
    has_written.set()
    child.join()
    assert child.exitcode == 0
    assert values_in(run(graph, array)) == {1, 2}


@pytest.mark.parametrize(
    "shape", [(), 0, np.int64(70_000), [300, 0], (300, 2, 500), torch.Size([9])]
)
@pytest.mark.parametrize(
    "dtype", [float, "?", ">i2", "U3", "M8[s]", [("x", "i1"), ("y", "f8")], torch.bfloat16]
)
def test_shapes_and_dtypes_are_those_of_empty(echo_graph, shape, dtype):
    array = echo_graph.empty(shape, dtype)
    model = (torch if dtype is torch.bfloat16 else np).zeros(shape, dtype=dtype)
    array[...] = model
    result = run(echo_graph, array)
    assert (array.shape, array.dtype, result.shape) == (model.shape, model.dtype, model.shape)
    assert (result == model).all()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((2, 3), TypeError, "dtype|data type"),
        ((2.5,), TypeError, "tuple of integers"),
        (((-2, -COUNT),), ValueError, "negative"),
        ((3, object), TypeError, "numpy.empty"),
        (((1 << 40, 1 << 40),), ValueError, "too big"),
    ],
)
def test_bad_arguments(echo_graph, arguments, error, words):
    with pytest.raises(error, match=words):
        echo_graph.empty(*arguments)
