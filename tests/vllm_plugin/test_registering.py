"""What the plugin does before it needs vLLM. scripts/check-vllm runs the rest."""

import importlib.metadata
import re
import sys

import pytest

import ray_asyncdag
import ray_asyncdag_vllm
from tests.helpers import ROOT


def test_it_is_an_entry_point_that_does_nothing_without_its_variable(monkeypatch):
    monkeypatch.delenv("RAY_ASYNCDAG_VLLM", raising=False)
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="ray_asyncdag")
    entry.load()()
    assert not {"vllm", "ray_asyncdag_vllm.executor"} & sys.modules.keys()


def test_an_untested_version_is_refused(monkeypatch):
    monkeypatch.setenv("RAY_ASYNCDAG_VLLM", "1")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.37.0+cu130")
    with pytest.raises(RuntimeError, match=r"only with vLLM 0\.36\.0, and this is 0\.37"):
        ray_asyncdag_vllm.register()


def test_it_uses_only_public_names_and_the_engine_never_imports_vllm():
    plugin = "".join(path.read_text() for path in (ROOT / "ray_asyncdag_vllm").glob("*.py"))
    assert set(re.findall(r"\bray_asyncdag\.(\w+)", plugin)) <= set(ray_asyncdag.__all__)
    assert ".live" not in plugin
    assert not any(
        "import vllm" in (text := path.read_text()) or "from vllm" in text
        for path in (ROOT / "ray_asyncdag").rglob("*.py")
    )
