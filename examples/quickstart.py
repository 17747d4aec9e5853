"""Two actors work on each input side by side, and asyncio gathers their results."""

import asyncio
import time

import numpy as np
import ray
from ray.dag import InputNode, MultiOutputNode

import ray_asyncdag

ROUNDS = 10_000


@ray.remote(num_cpus=0)
class Scaler:
    def __init__(self, factor: float) -> None:
        self.factor = factor

    def scale(self, array: np.ndarray) -> np.ndarray:
        return array * self.factor


async def main() -> None:
    ray_asyncdag.install()
    ray.init()
    double, negate = Scaler.remote(2), Scaler.remote(-1)
    with InputNode() as inp:
        dag = MultiOutputNode([double.scale.bind(inp), negate.scale.bind(inp)])
    graph = dag.experimental_compile(enable_asyncio=True)

    began = time.perf_counter()
    for i in range(ROUNDS):
        doubled, negated = await asyncio.gather(*await graph.execute_async(np.full(1000, i)))
        assert (doubled[0], negated[0]) == (2 * i, -i)
    print(f"{ROUNDS:,} rounds, {(time.perf_counter() - began) / ROUNDS * 1e6:.0f} µs each")
    graph.teardown()


if __name__ == "__main__":
    asyncio.run(main())
