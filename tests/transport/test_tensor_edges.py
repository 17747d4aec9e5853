"""One conformance suite for every transport. Those that need a GPU are skipped without one."""

import collections
import dataclasses
import functools
import itertools
import os
import signal
import time

import numpy as np
import pytest
import ray
import torch
from ray.exceptions import ActorDiedError, RayChannelError
from ray.experimental.collective import allgather, allreduce, reducescatter

from ray_asyncdag import InputNode, MultiOutputNode, ReduceOp
from tests import cuda_stand_in, transports
from tests.helpers import HANG_SECONDS, Worker, eventually, run
from tests.transports import edge, reduced

pytestmark = pytest.mark.slow

on_all = pytest.mark.parametrize("kind", transports.ALL)
with_collectives = pytest.mark.parametrize("kind", transports.WITH_COLLECTIVES)


def occupy_gpu(cycles):
    torch.cuda._sleep(cycles)  # noqa: SLF001


@pytest.fixture(scope="module")
def actors_by_device(cluster):
    transports.post_office()
    actors = {}
    yield actors
    for actor in itertools.chain(*actors.values()):
        ray.kill(actor)


@pytest.fixture
def ranks(kind, actors_by_device, workers):
    if kind.device == "cpu" and not kind.uses_stand_ins:
        return workers
    if kind.device not in actors_by_device:
        actors_by_device[kind.device] = kind.actors()
    ray.get([actor.reset.remote() for actor in actors_by_device[kind.device]])
    return actors_by_device[kind.device]


@pytest.fixture
def build(kind, ranks, compiled):
    def build_graph(outputs, actors=None):
        graph = compiled(MultiOutputNode(outputs), **kind.options(actors or ranks))
        assert kind.channel in {str(route.channel) for route in graph.plan.routes}
        return graph

    return build_graph


def samples(seed, device):
    """Made on a stream that is still busy, so that a missing wait shows."""
    if device == "cuda":
        occupy_gpu(5_000_000)
    base = (torch.arange((seed + 1) * 24, device=device) % 50 + seed).reshape(-1, 3, 4)
    dtypes = (
        torch.bfloat16,
        torch.bool,
        torch.int16,
        torch.cfloat,
        torch.float8_e4m3fn,
        torch.float8_e5m2fnuz,
        torch.double,
    )
    large = torch.arange(400_000 + seed, device=device, dtype=torch.float32)
    awkward = (
        base.permute(2, 0, 1),
        base[:, 1],
        base[:0],
        base.sum(),
        (base * 1j).conj(),
        large[::2],
    )
    return [*(base.to(dtype) for dtype in dtypes), *awkward, large]


def fingerprint(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).reshape(-1)
    data = dense.view(torch.uint8).numpy().tobytes() if dense.numel() else b""
    return str(tensor.dtype), tuple(tensor.shape), data


@on_all
@pytest.mark.parametrize("readers", [1, 2])
def test_tensors_of_any_form_anywhere_in_a_value(kind, ranks, build, readers):
    def make(seed):
        tensors = samples(seed, kind.device)
        return collections.OrderedDict(
            all=tensors, again=tensors[0], array=np.arange(900), seed=seed
        )

    def read(value):
        assert value["again"] is value["all"][0]
        assert {tensor.device.type for tensor in value["all"]} == {kind.device}
        return value["seed"], int(value["array"][-1]), [*map(fingerprint, value["all"])]

    used = ranks[: 1 + readers]
    graph = build(edge(kind, used[0], make, used[1:], read), used)
    for seed, outputs in enumerate(graph.map(range(6))):
        assert outputs == [(seed, 899, [*map(fingerprint, samples(seed, "cpu"))])] * readers


@on_all
def test_objects_that_read_their_tensors_as_they_are_rebuilt(kind, ranks, build):
    @dataclasses.dataclass
    class Hidden:
        tensors: dict

    class Summed:
        def __init__(self, tensor):
            self.tensor, self.total = tensor, int(tensor.sum())

        def __reduce__(self):
            return Summed, (self.tensor,)

    def make(depth):
        tensor = torch.full((500,), 2.0, device=kind.device)
        value = [Hidden({"t": tensor}), Summed(tensor), torch.nn.Parameter(tensor), [ray.put(7)]]
        return functools.reduce(lambda inner, _: (inner,), range(depth), value)

    def read(value):
        while isinstance(value, tuple):
            (value,) = value
        hidden, summed, parameter, (ref,) = value
        assert hidden.tensors["t"] is summed.tensor
        return summed.total, type(parameter).__name__, extremes(parameter), ray.get(ref)

    graph = build(edge(kind, ranks[0], make, ranks[1:2], read), ranks[:2])
    # The native codec leaves the deeper one to pickle.
    assert list(graph.map([0, 200, 0])) == [[(1000, "Parameter", (2, 2), 7)]] * 3


