"""The asyncio interface. Each test runs on asyncio's own loop and on uvloop."""

import asyncio
import concurrent.futures
import contextvars
import functools
import os
import time

import numpy as np
import pytest
import uvloop
from ray.dag import InputNode
from ray.exceptions import RayCgraphCapacityExceeded, RayChannelError, RayTaskError
from ray.experimental import compiled_dag_ref

import ray_asyncdag
from tests.helpers import HANG_SECONDS, chain, eventually, fan, refuse_odd, run


def on_both_loops(test):
    @functools.wraps(test)
    def run_test(**fixtures):
        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, c: unhandled.append(c))
            await asyncio.wait_for(test(**fixtures), HANG_SECONDS)

        unhandled = []
        RUNNER.get()(main())
        assert not unhandled

    return pytest.mark.usefixtures("runner")(run_test)


RUNNER = contextvars.ContextVar("runner")


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def runner(request):
    RUNNER.set(request.param)
    return request.param


async def call(graph, value):
    return await (await graph.execute_async(value))


@on_both_loops
async def test_gathered_or_awaited_results_are_right_and_can_be_kept(workers, compiled):
    graph = compiled(fan(workers[0], (workers[1], lambda x: x + 1)), enable_asyncio=True)
    kept = []
    for i in range(2000):
        futures = await graph.execute_async(np.full(500, i) if i % 3 else i)
        kept.append(await asyncio.gather(*futures) if i % 2 else [await f for f in futures])
    graph.teardown()
    assert all(np.all(a == i) and np.all(b == i + 1) for i, (a, b) in enumerate(kept))


@on_both_loops
async def test_asyncio_takes_the_futures_as_they_are(workers, compiled):
    graph = compiled(fan(workers[0], (workers[1], str)))
    futures = await graph.execute_async(1)
    assert asyncio.ensure_future(futures[0]) is futures[0]
    assert await asyncio.wait(futures) == (set(futures), set())
    assert [future.result() for future in futures] == [await f for f in futures] == [1, "1"]
    completed = asyncio.as_completed(await graph.execute_async(2))
    assert {await future for future in completed} == {2, "2"}
    assert await asyncio.shield((await graph.execute_async(3))[0]) == 3
    assert await asyncio.wrap_future(graph.submit(4)) == run(graph, 4) == [4, "4"]


@on_both_loops
async def test_refs_can_be_awaited(workers, compiled, gate):
    graph = compiled(fan((workers[0], gate), (workers[1], refuse_odd)), _max_inflight_executions=1)
    refs = graph.execute(2)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(refs[0], 0.01)
    asyncio.get_running_loop().call_later(0.01, gate.open)
    assert await asyncio.gather(*refs) == [await refs[0], refs[1].get()] == [2, 2]
    with pytest.raises(KeyError):
        await graph.execute(1)[1]
    graph.drain()
    unread = graph.execute(4)[0]
    graph.teardown()
    assert await refs[0] == 2
    with pytest.raises(RayChannelError, match="torn down"):
        await unread


@on_both_loops
async def test_errors_reach_gather_and_exception(workers, compiled):
    graph = compiled(fan((workers[0], refuse_odd), workers[1]))
    errors = await asyncio.gather(*await graph.execute_async(1), return_exceptions=True)
    assert all(isinstance(error, KeyError) for error in errors)
    with pytest.raises(TypeError, match="serialize"):
        await graph.execute_async(n for n in "unpicklable")
    assert await asyncio.gather(*await graph.execute_async(2)) == [2, 2]


@pytest.mark.parametrize("kind", [StopIteration, asyncio.CancelledError])
@on_both_loops
async def test_exceptions_that_steer_coroutines_arrive_as_errors(worker, compiled, kind):
    def fail(_):
        raise kind

    with pytest.raises(RayTaskError) as caught:
        await asyncio.gather(await compiled(chain((worker, fail))).execute_async(0))
    assert isinstance(caught.value.cause, kind)


@on_both_loops
async def test_cancelling_disturbs_no_other_result(worker, compiled, gate):
    graph = compiled(fan((worker, gate), worker))
    given_up, sibling = await graph.execute_async(0)
    with pytest.raises(asyncio.InvalidStateError):
        given_up.result()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(given_up, 0.02)
    assert given_up.cancelled()
    later = await graph.execute_async(1)
    assert not (await asyncio.wait(later, timeout=0.02))[0]
    gate.open()
    assert [await sibling, *await asyncio.gather(*later)] == [0, 1, 1]


