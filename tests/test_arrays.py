"""Arrays and tensors: shared without copies, and never changed behind a holder's back."""

import decimal
import gc
import multiprocessing
import os

import numpy as np
import pytest
import ray
import torch
from ray.dag import InputNode

import ray_asyncdag
from ray_asyncdag._native import Lease
from tests.helpers import chain, eventually, fan, graph_mappings, run, shared_bytes


def filled(value):
    return np.full(20_000, value)


@pytest.mark.parametrize("wrap", [lambda a: [a], lambda a: [a, decimal.Decimal(1)]])
def test_arrays_arrive_as_read_only_views_of_shared_memory(worker, compiled, wrap):
    array = run(compiled(chain(worker)), wrap(filled(3)))[0]
    assert isinstance(array.base, Lease)
    assert array.ctypes.data % 64 == 0
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


def test_fortran_order_survives(worker, compiled):
    array = np.asfortranarray(np.arange(6000).reshape(60, 100))
    result = run(compiled(chain(worker)), array)
    assert result.flags.f_contiguous
    assert (result == array).all()


def test_an_input_is_captured_when_execute_returns(worker, compiled, gate):
    graph = compiled(chain((worker, gate)))
    array = filled(1)
    ref = graph.execute(array)
    array[:] = 2
    gate.open()
    assert (ray.get(ref) == 1).all()


def test_passing_on_an_input_or_a_large_slice_copies_nothing(workers, compiled):
    graph = compiled(chain(workers[0], (workers[1], lambda a: a[1000:]), workers[2]))
    before = shared_bytes()
    array = np.arange(1 << 20)
    assert (run(graph, array) == array[1000:]).all()
    assert shared_bytes() - before < 1.1 * array.nbytes


def test_keeping_small_slices_does_not_pin_their_inputs(worker, compiled):
    graph = compiled(chain((worker, lambda a: a[:500])), max_memory=32 << 20)
    kept = [run(graph, np.full(1 << 20, i)) for i in range(20)]
    assert [set(array) for array in kept] == [{i} for i in range(20)]


def test_thousands_of_held_results_stay_right_and_block_nothing(worker, compiled):
    graph = compiled(chain((worker, lambda i: np.full(600, i))))
    held = [run(graph, i) for i in range(3000)]
    assert all((array == i).all() for i, array in enumerate(held))


def test_an_actor_may_keep_its_inputs(worker, compiled):
    with InputNode() as inp:
        graph = compiled(worker.record.bind(inp))
    for i in range(100):
        run(graph, filled(i))
    graph.teardown()
    assert [set(array) for (array,) in ray.get(worker.history.remote())] == [
        {i} for i in range(100)
    ]


def resident_bytes():
    """Pages that exist in this process's graph files, whoever touched them."""
    files = {line.split()[4]: line.split()[0] for line in graph_mappings()}
    return sum(os.stat(f"/proc/self/map_files/{r}").st_blocks * 512 for r in files.values())


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may look into /proc/self/map_files")
def test_after_teardown_only_held_results_take_memory(worker):
    gc.collect()
    before = resident_bytes()
    with ray_asyncdag.compile(chain(worker)) as graph:
        held = [run(graph, np.full(1 << 17, i)) for i in range(30)]
        del held[10:]
    assert 10 << 20 <= resident_bytes() - before < 11 << 20
    del held[1:]
    assert resident_bytes() - before < 2 << 20
    assert (held[0] == 0).all()


def check_when_told(array, go):
    go.wait()
    assert (array == 1).all()


def test_a_forked_child_keeps_the_arrays_that_it_inherited(worker, compiled):
    graph = compiled(chain((worker, filled)))
    fork = multiprocessing.get_context("fork")
    go = fork.Event()
    child = fork.Process(target=check_when_told, args=(run(graph, 1), go))
    child.start()
    for _ in range(50):
        assert (run(graph, 2) == 2).all()
    go.set()
    child.join()
    assert child.exitcode == 0
    eventually(lambda: graph._live.memory.leased_bytes == 0)


def test_a_forked_child_cannot_release_or_use_its_parents_graph(worker, compiled):
    graph = compiled(chain((worker, filled)))
    held = [run(graph, 1)]

    def child_main():
        held.clear()
        with pytest.raises(ray_asyncdag.GraphClosedError, match="forked"):
            graph.execute(0)
        graph.teardown()

    child = multiprocessing.get_context("fork").Process(target=child_main)
    child.start()
    child.join()
    assert child.exitcode == 0
    eventually(lambda: graph._live.memory.leased_bytes < 200_000)
    assert all((run(graph, 2) == 2).all() for _ in range(50))
    assert (held[0] == 1).all()


def tensors(count):
    base = torch.arange(count * 24.0).reshape(count, 2, 3, 4)
    yield from (base.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.int16, torch.cfloat))
    yield from (
        base,
        base.permute(3, 1, 2, 0),
        base[:, 1],
        base.flatten()[1::2],
        base[1:],
        base[:0],
    )
    yield from (base.contiguous(memory_format=torch.channels_last), base[0, 0].expand(count, 3, 4))
    yield from (base.to(torch.cfloat).conj(), base.sum(), base.clone().requires_grad_())
    yield from (torch.nn.Parameter(base), base.to_sparse())


@pytest.mark.parametrize("count", [2, 2000])
def test_tensors_of_every_form(worker, compiled, count):
    graph = compiled(chain(worker))
    for tensor in tensors(count):
        result = run(graph, tensor)
        for name in ("__class__", "dtype", "shape", "layout", "requires_grad"):
            assert getattr(result, name) == getattr(tensor, name)
        assert torch.equal(result.to_dense(), tensor.to_dense())
    transposed = torch.ones(count, 30).T
    assert run(graph, transposed).stride() == transposed.stride()


def test_readers_of_one_tensor_each_get_their_own(workers, compiled):
    a, b, _ = workers
    stages = [(actor, lambda t, n=n: t.add_(n)) for n, actor in enumerate([a, a, b], start=1)]
    tensor = torch.zeros(50_000)
    assert [set(t.tolist()) for t in run(compiled(fan(*stages)), tensor)] == [{1}, {2}, {3}]
    assert not tensor.any()


def test_a_tensor_that_its_sender_keeps_is_copied(worker, compiled):
    def accumulate(actor, tensor):
        if not actor.seen:
            actor.seen.append(tensor)
        return actor.seen[0].add_(1)

    with InputNode() as inp:
        graph = compiled(worker.use.bind(accumulate, inp))
    results = [run(graph, torch.zeros(50_000)) for _ in range(3)]
    assert [set(tensor.tolist()) for tensor in results] == [{1}, {2}, {3}]


def test_a_tensor_that_its_sender_drops_moves_without_a_copy(workers, compiled):
    graph = compiled(chain(*[(worker, lambda t: t.add_(1)) for worker in workers]))
    before = shared_bytes()
    assert set(run(graph, torch.zeros(1 << 21)).unique().tolist()) == {3}
    assert shared_bytes() - before < 9 << 20


def test_a_received_tensor_can_be_sent_again_and_changed(worker, compiled):
    graph = compiled(chain((worker, lambda t: t.add_(1))))
    first = run(graph, torch.zeros(50_000))
    second = run(graph, first)
    first.zero_()
    assert set(second.tolist()) == {2}


def test_an_array_view_of_a_kept_tensor_does_not_change_later(worker, compiled):
    graph = compiled(chain((worker, lambda value: value)))
    tensor = run(graph, torch.zeros(50_000))
    array = run(graph, tensor.numpy())
    tensor.add_(1)
    assert not array.any()