@on_all
def test_two_methods_of_a_reader_each_get_their_own_value(kind, ranks, build):
    def make(size):
        return [torch.zeros(size, device=kind.device)]

    def spoil(value, same):
        assert value is same
        return value.pop().add_(1).tolist()

    with InputNode() as inp:
        value = kind.mark(ranks[0].apply.bind(make, inp))
        graph = build([ranks[1].apply.bind(spoil, value, value) for _ in range(3)], ranks[:2])
    assert run(graph, 2) == [[1, 1]] * 3


@on_all
def test_bare_tensors_and_values_without_any(kind, ranks, build):
    def make(index):
        return samples(1, kind.device)[index] if isinstance(index, int) else index

    def read(value):
        return fingerprint(value) if isinstance(value, torch.Tensor) else value

    graph = build(edge(kind, ranks[0], make, ranks[1:2], read), ranks[:2])
    for index, tensor in enumerate(samples(1, "cpu")):
        assert run(graph, index) == [fingerprint(tensor)]
    assert run(graph, "no tensor") == ["no tensor"]


@on_all
def test_a_tensor_larger_than_any_staging_buffer(kind, ranks, build):
    count = 20_000_000 if kind.channel != "the given communicator" else 1_000_000

    def make(step):
        return torch.arange(count, device=kind.device, dtype=torch.int32) * step

    graph = build(edge(kind, ranks[0], make, ranks[1:2], lambda t: int(t.sum())), ranks[:2])
    assert list(graph.map([1, 2])) == [[step * count * (count - 1) // 2] for step in (1, 2)]


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@on_all
def test_a_failure_at_either_end_leaves_later_executions_right(kind, ranks, build):
    def make(number):
        tensor = torch.full((1000,), number, device=kind.device)
        extra = {1: lambda: 1 / 0, 2: lambda: (n for n in "unpicklable"), 3: Unloadable}
        return tensor, extra.get(number, int)()

    def read(value):
        return 100 // (int(value[0][0]) - 4)

    graph = build(edge(kind, ranks[0], make, ranks[1:], read))
    refs = [graph.execute(number) for number in range(7)]
    for number, error in {
        1: ZeroDivisionError,
        2: TypeError,
        3: ValueError,
        4: ZeroDivisionError,
    }.items():
        with pytest.raises(error):
            ray.get(refs[number], timeout=HANG_SECONDS)
    assert [ray.get(refs[number]) for number in (0, 5, 6)] == [[-25] * 2, [100] * 2, [50] * 2]


@on_all
def test_the_writers_next_steps_cannot_change_weights_in_transit(kind, ranks, build):
    def publish(learner, _):
        learner.seen[:] = learner.seen or [
            torch.zeros(n, device=kind.device) for n in (9, 9, 9, 9, 600_000)
        ]
        return learner.seen

    def train(learner, _=None):
        for weights in learner.seen:
            weights.add_(1)

    def slow_read(weights):
        time.sleep(0.005)
        return {value for tensor in weights for value in tensor.unique().tolist()}

    learner, *readers = ranks
    with InputNode() as inp:
        weights = kind.mark(learner.use.bind(publish, inp))
        learner.use.bind(train, inp)
        graph = build([reader.apply.bind(slow_read, weights) for reader in readers])
    assert list(graph.map(range(8))) == [[{step}, {step}] for step in range(8)]
    for _ in range(30):
        learner.use.remote(train)
    assert all(len(seen[0]) == 1 and seen[0] == seen[1] for seen in graph.map(range(8)))


def keep_weights(actor, count, device):
    actor.seen[:] = [torch.zeros(count, device=device).add_(0)]


def train_once(actor, _=None):
    actor.seen[0].add_(1)


def extremes(tensor):
    return tensor.min().item(), tensor.max().item()


@on_all
def test_a_reader_may_call_the_writer_whose_tensor_waits_for_it(kind, ranks, build):
    def call_writer(_):
        time.sleep(0.1)
        ray.get(writer.use.remote(train_once))
        # This needs the writer's stream, which a send that waited there would hold up.
        ray.get(writer.use.remote(lambda actor: extremes(actor.seen[0])), timeout=HANG_SECONDS)

    writer, reader, _ = ranks
    count = 20_000_000 if kind.channel != "the given communicator" else 1000
    ray.get(writer.use.remote(keep_weights, count, kind.device))
    with InputNode() as inp:
        weights = writer.use.bind(lambda actor, _: actor.seen[0], inp)
        kind.mark(weights)
        called = reader.apply.bind(call_writer, inp)
        graph = build([reader.apply.bind(lambda _, t: extremes(t), called, weights)], ranks[:2])
    assert [run(graph, None) for _ in range(3)] == [[(step, step)] for step in range(3)]


@on_all
@pytest.mark.parametrize("late", [0, 1])
@pytest.mark.parametrize("intruder", ["plain call", "__ray_call__", "other graph"])
def test_a_swap_keeps_what_was_returned_while_it_waits(
    kind, ranks, build, compiled, gate, tmp_path, late, intruder
):
    def publish(actor, rank, _):
        (tmp_path / str(rank)).touch()
        return gate(actor.seen[0]) if rank == late else actor.seen[0]

    pair, early = ranks[:2], ranks[1 - late]
    ray.get([actor.use.remote(keep_weights, 1000, kind.device) for actor in pair])
    with InputNode() as inp:
        other = compiled(early.use.bind(train_once, inp))
    with InputNode() as inp:
        sent = [actor.use.bind(publish, rank, inp) for rank, actor in enumerate(pair)]
        swapped = [kind.mark(node) for node in reversed(sent)]
        graph = build([a.apply.bind(extremes, t) for a, t in zip(pair, swapped, strict=True)], pair)
    refs = graph.execute(None)
    eventually((tmp_path / str(1 - late)).exists)
    if intruder == "other graph":
        training = other.execute(None)
    elif intruder == "plain call":
        training = early.use.remote(train_once)
    else:
        # This is not held back until the method has returned.
        time.sleep(0.1)
        training = early.__ray_call__.remote(fn=train_once)
    time.sleep(0.1)
    gate.open()
    assert ray.get(refs, timeout=HANG_SECONDS) == [(0, 0), (0, 0)]
    ray.get(training, timeout=HANG_SECONDS)
    assert ray.get(early.use.remote(lambda actor: extremes(actor.seen[0]))) == (1, 1)


@on_all
def test_the_driver_and_the_writer_may_read_the_same_value(kind, ranks, build):
    a, b, _ = ranks
    with InputNode() as inp:
        given = kind.mark(inp, "cuda" if kind.device == "cuda" else "default")
        value = kind.mark(a.apply.bind(lambda t: t * 2, given))
        graph = build(
            [value, a.apply.bind(torch.sum, value), b.apply.bind(torch.max, value)], [a, b]
        )
    doubled, total, largest = run(graph, torch.arange(100_000.0, dtype=torch.float64))
    assert doubled.device.type == kind.device
    assert (doubled[3].item(), total.item(), largest.item()) == (6, 99_999 * 100_000, 199_998)


@with_collectives
def test_static_shape_and_direct_return_are_enforced(kind, ranks, build):
    def make(size):
        return torch.ones(size, device=kind.device) if size else "not a tensor"

    outputs = edge(kind, ranks[0], make, ranks[1:2], len, _static_shape=True, _direct_return=True)
    graph = build(outputs, ranks[:2])
    assert run(graph, 3) == [3]
    for size, words in [(4, "_static_shape"), (0, "_direct_return")]:
        with pytest.raises(ValueError, match=words):
            run(graph, size)
    assert run(graph, 3) == [3]


def part(rank, dtype, device="cpu"):
    return ((torch.arange(12, device=device) * (rank + 1)) % 4).reshape(2, 6).T.to(dtype)


@with_collectives
def test_every_collective_with_every_op(kind, ranks, build):
    with InputNode() as inp:
        parts = [a.apply.bind(part, rank, inp, kind.device) for rank, a in enumerate(ranks)]
        outputs = [node for op in ReduceOp for node in allreduce.bind(parts, op)]
        outputs += [node for op in ReduceOp for node in reducescatter.bind(parts, op)]
        graph = build([*outputs, *allgather.bind(parts), *parts])
    for dtype in (torch.float32, torch.int64, torch.bfloat16, torch.uint8):
        inputs = [part(rank, dtype) for rank in range(3)]
        totals = [reduced(inputs, op.name) for op in ReduceOp]
        expected = [total for total in totals for _ in ranks]
        expected += [chunk for total in totals for chunk in total.chunk(3)]
        expected += [*[torch.cat(inputs)] * 3, *inputs]
        torch.testing.assert_close([result.cpu() for result in run(graph, dtype)], expected)


@with_collectives
def test_allreduce_of_lists_scalars_bools_and_nothing(kind, ranks, build):
    with InputNode() as inp:
        lists = [[a.apply.bind(lambda t: t.to(kind.device), inp[i]) for a in ranks] for i in (0, 1)]
        graph = build([*allreduce.bind(lists)[2], allreduce.bind(lists[0])[1]])
    for first, second in [
        (torch.tensor(2.0), torch.ones(2, 3)),
        (torch.tensor([True, False]), torch.tensor([False])),
        (torch.tensor([1 + 2j]), torch.tensor([3j])),
        (torch.empty(0, 3), torch.empty(0)),
    ]:
        expected = [reduced([tensor] * 3, "SUM") for tensor in (first, second, first)]
        torch.testing.assert_close([result.cpu() for result in run(graph, first, second)], expected)


@with_collectives
def test_one_bad_rank_fails_that_execution_on_all_ranks(kind, ranks, build):
    def make(rank, fault):
        tensor = torch.full((3,), 7.0, device=kind.device)
        faults = {
            "raises": lambda: {}["key"],
            "shape": lambda: tensor.repeat(2),
            "dtype": tensor.double,
            "type": tensor.tolist,
            "int16": tensor.short,
            "indivisible": lambda: tensor[:2],
        }
        return faults[fault]() if fault and rank == 1 else tensor

    with InputNode() as inp:
        parts = reducescatter.bind([a.apply.bind(make, rank, inp) for rank, a in enumerate(ranks)])
        graph = build(
            [
                a.use.bind(lambda actor, t: actor.seen.append(t.item()), p)
                for a, p in zip(ranks, parts, strict=True)
            ]
        )
    faults = ["raises", "shape", "dtype", "type", "int16", "indivisible"]
    for fault in faults:
        with pytest.raises(KeyError if fault == "raises" else ValueError):
            run(graph, fault)
        run(graph, None)
    assert ray.get([actor.history.remote() for actor in ranks]) == [[21] * len(faults)] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [p for p in transports.ALL if p.id in ("nccl", "ipc", "staging")])
def test_cupy_arrays_stay_cupy_arrays(kind, ranks, build):
    import cupy

    def read(value):
        return type(value[0]).__module__, value[0].tolist()

    graph = build(
        edge(kind, ranks[0], lambda n: [cupy.arange(n)[::-1]], ranks[1:2], read), ranks[:2]
    )
    assert run(graph, 3) == [("cupy", [2, 1, 0])]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [p for p in transports.ALL if p.id == "staging"])