@on_both_loops
async def test_a_submit_cancelled_while_it_waits_never_runs(workers, compiled, gate):
    with InputNode() as inp:
        graph = compiled(workers[1].record.bind(workers[0].apply.bind(gate, inp)))
    tasks = [asyncio.create_task(graph.execute_async(i)) for i in range(200)]
    await asyncio.wait(tasks[:64])
    for task in tasks[64::3]:
        task.cancel()
    gate.open()
    await asyncio.wait(tasks)
    await graph.drain_async()
    expected = [(i,) for i, task in enumerate(tasks) if not task.cancelled()]
    assert len(expected) == 200 - len(tasks[64::3])
    assert await workers[1].history.remote() == expected


@on_both_loops
async def test_hundreds_of_coroutines_each_get_their_own(workers, compiled):
    graph = compiled(chain(*workers))

    async def client(number):
        return [await call(graph, (number, i)) for i in range(10)]

    results = await asyncio.gather(*map(client, range(500)))
    assert results == [[(number, i) for i in range(10)] for number in range(500)]


@pytest.mark.parametrize("awaits_results", [True, False])
@on_both_loops
async def test_a_tight_loop_lets_other_tasks_run(worker, compiled, awaits_results):
    graph = compiled(chain(worker))
    timer = asyncio.create_task(asyncio.sleep(0.02, "fired"))
    while not timer.done():
        future = await graph.execute_async(0)
        if awaits_results:
            await future
    assert timer.result() == "fired"


@on_both_loops
async def test_teardown_ends_waiting_futures_and_submitters(worker, compiled, gate, dag_context):
    graph = compiled(chain((worker, gate)))
    tasks = [asyncio.create_task(call(graph, i)) for i in range(80)]
    await asyncio.to_thread(gate.until_entered)
    dag_context.teardown_timeout = 0
    async with graph:
        pass
    for error in await asyncio.gather(*tasks, return_exceptions=True):
        assert isinstance(error, RayChannelError)
    with pytest.raises(RuntimeError, match="torn down"):
        await graph.execute_async(0)


@on_both_loops
async def test_an_explicit_inflight_limit_raises(worker, compiled):
    graph = compiled(chain(worker), _max_inflight_executions=2)
    futures = [await graph.execute_async(i) for i in range(2)]
    with pytest.raises(RayCgraphCapacityExceeded):
        await graph.execute_async(2)
    assert [await futures[0], await call(graph, 2), await futures[1]] == [0, 2, 1]


@on_both_loops
async def test_independent_outputs_settle_on_their_own(workers, compiled, gate):
    a, b, c = workers
    graph = compiled(fan((a, gate), (b, refuse_odd), c), independent_outputs=True)
    slow, failed, healthy = await graph.execute_async(1)
    assert await healthy == 1
    with pytest.raises(KeyError):
        await failed
    assert not slow.done()
    gate.open()
    assert await slow == 1


@on_both_loops
async def test_amap_takes_plain_and_async_items(workers, compiled):
    graph = compiled(chain(*workers))
    assert [value async for value in graph.amap(range(500))] == list(range(500))
    answered = asyncio.Queue()

    async def conversation():
        for i in range(5):
            yield i
            assert await answered.get() == i

    async for value in graph.amap(conversation()):
        answered.put_nowait(value)
    assert value == 4


def test_a_future_outlives_the_loop_that_made_it(worker, compiled, gate, runner):
    async def submit():
        future = await graph.execute_async(1)
        assert not (await asyncio.wait([future], timeout=0.01))[0]
        return [future]

    async def finish():
        asyncio.get_running_loop().call_later(0.02, gate.open)
        return await futures[0]

    graph = compiled(chain((worker, gate)))
    futures = runner(submit())
    assert runner(finish()) == 1


def test_loops_and_threads_share_a_graph_and_leave_no_descriptor(worker, compiled, runner):
    def sleepy(value):
        if value[1] % 10 == 0:
            time.sleep(0.001)
        return value

    async def client(number):
        return [await call(graph, (number, i)) for i in range(100)]

    def caller(number):
        if number % 2:
            return runner(client(number))
        return [run(graph, (number, i)) for i in range(100)]

    graph = compiled(chain((worker, sleepy)))
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(caller, range(6)))
        before = len(os.listdir("/proc/self/fd"))
        list(pool.map(caller, range(24)))
    assert results == [[(number, i) for i in range(100)] for number in range(6)]
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= before + 2)


def test_results_are_rays_classes_too(worker, compiled):
    async def submit():
        return [await graph.execute_async(0)]

    graph = compiled(chain(worker))
    (future,) = asyncio.run(submit())
    assert isinstance(future, compiled_dag_ref.CompiledDAGFuture)
    assert isinstance(future, ray_asyncdag.CompiledDAGFuture)
