"""Shows that compile time grows in proportion to the graph: python -m benchmarks.compile_time."""

from scripts.local_ray import keep_local

keep_local()

import time
from typing import Any

import ray
from ray.dag import DAGNode

import ray_asyncdag
from benchmarks.engines import chain, fan


@ray.remote(num_cpus=0)
class Stage:
    def step(self, value: int) -> int:
        return value + 1


def deep(stages: list[Any]) -> tuple[DAGNode, Any]:
    return chain(stages, "step"), len(stages)


def wide(stages: list[Any]) -> tuple[DAGNode, Any]:
    return fan(stages, "step"), [1] * len(stages)


def main() -> None:
    ray.init("local", num_cpus=1, include_dashboard=False, logging_level="error")
    actors = [Stage.remote() for _ in range(2)]
    ray_asyncdag.compile(deep(actors)[0]).teardown()
    print(f"{'nodes':>12}{'compile and first result':>28}{'for each node':>16}")
    for build in (deep, wide):
        for count in (1000, 10_000):
            dag, expected = build(actors * (count // 2))
            began = time.perf_counter()
            with ray_asyncdag.compile(dag) as graph:
                assert ray.get(graph.execute(0)) == expected
                took = time.perf_counter() - began
            print(
                f"{build.__name__} {count:>7,}{took * 1e3:>25,.0f} ms{took / count * 1e6:>13.0f} µs"
            )


if __name__ == "__main__":
    main()
