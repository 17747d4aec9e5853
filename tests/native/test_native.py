"""Checks wake-ups and flow control with spin, and the C++ core under the sanitizers."""

import platform
import shutil
import subprocess

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow

SOURCES = ROOT / "tests" / "native"
SAFEGUARDS = {
    "doorbell": "WINDOW PUBLISH_ORDER RING_ORDER COUNT_FIRST RECHECK ARM_RECHECK CLOSE",
    "requests": "WINDOW ALL_INPUTS ALL_OUTPUTS NO_REPLICA ORPHANS",
    "streams": "CREDIT STOPPED_READER ALL_ENDS STALE",
}
needs_spin = pytest.mark.skipif(not shutil.which("spin"), reason="needs spin: apt install spin")


def output_of(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_model(folder, model, *defines):
    shutil.copy(SOURCES / f"{model}.pml", folder)
    output_of("spin", *defines, "-a", f"{model}.pml", cwd=folder)
    # Partial order reduction is not valid with `provided`, which models the writer's death.
    output_of("gcc", "-O1", "-DSAFETY", "-DNOREDUCE", "-o", "pan", "pan.c", cwd=folder)
    return output_of("./pan", "-E", "-w26", cwd=folder)


@needs_spin
@pytest.mark.parametrize("model", SAFEGUARDS)
def test_no_interleaving_loses_a_wake_up_or_a_message(tmp_path, model):
    report = check_model(tmp_path, model)
    assert "errors: 0" in report
    assert "too small" not in report
    assert "not completed" not in report


@needs_spin
@pytest.mark.parametrize(
    ("model", "safeguard"),
    [(model, name) for model, names in SAFEGUARDS.items() for name in names.split()],
)
def test_the_model_rejects_the_protocol_without(tmp_path, model, safeguard):
    assert "assertion violated" in check_model(tmp_path, model, f"-DBREAK_{safeguard}")


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_the_core_under_stress(tmp_path, sanitizer):
    sources = SOURCES / "stress.cpp", ROOT / "csrc" / "core" / "arena.cpp"
    flags = "-std=c++20", "-O1", "-g", "-Wall", "-Werror", "-fno-sanitize-recover=all"
    output_of("g++", *flags, f"-fsanitize={sanitizer}", f"-I{ROOT}/csrc", *sources, cwd=tmp_path)
    # Older sanitizers cannot cope with the address randomization of recent kernels.
    assert output_of("setarch", platform.machine(), "-R", "./a.out", cwd=tmp_path) == "ok\n"
