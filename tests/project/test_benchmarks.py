"""The benchmark runs and checks its results. No test looks at how long anything takes."""

import json
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def test_a_row_with_its_peers_and_a_suite_of_interfaces(tmp_path):
    figures = tmp_path / "figures.json"
    words = ["NumPy 3 kB", "width calls", "--ours-only", "--seconds", "0.01", "--json", figures]
    subprocess.run([sys.executable, "-m", "benchmarks", *words], cwd=ROOT, check=True, timeout=110)
    saved = json.loads(figures.read_text())
    assert set(saved["rows"]["NumPy 3 kB"]) == {"ray_asyncdag", "pyzmq", "multiprocessing.Pipe"}
    assert {"execute, small", "map, large"} <= {report["case"] for report in saved["width"]}
