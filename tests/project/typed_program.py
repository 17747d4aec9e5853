"""A user's program for test_types.py. Each line that ends in `# wrong` must be reported."""

import asyncio
import concurrent.futures
from typing import Any, assert_type

import ray

import ray_asyncdag
from ray_asyncdag import (
    CompiledDAG,
    CompiledDAGFuture,
    CompiledDAGRef,
    ExecutionId,
    GraphStats,
    MultiOutputNode,
    Outputs,
    PoolStats,
    ReplicaPool,
    StageStats,
    Stream,
)


def options(dag: MultiOutputNode, method: Any) -> None:
    ray_asyncdag.compile(dag, enable_asyncio=True, max_memory=1 << 20, on_error="stop", name="a")
    ray_asyncdag.compile(dag, max_memroy=1)  # wrong
    ray_asyncdag.compile(dag, on_error="stpo")  # wrong
    ray_asyncdag.compile(dag, max_memory="1 GB")  # wrong
    ray_asyncdag.stage(method, max_batch=8)  # wrong
    ray_asyncdag.comple(dag)  # wrong


async def one_output(dag: Any) -> None:
    graph: CompiledDAG[int] = ray_asyncdag.compile(dag)
    assert_type(graph.execute(1), CompiledDAGRef[int])
    assert_type(graph.execute(1).get(), int)
    assert_type(await graph.execute(1), int)
    assert_type(await graph.execute_async(1), CompiledDAGFuture[int])
    assert_type(await (await graph.execute_async(1)), int)
    assert_type(graph.submit(1), concurrent.futures.Future[int])
    assert_type(list(graph.map([1])), list[int])
    assert_type([each async for each in graph.amap([1])], list[int])
    assert_type(ray_asyncdag.wait([graph.execute(1)])[0], list[CompiledDAGRef[int]])
    with graph.stream(1) as stream:
        assert_type(stream, Stream[int])
        assert_type([each async for each in stream], list[int])
    ray.get(graph.execute(1))
    graph.execute(1).get().upper()  # wrong


async def several_outputs(dag: Any) -> None:
    graph: CompiledDAG[Outputs[str]] = ray_asyncdag.compile(dag)
    assert_type(graph.execute(1), list[CompiledDAGRef[str]])
    assert_type(await asyncio.gather(*await graph.execute_async(1)), list[str])
    assert_type(graph.submit(1).result()[0], str)
    ray.get(graph.execute(1))


async def without_annotations(dag: Any) -> None:
    graph = ray_asyncdag.compile(dag)
    graph.execute(1).get()
    graph.execute(1)[0].get()
    ray.get(graph.execute(1))
    await (await graph.execute_async(1))
    await asyncio.gather(*await graph.execute_async(1))
    assert_type(graph.stats(), GraphStats)
    assert_type(graph.stats().stages[0], StageStats)
    assert_type(ray_asyncdag.current_execution(), ExecutionId | None)
    print(graph.stats().latency)  # wrong


async def pools(actors: list[Any]) -> None:
    with ReplicaPool[float](actors, "score") as pool:
        assert_type(await pool.submit_async(1), float)
        assert_type(pool.submit(1).result(), float)
        assert_type(pool.stats(), PoolStats)
