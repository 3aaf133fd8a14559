"""Follows docs/quickstart.md as a reader would, with its own file and commands."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

from tests.support import pages
from tests.support.processes import ROOT


def test_the_first_job_fails_is_mended_and_goes_on(tmp_path, redis_url):
    page = (ROOT / "docs" / "quickstart.md").read_text(encoding="utf-8")
    _install, first_run, second_run = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    (mend,) = re.findall(r"Add `(.*)` to `RATES`", page)
    pages.write_files_of("quickstart.md", tmp_path)
    path = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    env = os.environ | {"PATH": path, "CELERY_BROKER_URL": redis_url}

    def run(script):
        done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=env, capture_output=True, text=True)
        with closing(sqlite3.connect(tmp_path / "shop.sqlite3")) as db:
            rows = db.execute("SELECT count(*), count(DISTINCT id) FROM payments").fetchone()
        return done.returncode, rows, " ".join((done.stdout + done.stderr).split())

    code, rows, output = run(first_run)
    assert (code, rows) == (1, (7_000, 7_000)), output
    assert "KeyError: 'CHF'" in output and "day1.csv, line 7502" in output

    app = tmp_path / "shop.py"
    app.write_text(app.read_text().replace("RATES = {", f"RATES = {{{mend}, "))

    code, rows, output = run(second_run)
    assert (code, rows) == (0, (10_000, 10_000)), output
    assert "3,000" in output
    assert run(second_run)[:2] == (4, (10_000, 10_000))
