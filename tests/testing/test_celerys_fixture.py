import subprocess
import sys

import pytest


@pytest.mark.slow
def test_waits_limits_long_pauses_and_signals_finish_under_celerys_own_worker(sqlite_url):
    command = [sys.executable, "-m", "tests.testing.embedded_app", sqlite_url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