def test_an_input_may_go_to_the_gpu_without_blocking(kind, ranks, build):
    def upload(actor, tensor):
        occupy_gpu(20_000_000)
        actor.seen.append(tensor.to("cuda", non_blocking=True))
        # The first result pins the block that later inputs use.
        return actor.seen[0] if len(actor.seen) < 4 else None

    with InputNode() as inp:
        graph = build([ranks[0].use.bind(upload, inp).with_tensor_transport("shm", "cpu")])
    for number in range(12):
        run(graph, torch.full((100_000,), number))
    seen = ray.get(ranks[0].use.remote(lambda actor: [*map(extremes, actor.seen)]))
    assert seen == [(number, number) for number in range(12)]


can_block = pytest.mark.parametrize(
    "kind",
    [
        p
        for p in transports.ALL
        if p.id.removeprefix("stand-in-") in ("gloo", "gloo-overlap", "nccl", "ipc")
    ],
)


def held_up_transfer(kind, writer, reader, gate):
    """The writer is in a transfer that the reader, held at the gate, has not reached."""
    with InputNode() as inp:
        held = reader.apply.bind(gate, inp)
        tensor = writer.apply.bind(lambda n: torch.ones(n, device=kind.device), inp)
        kind.mark(tensor)
        return [reader.use.bind(lambda actor, _, t: actor.seen.append(int(t.sum())), held, tensor)]


