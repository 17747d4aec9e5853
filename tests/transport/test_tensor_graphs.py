"""Routing, ordering and set-up of tensor transports, on the CPU."""

import asyncio
import concurrent.futures
import dataclasses
import os
import random
import signal
import time
from unittest import mock

import pytest
import ray
import torch
from ray.dag import InputNode, MultiOutputNode
from ray.exceptions import ActorDiedError, RayChannelError
from ray.experimental.channel import CPUCommunicator, accelerator_context
from ray.experimental.collective import allgather, allreduce
from ray.experimental.util.types import ReduceOp

import ray_asyncdag
from ray_asyncdag._ray.compiled_graph import own
from ray_asyncdag.actor.tensors import in_transit
from ray_asyncdag.compiler.tensor_plan import Location, Receive
from ray_asyncdag.compiler.verify import verify
from tests import transports
from tests.compiler.test_compiler import Unplaced, plan_of
from tests.helpers import HANG_SECONDS, Worker, run
from tests.transports import GLOO, PostalCommunicator, edge

NO_NCCL = {"nccl_problem": "its NCCL is 2.21", "ipc_problem": "cuda-bindings is not installed"}


def planned(locations, transport="auto", device="default", **setting):
    writer, *readers = (Unplaced(f"Actor{i}") for i in range(len(locations)))
    with InputNode() as inp:
        value = ray_asyncdag.with_tensor_transport(writer.bind("make", inp), transport, device)
        dag = MultiOutputNode([reader.bind("read", value) for reader in readers])
    return plan_of(dag, locations=dict(enumerate(locations, start=1)), **setting)


@pytest.mark.parametrize(
    ("locations", "extra", "channel", "reason"),
    [
        ([Location("h", "0"), Location("h", "0")], {}, "CUDA IPC", "share one GPU"),
        ([Location("h", "0"), Location("h", "1")], {}, "NCCL", "different GPUs"),
        ([Location("h", "0"), Location("h", "1")], {"transport": "ipc"}, "CUDA IPC", "asked for"),
        (
            [Location("h"), Location("h")],
            {"transport": "ipc", "uses_gloo": True},
            "gloo",
            "tensor_backend",
        ),
        (
            [Location("h", "0"), Location("h", "0"), Location("h", "1")],
            {},
            "host memory",
            "some do not",
        ),
        (
            [Location("h", "0"), Location("h", "1"), Location("h", "2")],
            {},
            "NCCL",
            "different GPUs",
        ),
        ([Location("h", "0"), Location("far", "1")], {}, "NCCL", "different GPUs"),
        (
            [Location("h", "0")] * 2,
            {"failed_ipc": {("0", "0"): "why"}},
            "host memory",
            "failed: why",
        ),
        ([Location("h", "0"), Location("h")], {}, "host memory", "no GPU"),
        (
            [Location("h", "0"), Location("h", "1", **NO_NCCL)],
            {},
            "host memory",
            "its NCCL is 2.21",
        ),
        (
            [Location("h", "0"), Location("h", "1")],
            {"device": "cpu"},
            "host memory",
            "land on the CPU",
        ),
        (
            [Location("h", "0"), Location("h", "1")],
            {"transport": "shm"},
            "host memory",
            "asked for",
        ),
        ([Location("h", "0"), Location("h", "1")], {"transport": "nccl"}, "NCCL", "asked for"),
    ],
)
def test_the_plan_says_which_channel_and_why(locations, extra, channel, reason):
    (line,) = (line for line in str(planned(locations, **extra)).splitlines() if "because" in line)
    assert f": {channel}, because" in line
    assert reason in line


@pytest.mark.parametrize(
    ("locations", "setting", "words"),
    [
        ([Location("h", "0"), Location("h")], {}, "Actor1 cannot use NCCL: it has no GPU.*gloo"),
        ([Location("h", "0", **NO_NCCL), Location("h", "1")], {}, "its NCCL is 2.21.*torch 2.7"),
        (
            [Location("h", "0"), Location("h", "1")],
            {"may_create_groups": False},
            "no custom communicator",
        ),
    ],
)
def test_nccl_that_cannot_work_is_refused_with_the_remedy(locations, setting, words):
    with pytest.raises(ValueError, match=words):
        planned(locations, "nccl", **setting)


