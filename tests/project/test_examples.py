"""Each example checks its own results, and says so when they were right."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("quickstart.py", "10,000 rounds"),
        ("pipeline_training.py", "gradients equal"),
        ("weight_broadcast.py", "each step's own weights"),
        ("async_scheduling.py", "deferring: "),
    ],
)
def test_example(cluster, name, words):
    command = [sys.executable, ROOT / "examples" / name]
    environment = {**os.environ, "RAY_ADDRESS": cluster}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
