"""Runs the smoke suite in a pytest of its own, so that pytest-celery stays out of every other test.

The suite stands on the fixtures in docs/testing.md, which are taken from that page.
"""

import os
import shutil
from pathlib import Path

import pytest

from tests.conftest import installed
from tests.support import pages
from tests.support.processes import ROOT
from tests.support.servers.base import find_program

pytestmark = pytest.mark.slow


def test_the_smoke_suite_passes_on_pytest_celery_without_docker(tmp_path, tmp_path_factory):
    redis = installed(find_program, "redis-server", "redis-server")
    pages.write_files_of("testing.md", tmp_path)
    shutil.copy(Path(__file__).with_name("suite.py"), tmp_path / "smoke" / "test_suite.py")
    env = {"PYTHONPATH": str(ROOT), "PATH": os.pathsep.join([str(redis.parent), *os.get_exec_path()])}

    code, output = pages.run(["pytest", f"--basetemp={tmp_path_factory.mktemp('smoke')}", "smoke"], tmp_path, env)

    assert code == 0 and "3 passed" in output, output
