"""Runs the tests in `cases`, which configure Django, in a process of their own for each database."""

import sys

import pytest

from tests.support.processes import ROOT, Process

SELECTIONS = {"sqlite": "not postgresql and not mysql", "postgresql": "postgresql", "mysql": "mysql and not postgresql"}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", SELECTIONS)
def test_cases(kind, tmp_path):
    command = [sys.executable, "-m", "pytest", "tests/django/cases", "-q", "-k", SELECTIONS[kind]]
    options = ["-p", "no:cacheprovider", f"--basetemp={tmp_path / 'cases'}"]
    child = Process([*command, *options], tmp_path / "pytest.log", cwd=ROOT)
    try:
        assert child.wait(880) == 0, child.log()[-30_000:]
    finally:
        child.kill()
    if " passed" not in child.log():
        pytest.skip(child.log()[-500:])
