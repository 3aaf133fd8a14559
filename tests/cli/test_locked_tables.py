"""Reports do not wait for a backup's lock."""

import os
import subprocess
import sys

import pytest

from batch_celery import Tasklet

APP = "from celery import Celery\nfrom batch_celery import Batch\napp = Celery(broker='batch://')\nbatch = Batch(app)\n"


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_show_says_that_the_tables_are_locked(batch, db, database_url, tmp_path):
    execution = batch.job("job", Tasklet("work", lambda ctx: None)).launch()
    (tmp_path / "bare.py").write_text(APP)
    command = [sys.executable, "-m", "celery", "-A", "bare", "batch", "show", str(execution.id)]
    env = os.environ | {"BATCH_DATABASE_URL": database_url}
    with db.begin() as holder:
        holder.exec_driver_sql("LOCK batch_version, batch_execution")
        session = holder.exec_driver_sql("SELECT pg_backend_pid()").scalar()

        shown = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60, check=False)

    assert shown.returncode == 1
    assert f"are locked by session {session}" in " ".join(shown.stderr.split())
