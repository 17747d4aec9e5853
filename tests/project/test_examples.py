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
        ("llm_server.py --engines ray_asyncdag --tokens 6", "equal those of transformers"),
    ],
)
def test_example(cluster, name, words):
    file, *arguments = name.split()
    command = [sys.executable, ROOT / "examples" / file, *arguments]
    environment = {**os.environ, "RAY_ADDRESS": cluster}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
