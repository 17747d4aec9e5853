"""What `defer` is for: the host prepares the next step while the device still runs this one.

A thread stands in for the GPU. ray_asyncdag_vllm does the same with a real model.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray

import ray_asyncdag
from ray_asyncdag import InputNode

PREPARING_SECONDS, DEVICE_SECONDS, STEPS = 0.004, 0.006, 6


@ray.remote(num_cpus=0)
class Model:
    def __init__(self) -> None:
        self.device = ThreadPoolExecutor(1)

    def kernels(self, number: int) -> int:
        time.sleep(DEVICE_SECONDS)
        return number * number

    def step(self, number: int, defers: bool) -> Any:
        time.sleep(PREPARING_SECONDS)
        launched = self.device.submit(self.kernels, number)
        return ray_asyncdag.defer(launched.result) if defers else launched.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timelines", type=Path, help="a folder for a picture of each run")
    folder, model = parser.parse_args().timelines, Model.remote()
    for name, defers in {"waiting": False, "deferring": True}.items():
        with InputNode() as inp:
            graph = ray_asyncdag.compile(model.step.bind(inp, defers))
        with graph, graph.timeline() as timeline:
            began = time.perf_counter()
            assert list(graph.map(range(STEPS))) == [number**2 for number in range(STEPS)]
            print(f"{name}: {(time.perf_counter() - began) / STEPS * 1e3:.1f} ms a step")
        if folder:
            timeline.save(folder / f"{name}.png")
