"""Runs each complete program in the docs."""

import re

import pytest

from tests.helpers import ROOT

PROGRAMS = [
    pytest.param(code, id=f"{page.name}-{index}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "assert " in code
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_program(run_script, code):
    assert run_script(f"connect()\n{code}print('ran')").endswith("ran\n")