@pytest.mark.fault
@can_block
def test_teardown_frees_a_writer_that_is_in_a_transfer(kind, ranks, build, gate, dag_context):
    a, b, c = ranks
    graph = build(held_up_transfer(kind, a, b, gate), [a, b])
    graph.submit(30_000_000)
    gate.until_entered()
    time.sleep(0.3)
    dag_context.teardown_timeout = 5 if kind.device == "cuda" else 1
    graph.teardown()
    outputs = edge(kind, a, lambda n: torch.ones(n, device=kind.device), [c], len)
    assert run(build(outputs, [a, c]), 5) == [5]


@pytest.mark.fault
@can_block
@pytest.mark.parametrize("victim", ["writer", "reader"])
def test_a_death_during_a_transfer_is_an_error_not_half_a_tensor(kind, ranks, build, gate, victim):
    survivor, doomed = ranks[0], kind.actors(first_rank=3, count=1)[0]
    writer, reader = (doomed, survivor) if victim == "writer" else (survivor, doomed)
    pid = ray.get(doomed.pid.remote())
    graph = build(held_up_transfer(kind, writer, reader, gate), [writer, reader])
    refs = graph.execute(30_000_000)
    gate.until_entered()
    time.sleep(0.3)
    os.kill(pid, signal.SIGKILL)
    gate.open()
    with pytest.raises(ActorDiedError):
        ray.get(refs, timeout=HANG_SECONDS)
    with pytest.raises(RayChannelError):
        graph.execute(1)
    graph.teardown()
    # NCCL does not hold a method back until its tensor has come. Only its result is withheld.
    assert kind.channel == "NCCL" or ray.get(survivor.history.remote()) == []
    outputs = edge(kind, survivor, lambda n: torch.ones(n, device=kind.device), ranks[1:2], len)
    assert run(build(outputs, ranks[:2]), 5) == [5]


