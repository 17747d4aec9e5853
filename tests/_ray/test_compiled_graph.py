"""The names of Ray's Compiled Graph. CI also runs these on a Ray that has lost them."""

import dataclasses
import importlib
import re
from pathlib import Path

import pytest
import ray

import ray_asyncdag
from ray_asyncdag import InputNode
from ray_asyncdag._ray import compiled_graph
from ray_asyncdag._ray.compiled_graph import names, own, own_nodes
from tests.helpers import ROOT, chain


@pytest.mark.parametrize("name", names.HOMES)
def test_the_old_import_gives_the_object_that_the_engine_uses(name):
    for home in names.HOMES[name]:
        assert getattr(importlib.import_module(home), name) is names.find(name)


def test_no_other_module_imports_a_part_of_compiled_graph():
    imports = re.compile(rf"^ *from ray[. ].*\b(experimental|{'|'.join(names.HOMES)})\b", re.M)
    for path in (ROOT / "ray_asyncdag").rglob("*.py"):
        source = path.read_text()
        if path == Path(compiled_graph.__file__):
            # Only type checkers see this one.
            source = source.replace("    from ray.experimental.compiled_dag_ref import", "", 1)
        assert not imports.search(source), path


def test_our_context_has_rays_fields_and_reads_its_variables(monkeypatch):
    assert dataclasses.asdict(own.DAGContext()) == dataclasses.asdict(ray_asyncdag.DAGContext())
    monkeypatch.setenv("RAY_CGRAPH_get_timeout", "3")
    monkeypatch.setenv("RAY_CGRAPH_overlap_gpu_communication", "True")
    assert (own.DAGContext().get_timeout, own.DAGContext().overlap_gpu_communication) == (3, True)


@pytest.mark.parametrize("device", ["default", "gpu", "cpu", "tpu"])
@pytest.mark.parametrize("transport", ["auto", "nccl", "accelerator", "shm", "cpu group", "post"])
def test_our_hints_mean_what_rays_do(workers, transport, device):
    if transport == "cpu group":
        transport = ray_asyncdag.CPUCommunicator(2, workers[:2])

    def outcome(mark):
        try:
            return compiled_graph.tensor_hint(mark(chain(workers[0]), transport, device, True))
        except ValueError:
            return "refused"

    assert outcome(own_nodes.with_tensor_transport) == outcome(compiled_graph.rays_method())


@pytest.mark.parametrize(
    "choose",
    [
        lambda a, b, inp: [a[0], a[1]],
        lambda a, b, inp: [a[0], 3],
        lambda a, b, inp: [[a[0], b[0]], [b[1], a[1]]],
        lambda a, b, inp: [[a[0], b[0]], [a[1]]],
        lambda a, b, inp: [[]],
    ],
)
def test_our_collectives_refuse_what_rays_do(workers, choose):
    with InputNode() as inp:
        a, b = ([worker.echo.bind(inp) for _ in range(2)] for worker in workers[:2])
    for allreduce in (ray_asyncdag.allreduce, names.find("allreduce")):
        with pytest.raises(ValueError):
            allreduce.bind(choose(a, b, inp))


def test_a_program_with_the_old_imports_runs_unchanged_and_shuts_down(run_script):
    body = """
        import torch
        from ray.dag import DAGContext, MultiOutputNode
        from ray.exceptions import RayChannelTimeoutError
        from ray.experimental.collective import allreduce
        from ray.experimental.util.types import ReduceOp
        from tests.helpers import Worker
        connect()
        DAGContext.get_current().get_timeout = 20
        with InputNode() as inp:
            nodes = [Worker.remote().apply.bind(torch.tensor, inp[i]) for i in range(2)]
            nodes = [node.with_tensor_transport() for node in allreduce.bind(nodes, ReduceOp.MAX)]
        graph = MultiOutputNode(nodes).experimental_compile(tensor_backend="gloo")
        graph.on_close(lambda cause: print("torn down" in str(cause), ray.is_initialized()))
        print([int(tensor) for tensor in ray.get(graph.execute([1], [2]))])
        ray.shutdown()
    """
    assert run_script(body, launcher=["-m", "ray_asyncdag", "run"]) == "[2, 2]\nTrue True\n"


def test_ray_get_still_takes_its_own_refs(cluster):
    assert ray.get([ray.put(1)], timeout=5) == [ray.get(ray.put(1))] == [1]
