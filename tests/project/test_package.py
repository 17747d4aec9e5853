"""What the package promises about itself."""

import ast
import subprocess
import sys

import pytest

import ray_asyncdag
from ray_asyncdag import _native, _ray
from tests.helpers import ROOT


def test_importing_every_public_name_patches_nothing_and_loads_no_torch():
    code = """
import sys, ray, ray.dag
before = ray.wait, ray.dag.DAGNode.experimental_compile
from ray_asyncdag import *
assert before == (ray.wait, ray.dag.DAGNode.experimental_compile)
assert not {"torch", "cupy", "vllm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(hasattr(ray_asyncdag, name) for name in dir(ray_asyncdag))


def test_the_stub_lists_exactly_what_the_extension_has():
    def declared(body):
        body = [node for node in body if not isinstance(node, ast.TypeAlias)]
        named = (getattr(node, "targets", [getattr(node, "target", node)])[0] for node in body)
        return {getattr(node, "name", None) or getattr(node, "id", "_") for node in named}

    def public(names):
        return {name for name in names if not name.startswith("_")}

    stub = ast.parse((ROOT / "ray_asyncdag" / "_native.pyi").read_text())
    assert public(declared(stub.body)) == public(vars(_native))
    for node in stub.body:
        if isinstance(node, ast.ClassDef):
            kind = getattr(_native, node.name)
            assert public(declared(node.body)) == public(getattr(kind, "__members__", vars(kind)))


def test_a_missing_private_hook_names_the_ray_versions_that_work():
    with pytest.raises(RuntimeError, match=r"needs `gone\.hook`.*2\.55"):
        _ray.private(object(), "gone.hook")