@pytest.mark.parametrize(
    ("locations", "words"),
    [
        ([Location("h", "0"), Location("far", "1")], "different hosts"),
        ([Location("h", "0"), Location("h")], "no GPU"),
        ([Location("h", "0"), Location("h", "1", **NO_NCCL)], "cuda-bindings is not installed"),
    ],
)
def test_ipc_that_cannot_work_is_refused_with_the_remedy(locations, words):
    with pytest.raises(ValueError, match=f'{words}.*transport="auto"'):
        planned(locations, "ipc")


def test_under_install_a_nodes_own_method_takes_ipc(installed):
    with InputNode() as inp:
        dag = Unplaced("B").bind(
            "read", Unplaced("A").bind("make", inp).with_tensor_transport("ipc")
        )
    assert "CUDA IPC was asked for" in str(
        plan_of(dag, locations={1: Location("h", "0"), 2: Location("h", "1")})
    )


def test_many_readers_share_one_broadcast_and_the_verifier_misses_no_reader():
    plan = planned([Location("h", str(gpu)) for gpu in range(4)], "nccl")
    assert [group.processes for group in plan.groups] == [(1, 2, 3, 4)]
    steps = list(plan.steps)
    lost = next(step for step in steps if isinstance(step.action, Receive))
    steps[lost.id] = dataclasses.replace(lost, action=None)
    with pytest.raises(ValueError, match="peers do not join"):
        verify(dataclasses.replace(plan, steps=tuple(steps)))


def mix(label, *tensors):
    total = sum(int(tensor.sum()) for tensor in tensors) % 1000
    if (total + label) % 23 == 0:
        raise KeyError(label)
    return torch.arange(4) + total + label


@pytest.mark.parametrize("seed", range(30))
def test_no_random_graph_deadlocks_on_blocking_gloo(workers, compiled, seed):
    """Each node comes with a function that works out its value by plain evaluation."""
    rng = random.Random(seed)
    with InputNode() as inp:
        nodes, owners, recipes = [inp], [None], []
        for label in range(rng.randint(4, 14)):
            latest = {
                owner: i
                for i, owner in enumerate(owners)
                if owner is not None and len(recipes[i - 1]) == 2
            }
            if len(latest) > 1 and rng.random() < 0.25:
                members = rng.sample(sorted(latest), rng.randint(2, len(latest)))
                sources = [latest[member] for member in members]
                bind, combine = rng.choice([(allreduce.bind, sum), (allgather.bind, torch.cat)])
                new = bind([nodes[i] for i in sources])
                recipes += [(combine, sources, "collective")] * len(members)
            else:
                members, sources = (
                    [rng.randrange(3)],
                    rng.choices(range(len(nodes)), k=rng.randint(1, 3)),
                )
                new = [workers[members[0]].apply.bind(mix, label, *(nodes[i] for i in sources))]
                recipes.append((lambda tensors, label=label: mix(label, *tensors), sources))
            nodes += [n.with_tensor_transport("nccl") if rng.random() < 0.8 else n for n in new]
            owners += members
    outputs = rng.sample(range(1, len(nodes)), 2)
    dag = MultiOutputNode([nodes[i] for i in outputs])
    graph = compiled(dag, tensor_backend="gloo", _overlap_gpu_communication=seed % 3 == 0)
    for number, refs in enumerate([graph.execute(torch.tensor([n])) for n in range(20)]):
        values = [torch.tensor([number])]
        try:
            for function, sources, *_ in recipes:
                values.append(function([values[i] for i in sources]))
        except KeyError:
            with pytest.raises(KeyError):
                ray.get(refs, timeout=HANG_SECONDS)
        else:
            results = ray.get(refs, timeout=HANG_SECONDS)
            assert [r.tolist() for r in results] == [values[i].tolist() for i in outputs]


