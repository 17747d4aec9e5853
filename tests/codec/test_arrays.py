"""Arrays and tensors: shared without copies, and never changed behind a holder's back."""

import decimal
import functools
import gc
import multiprocessing
import os

import numpy as np
import pytest
import ray
import torch
from ray.dag import InputNode, MultiOutputNode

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
    eventually(lambda: graph.live.session.memory.leased_bytes == 0)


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
    eventually(lambda: graph.live.session.memory.leased_bytes < 200_000)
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


SIZES = [1, 100, 5000, 20_000, 300_000, 3 << 20]
# torch only warns that the array is read-only.
writes_anyway = pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")


def spoil(value):
    (value if torch.is_tensor(value) else torch.from_numpy(value)).add_(1)
    return int(value.max())


def kinds_of_ones(graph, size):
    lent = graph.empty(size, np.uint8)
    lent[:] = 1
    return np.ones(size, np.uint8), torch.ones(size, dtype=torch.uint8), lent


@writes_anyway
@pytest.mark.parametrize("size", SIZES)
def test_no_readers_write_reaches_another_reader_or_the_sender(workers, compiled, size):
    a, b, _ = workers
    with InputNode() as inp:
        first = a.apply.bind(spoil, inp)
        after = b.apply.bind(lambda value, _: spoil(value), inp, first)
        graph = compiled(MultiOutputNode([first, a.apply.bind(spoil, inp), after, inp]))
    for value in kinds_of_ones(graph, size) * 3:
        *spoiled, passed = run(graph, value)
        assert (spoiled, int(passed.max()), int(value.max())) == ([2, 2, 2], 1, 1)
    assert bytes([1])[0] == 1


@writes_anyway
@pytest.mark.parametrize("size", SIZES)
def test_a_second_get_shows_no_write_to_the_first(worker, compiled, size):
    graph = compiled(chain(worker))
    for value in kinds_of_ones(graph, size):
        ref = graph.execute(value)
        kept = ray.get(ref)
        assert [spoil(kept), spoil(ray.get(ref)), spoil(ray.get(ref))] == [2, 2, 2]
        assert int(run(graph, kept).max()) == 2


@writes_anyway
@pytest.mark.parametrize("size", SIZES)
def test_a_write_to_an_input_that_was_passed_on_and_kept_stays_there(worker, compiled, size):
    def keep(actor, value):
        actor.seen = [value]
        return value

    with InputNode() as inp:
        graph = compiled(worker.use.bind(keep, inp))
    for value in kinds_of_ones(graph, size):
        result = run(graph, value)
        assert ray.get(worker.use.remote(lambda actor: spoil(actor.seen[0]))) == 2
        assert int(result.max()) == 1


def write_on_both_sides_of_a_fork(value):
    """What the child and the parent then see of their own, after each has added one."""
    array = torch.from_numpy(np.asarray(value)).numpy()
    has_written, tell = os.pipe()
    if (child := os.fork()) == 0:
        os.read(has_written, 1)
        array += 1
        os._exit(int(array.max()))
    array += 1
    os.write(tell, b".")
    seen = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), int(array.max())
    os.close(has_written), os.close(tell)
    return seen


@writes_anyway
@pytest.mark.parametrize("size", [100, 300_000, 3 << 20])
def test_a_fork_gives_each_side_its_own(worker, compiled, size):
    on_actor, echo = (
        compiled(chain((worker, write_on_both_sides_of_a_fork))),
        compiled(chain(worker)),
    )
    values = kinds_of_ones(echo, size)
    for value in values:
        assert run(on_actor, value) == (2, 2)
        assert write_on_both_sides_of_a_fork(run(echo, value)) == (2, 2)
    kept = run(echo, values[1])
    echo.teardown()
    assert write_on_both_sides_of_a_fork(kept) == (2, 2)


@pytest.mark.parametrize("side", [8, 200, 1500])
def test_an_array_is_writable_exactly_if_a_plain_call_makes_it_so(workers, compiled, side):
    def edit(array):
        if array.flags.writeable:
            array[...] = 0
        return array.flags.writeable

    image = np.ones((side, side, 3), np.uint8)
    graph = compiled(fan((workers[0], edit), (workers[1], lambda array: int(array.min()))))
    for array in (image, image.T, image[1:-1, 1:-1], image[..., ::-1], image[::2]):
        assert run(graph, array) == [ray.get(workers[2].apply.remote(edit, array)), 1]


def test_a_tensor_whose_data_is_replaced_during_the_send_arrives_whole(worker, compiled):
    graph = compiled(chain((worker, lambda value: bool((value[0] == 1).all()))))
    tensor = torch.ones(10_000_000)

    assert run(graph, [tensor, _Replaces(tensor)])


class _Replaces:
    """Does what another thread could, after the tensor was met and before it is copied."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        self.tensor.data = torch.zeros(1)
        return int, ()


@pytest.mark.parametrize("depth", [0, 200])
def test_a_tensor_keeps_its_attributes_and_its_fast_path(worker, compiled, depth):
    tensor = torch.ones(50_000)
    tensor.marks, tensor.itself = {0}, tensor
    value = functools.reduce(lambda inner, _: [inner], range(depth), tensor)
    result = functools.reduce(
        lambda outer, _: outer[0], range(depth), run(compiled(chain(worker)), value)
    )
    assert (result.marks, result.itself is result) == ({0}, True)
    assert not result.untyped_storage().resizable()


def test_more_views_than_a_process_may_map_become_copies(worker, compiled):
    graph = compiled(chain((worker, lambda i: np.full(2100, i))))
    held = list(graph.map(range(5000)))
    assert all(array[0] == array[-1] == i for i, array in enumerate(held))
    assert len(graph_mappings()) < 4500
