"""scripts/gpu-check gets one chance on a borrowed host, so it must bring back all that it saw."""

import runpy
import subprocess
import sys
import tarfile

import pytest
import torch

from benchmarks.gpu_actors import options_for_gpu_actor, variables_for_probe
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return runpy.run_path(str(ROOT / "scripts" / "gpu-check"))


def test_a_stage_that_is_killed_keeps_its_tracebacks_and_the_next_runs(script, tmp_path):
    (test := tmp_path / "test_hangs.py").write_text(
        "import os, signal\n"
        "def test_fails(): assert 1 == 2, 'the early failure'\n"
        "def test_is_killed(): os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    stages = {
        "tests": (60, ["-m", "pytest", "-p", "tests.conftest", str(test)]),
        "slow": (1, ["-c", "import time; time.sleep(60)"]),
    }
    for run, chosen in enumerate([stages, {"later": (60, ["-c", "print('fine')"])}]):
        (results := tmp_path / "results").mkdir(exist_ok=True)
        (logs := tmp_path / f"logs-{run}").mkdir()
        assert script["check"](results, chosen, 5, logs) == bool(run)
    assert sorted(path.name for path in results.iterdir()) == ["logs.tar.gz", "summary.txt"]
    summary = (results / "summary.txt").read_text()
    for words in ("tests: FAILED", "the early failure", "slow: TIMED OUT", "later: passed"):
        assert words in summary
    with tarfile.open(results / "logs.tar.gz") as archive:
        assert {"./tests-failures.txt", "./slow.log", "./later.log"} <= set(archive.getnames())


def test_a_host_with_a_gpu_never_gets_a_rehearsal(tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("this torch can use the GPU")
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    command = [sys.executable, ROOT / "scripts" / "gpu-check", tmp_path / "results", "versions"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "this torch cannot use it" in done.stdout) == (1, True)


def test_the_tests_that_kill_come_before_any_that_could_use_up_the_time(script):
    stages = script["stages"](True).values()
    first = next(arguments for _, arguments in stages if "pytest" in arguments)
    assert "gpu and fault" in first


@pytest.mark.parametrize("gpus", [1, 2, 3, 8])
def test_ranks_spread_over_all_gpus_and_probes_see_only_their_own(gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    options = [options_for_gpu_actor(rank, 4) for rank in range(4)]
    has_own = [each["num_gpus"] > 0.5 for each in options]
    assert sum(has_own) == min(gpus, 4)
    assert has_own == ["NCCL_HOSTID" not in each["runtime_env"]["env_vars"] for each in options]
    seen = [variables_for_probe(rank, 2)["CUDA_VISIBLE_DEVICES"] for rank in range(2)]
    assert seen == ["0", str(1 % gpus)]
