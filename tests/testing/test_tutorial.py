"""Follows docs/tutorial.md as a reader would, with its own files, edits and commands."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from tests.support import pages
from tests.support.processes import ROOT, Process
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


class Reader:
    def __init__(self, folder):
        self.folder = folder
        self.env = os.environ | {"PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])}
        pages.write_files_of("tutorial.md", folder)

    def run(self, script):
        done = subprocess.run(["sh", "-ec", script], cwd=self.folder, env=self.env, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    @contextmanager
    def worker(self, script):
        process = Process(["sh", "-c", f"exec {script}"], self.folder / "worker.log", cwd=self.folder, env=self.env)
        try:
            yield
        finally:
            process.kill()

    def edit(self, *diffs):
        app = self.folder / "shop.py"
        for diff in diffs:
            old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
            assert app.read_text().count(old) == 1, diff
            app.write_text(app.read_text().replace(old, new))

    def query(self, sql):
        with closing(sqlite3.connect(self.folder / "shop.sqlite3")) as db:
            return db.execute(sql).fetchone()

    def payments(self):
        rows, ids = self.query("SELECT count(*), count(DISTINCT id) FROM payments")
        assert rows == ids
        return rows


def test_the_job_fails_is_restarted_is_taken_over_and_is_partitioned(tmp_path):
    _install, first_run, second_run, start_worker, launch, kill, partitioned_run = blocks("sh")
    add_rate, import_time, slow_down, make_transferable, *partition = blocks("diff")
    reader = Reader(tmp_path)

    code, output = reader.run(first_run)
    assert (code, reader.payments()) == (1, 7_000), output
    assert "KeyError: 'CHF'" in output and "day1.csv, line 7502" in output

    reader.edit(add_rate)
    code, output = reader.run(second_run)
    assert (code, reader.payments()) == (0, 10_000), output
    assert "This one read 3,000 and wrote 3,000." in output
    code, output = reader.run(second_run)
    assert code == 4 and "has already completed, as execution 2" in output, output

    reader.edit(import_time, slow_down, make_transferable)
    with reader.worker(start_worker):
        assert reader.run(launch)[0] == 0
        wait_until(lambda: reader.payments() > 10_000, what="the first chunk")
        assert "Execution 3 of payments: STARTED" in reader.run(kill)[1]
    assert reader.payments() < 20_000

    reader.edit("-    time.sleep(0.002)\n")  # only the kill needed it
    with reader.worker(start_worker):
        status = "SELECT status FROM batch_execution WHERE id = 3"
        wait_until(lambda: reader.query(status) == ("COMPLETED",), what="the takeover")
    assert reader.payments() == 20_000

    reader.edit(*partition)
    code, output = reader.run(partitioned_run)
    assert (code, reader.payments()) == (0, 30_000), output
    assert "part4 COMPLETED" in output
