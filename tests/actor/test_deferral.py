"""Deferred results, and the calling habits of vLLM's old executor for Compiled Graph."""

import asyncio
import concurrent.futures
import contextvars
import threading
from collections import deque

import numpy as np
import pytest
import ray
import torch
from ray.dag import InputNode, MultiOutputNode
from ray.exceptions import ActorDiedError, RayChannelError

from ray_asyncdag import defer
from tests.helpers import HANG_SECONDS, Worker, chain, eventually, refuse_odd, run


def as_future(work):
    future = concurrent.futures.Future()

    def settle():
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=settle).start()
    return future


def as_coroutine(work):
    return defer(asyncio.to_thread(work))


every_way = pytest.mark.parametrize("later", [defer, as_future, as_coroutine])


@every_way
def test_the_actor_goes_on_and_results_follow_in_order(workers, compiled, gate, later):
    def begin(actor, number):
        actor.seen[:] = [number]
        # An ordinary result waits its turn, as it was when it was returned.
        return (
            actor.seen
            if number % 4 == 2
            else later(lambda: [gate(number) if number == 0 else refuse_odd(number)])
        )

    a, b, _ = workers
    with InputNode() as inp:
        graph = compiled(b.record.bind(a.use.bind(begin, inp)))
    refs = [graph.execute(number) for number in range(9)]
    eventually(lambda: ray.get(a.history.remote()) == [8])
    assert ray.get(b.history.remote()) == []
    gate.open()
    for ref in refs[1::2]:
        with pytest.raises(KeyError):
            ray.get(ref)
    assert ray.get(refs[::2]) == ray.get(b.history.remote()) == [([n],) for n in range(0, 9, 2)]


@every_way
def test_a_step_on_the_same_actor_gets_the_finished_value(worker, compiled, later):
    graph = compiled(chain((worker, lambda n: later(lambda: refuse_odd(n))), (worker, str)))
    with pytest.raises(KeyError):
        run(graph, 1)
    assert list(graph.map([2, 4])) == ["2", "4"]


def test_a_plain_call_may_settle_the_future_that_a_step_waits_for(worker, compiled):
    with InputNode() as inp:
        promised = worker.use.bind(
            lambda a, _: a.seen.append(concurrent.futures.Future()) or a.seen[-1], inp
        )
        graph = compiled(worker.echo.bind(promised))
    for settle in (lambda future: future.cancel(), lambda future: future.set_result(5)):
        ref = graph.execute(0)
        eventually(lambda: ray.get(worker.use.remote(lambda a: len(a.seen))))
        ray.get(worker.use.remote(lambda a, settle=settle: settle(a.seen.pop())))
    assert ray.get(ref, timeout=HANG_SECONDS) == 5


def test_several_returns_and_transfers_take_deferred_values(workers, compiled):
    a, b, _ = workers
    with InputNode() as inp:
        tensor, size = a.apply.options(num_returns=2).bind(
            lambda n: defer(lambda: (torch.ones(n), n)), inp
        )
        dag = MultiOutputNode([b.apply.bind(len, tensor.with_tensor_transport("nccl")), size])
    assert list(compiled(dag, tensor_backend="gloo").map([1, 2, 3])) == [[1, 1], [2, 2], [3, 3]]


def test_deferred_work_sees_the_methods_context_and_an_async_actors_loop(cluster, compiled):
    @ray.remote(num_cpus=0)
    class Later:
        async def begin(self, as_function):
            label = contextvars.ContextVar("label")
            label.set("mine")
            loop = asyncio.get_running_loop()

            async def finish():
                return label.get() if asyncio.get_running_loop() is loop else "another loop"

            return defer(label.get if as_function else finish())

    with InputNode() as inp:
        assert list(compiled(Later.remote().begin.bind(inp)).map([True, False])) == ["mine"] * 2


def test_misuse_is_explained(worker, compiled):
    with pytest.raises(TypeError, match="lambda"):
        defer(5)
    with pytest.raises(TypeError, match="whole result"):
        run(compiled(chain((worker, lambda _: [defer(int)]))), 0)


def test_teardown_abandons_a_future_that_never_settles_and_ends_its_thread(worker, compiled):
    def finishers():
        return [thread.name for thread in threading.enumerate() if "finisher" in thread.name]

    graph = compiled(chain((worker, lambda n: defer(int) if n else concurrent.futures.Future())))
    future, _ = graph.submit(0), graph.submit(1)
    eventually(lambda: ray.get(worker.apply.remote(finishers)))
    graph.teardown()
    assert isinstance(future.exception(), RayChannelError)
    eventually(lambda: not ray.get(worker.apply.remote(finishers)))


def execute_model(worker, rank, is_last, message):
    step, mask, *activations = message
    worker.seen.append((step, threading.get_ident()))
    hidden = sum(activations, torch.full((5000,), float(rank)))
    return (
        defer(lambda: np.full(2000, step + hidden[0].item() + mask.sum()))
        if is_last
        else (step, mask, hidden)
    )


def test_vllms_graph_and_habits(workers, installed, monkeypatch):
    monkeypatch.setenv("RAY_CGRAPH_get_timeout", "300")
    stages = [workers[:2], [workers[2], doomed := Worker.remote()]]
    with InputNode() as inp:
        outputs = [inp, inp]
        for is_last, ranks in enumerate(stages):
            outputs = [
                w.use.bind(execute_model, r + 1, is_last, outputs[r]) for r, w in enumerate(ranks)
            ]
            if not is_last:
                outputs = [node.with_tensor_transport(transport="auto") for node in outputs]
    graph = MultiOutputNode(outputs).experimental_compile(
        enable_asyncio=False, _overlap_gpu_communication=False
    )

    in_flight, kept = deque(), []
    for step in range(200):
        mask = np.zeros(6 << 20 if step == 50 else 8, "i4")
        in_flight.append(graph.execute((step, mask))[0])
        if len(in_flight) > len(stages):
            kept.append(
                in_flight.popleft().get() if step % 2 else ray.get(in_flight.popleft(), timeout=60)
            )
        if step % 40 == 0:
            assert ray.get(doomed.echo.remote(step)) == step
    kept += ray.get(list(in_flight))
    assert [set(array) for array in kept] == [{step + 2} for step in range(200)]
    for history in ray.get([actor.history.remote() for ranks in stages for actor in ranks]):
        assert history == [(step, history[0][1]) for step in range(200)]

    ray.kill(doomed)
    with pytest.raises(ActorDiedError):
        while True:
            graph.execute((0, mask))[0].get()
    graph.teardown()