def test_with_overlap_the_writer_computes_while_its_tensor_waits(workers, compiled, gate):
    a, b, _ = workers
    with InputNode() as inp:
        held = b.apply.bind(gate, inp)
        tensor = a.apply.bind(torch.ones, inp).with_tensor_transport("nccl")
        dag = MultiOutputNode([a.echo.bind(inp), b.apply.bind(lambda _, t: len(t), held, tensor)])
    graph = compiled(
        dag, tensor_backend="gloo", _overlap_gpu_communication=True, independent_outputs=True
    )
    after_send, received = graph.execute(5_000_000)
    assert ray.get(after_send, timeout=HANG_SECONDS) == 5_000_000
    gate.open()
    assert ray.get(received) == 5_000_000


def test_rays_cpu_communicator_gives_collectives_and_shared_memory_edges(workers, compiled):
    a, b, _ = workers
    communicator = CPUCommunicator(2, [b, a])
    with InputNode() as inp:
        parts = [a.apply.bind(torch.ones, inp), b.apply.bind(torch.zeros, inp)]
        total = allreduce.bind(parts, transport=communicator)[0].with_tensor_transport(communicator)
        dag = MultiOutputNode(
            [b.echo.bind(total), allgather.bind(parts, transport=communicator)[0]]
        )
    assert [tensor.tolist() for tensor in run(compiled(dag), 1)] == [[1], [0, 1]]


def test_a_registered_communicator_class_gets_one_group_for_all_edges(
    workers, compiled, monkeypatch
):
    transports.post_office()
    monkeypatch.setattr(accelerator_context, "_global_custom_context", None, raising=False)
    monkeypatch.setattr(own, "registered", None)
    accelerator_context.register_accelerator_context("cpu", PostalCommunicator)
    with InputNode() as node:
        for worker in workers:
            node = worker.apply.bind(lambda t: t + 1, node).with_tensor_transport("nccl")
    graph = compiled(node)
    assert run(graph, torch.zeros(2)).tolist() == [3, 3]
    assert [(str(g.channel), g.processes) for g in graph.plan.groups] == [
        ("the registered communicator class", (1, 2, 3))
    ]


def test_a_communicator_that_does_not_fit_is_refused(workers, compiled):
    dag = MultiOutputNode(edge(GLOO, workers[0], torch.ones, workers[1:], len))
    with pytest.raises(ValueError, match="must include all"):
        compiled(dag, _default_communicator=PostalCommunicator(2, "key", None, workers[:2]))
    with pytest.raises(ValueError, match="it has no GPU"):
        compiled(dag)


def test_a_second_graph_with_transfers_on_an_actor_is_refused(workers, compiled):
    def compile_edge(writer, reader):
        return compiled(edge(GLOO, writer, torch.ones, [reader], len)[0], tensor_backend="gloo")

    a, b, c = workers
    first = compile_edge(a, b)
    with pytest.raises(ValueError, match="already in a live graph"):
        compile_edge(b, c)
    assert run(first, 2) == 2
    first.teardown()
    assert run(compile_edge(b, c), 3) == 3