@pytest.mark.fault
@pytest.mark.parametrize("kind", [p for p in transports.ALL if p.id.endswith(("nccl", "ipc"))])
@pytest.mark.parametrize("fault", ["death", "GPU fault"])
def test_a_stream_that_waits_for_a_lost_writer_is_freed(kind, ranks, build, fault):
    """The reader is in two groups, and the transfer that is stuck is not in the first."""

    def make(is_last):
        tensor = torch.ones(1000, device=kind.device)
        if kind.uses_stand_ins:
            cuda_stand_in.variable("cuda_has_faulted").value = is_last and fault != "death"
            cuda_stand_in.variable("cuda_stalls_next_kernel_for").value = 5000 * is_last
            return tensor
        occupy_gpu(2_000_000_000 if is_last else 1)
        return tensor[torch.arange(1000, device="cuda") + 1000 * (is_last and fault != "death")]

    healthy, reader, doomed = ranks[0], ranks[1], kind.actors(first_rank=3, count=1)[0]
    pid = ray.get(doomed.pid.remote())
    with InputNode() as inp:
        first = healthy.apply.bind(lambda _: torch.ones(9, device=kind.device), inp)
        edges = [kind.mark(node) for node in (first, doomed.apply.bind(make, inp))]
        graph = build([reader.apply.bind(lambda *t: int(torch.cat(t).sum()), *edges)])
    assert run(graph, False) == [1009]
    refs = graph.execute(True)
    if fault == "death":
        time.sleep(0.3)
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(ActorDiedError if fault == "death" else RayChannelError):
        ray.get(refs, timeout=HANG_SECONDS)
    graph.teardown()
    ray.kill(doomed)
    outputs = edge(kind, healthy, lambda n: torch.ones(n, device=kind.device), [reader], extremes)
    assert run(build(outputs), 5) == [(1, 1)]


@pytest.mark.parametrize("kind", [p for p in transports.ALL if "nccl" in p.id or "ipc" in p.id])
def test_a_reader_takes_plain_calls_while_its_writer_waits_for_another(kind, ranks, build):
    """The writer sends to `slow` first, which meanwhile needs the stream of `waiting`."""
    writer, slow, waiting = ranks

    def ones(size):
        return torch.ones(size, device=kind.device)

    def call_waiting(_):
        time.sleep(0.2)
        ray.get(waiting.apply.remote(lambda: extremes(ones(1))), timeout=HANG_SECONDS)

    with InputNode() as inp:
        both = writer.apply.options(num_returns=2).bind(lambda n: (ones(n), ones(n)), inp)
        called = slow.apply.bind(call_waiting, inp)
        first = slow.apply.bind(lambda _, t: extremes(t), called, kind.mark(both[0]))
        graph = build([first, waiting.apply.bind(extremes, kind.mark(both[1]))])
    assert run(graph, 3) == [(1, 1)] * 2


@pytest.mark.gpu
def test_auto_takes_ipc_or_nccl_by_whether_the_gpu_is_shared(compiled):
    pair = [Worker.options(num_gpus=0.05).remote() for _ in range(2)]
    gpus = {str(ray.get(actor.apply.remote(ray.get_gpu_ids))) for actor in pair}
    auto = transports.Kind("CUDA IPC" if len(gpus) == 1 else "NCCL", "auto")
    graph = compiled(
        edge(auto, pair[0], lambda n: torch.ones(n, device="cuda"), pair[1:], extremes)[0]
    )
    assert (str(graph.plan.routes[0].channel), run(graph, 3)) == (auto.channel, (1, 1))
    for actor in pair:
        ray.kill(actor)
