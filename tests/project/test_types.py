"""Checks a user's program against the package's annotations."""

import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow

PROGRAM = ROOT / "tests" / "project" / "typed_program.py"


@pytest.mark.parametrize(
    "checker", [["mypy"], ["pyright", "--pythonpath", sys.executable]], ids=["mypy", "pyright"]
)
def test_exactly_the_mistakes_are_reported(checker):
    command = [sys.executable, "-m", *checker, PROGRAM]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT).stdout
    reported = set(map(int, re.findall(r"typed_program\.py:(\d+):.* error", report)))
    lines = enumerate(PROGRAM.read_text().splitlines(), 1)
    assert reported == {number for number, line in lines if line.endswith("# wrong")}, report