class DiesInInit(PostalCommunicator):
    def initialize(self, rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        ray.get(transports.post_office().collect.remote("never posted"))


class BreaksInSend(PostalCommunicator):
    def send(self, value, peer_rank):
        raise OSError("the cable was cut")

    def recv(self, *_):
        raise OSError("the cable was cut")


def test_a_death_during_init_fails_the_compile(worker, compiled):
    transports.post_office()
    pair = [worker, Worker.remote()]
    dag = edge(GLOO, pair[0], torch.ones, pair[1:], len)[0]
    with pytest.raises(ActorDiedError):
        compiled(dag, _default_communicator=DiesInInit(2, "key", None, pair))


def test_a_transfer_that_breaks_ends_the_graph_with_its_cause(workers, compiled):
    dag = edge(GLOO, workers[0], torch.ones, workers[1:2], len)[0]
    graph = compiled(dag, _default_communicator=BreaksInSend(2, "key", None, workers[:2]))
    with pytest.raises(RayChannelError, match="the cable was cut"):
        run(graph, 1)


def test_an_async_actors_transfers_have_its_settings_and_need_none_of_its_threads(worker, compiled):
    @ray.remote(num_cpus=0)
    class Busy:
        async def start(self):
            self.mode = torch.inference_mode()
            self.mode.__enter__()
            loop = asyncio.get_running_loop()
            loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
            loop.run_in_executor(None, time.sleep, 3600)

        async def make(self, size):
            return torch.ones(size)

    busy = Busy.remote()
    ray.get(busy.start.remote())
    with InputNode() as inp:
        parts = [busy.make.bind(inp), worker.apply.bind(torch.zeros, inp)]
        dag = MultiOutputNode(allreduce.bind(parts, ReduceOp.AVG))
    assert [t.tolist() for t in run(compiled(dag, tensor_backend="gloo"), 1)] == [[0.5]] * 2


def test_async_actors_and_restarts_work_with_transfers(worker, compiled):
    @ray.remote(num_cpus=0, max_restarts=1)
    class Maker:
        async def apply(self, function, size):
            return function(size) if size else os.kill(os.getpid(), signal.SIGKILL)

    dag = edge(GLOO, Maker.remote(), torch.ones, [worker], len)[0]
    graph = compiled(dag, tensor_backend="gloo", restart=True)
    assert run(graph, 1) == 1
    with pytest.raises(ActorDiedError):
        run(graph, 0)
    assert run(graph, 2) == 2


@pytest.mark.parametrize("seed", range(4))
def test_plain_calls_at_random_moments_never_reach_tensors_in_transit(workers, compiled, seed):
    def publish(actor, _):
        # Every call that meets a transfer then takes a snapshot, which is otherwise rare.
        for entry in list(in_transit.edges):
            entry().must_copy = False
        return actor.step, actor.seen

    def train(actor):
        actor.step += 1
        for weights in actor.seen:
            weights.add_(1)

    def start(actor):
        actor.step, actor.seen = 0, [torch.zeros(size) for size in (1, 2, 3, 4, 300_000)]
        actor.impatience = mock.patch.object(in_transit, "_PATIENCE_SECONDS", -1)
        actor.impatience.start()

    def is_whole(_, value):
        return all(tensor.eq(value[0]).all() for tensor in value[1])

    rng, learner, readers = random.Random(seed), workers[0], workers[1 : 2 + seed % 2]
    ray.get(learner.use.remote(start))
    with InputNode() as inp:
        weights = learner.use.bind(publish, inp).with_tensor_transport("nccl")
        reads = [r.apply.bind(is_whole, r.apply.bind(time.sleep, inp), weights) for r in readers]
    graph, refs = compiled(MultiOutputNode(reads), tensor_backend="gloo"), []
    for _ in range(60):
        refs += graph.execute(rng.choice([0, 0.003]))
        time.sleep(rng.random() * 0.002)
        ray.get(learner.use.remote(train), timeout=HANG_SECONDS)
    ray.get(learner.use.remote(lambda actor: actor.impatience.stop()))
    assert all(ray.get(refs, timeout=HANG_SECONDS))


def test_a_tensor_with_attributes_takes_the_tensor_transport(workers, compiled):
    def mark(rows):
        tensor = torch.ones(rows, 8)
        vars(tensor).update(_dynamo_weak_dynamic_indices={0})
        return tensor

    with InputNode() as inp:
        marked = workers[0].apply.bind(mark, inp).with_tensor_transport("nccl", _direct_return=True)
        dag = workers[1].apply.bind(lambda tensor: (tensor.sum().item(), vars(tensor)), marked)
    graph = compiled(dag, tensor_backend="gloo")
    assert run(graph, 50_000) == (400_000, {"_dynamo_weak_dynamic_indices": {0}})
    assert graph.live.session.memory.committed_bytes < 100_000
