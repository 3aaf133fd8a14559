"""`skip_waits` of a sandbox."""

import pytest

from batch_celery import Tasklet, Wait, WaitForFile
from batch_celery.testing.sandbox import Sandbox
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_waits_are_skipped_here_and_on_a_worker_and_count_as_time_for_a_file(tmp_path, monkeypatch):
    (tmp_path / "sleepy.py").write_text(
        "from tests.waiting.app import build\n"
        f"app = build(dict(batch_database_url='sqlite:///{tmp_path}/real.db', broker_url='batch://')).app"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with Sandbox("sleepy", tmp_path, database_url=f"sqlite:///{tmp_path}/test.db") as sandbox:
        sandbox.start_worker()
        execution = sandbox.batch.jobs["nap"].launch({"seconds": 3600})
        wait_until(lambda: "too early" in "".join(execution.waiting_for))

        sandbox.skip_waits()

        assert execution.wait(30).status == "COMPLETED"
        assert sandbox.skipped_waits == [Wait(3600, "it is too early")]
        assert sandbox.run_step(Tasklet("nap", lambda ctx: Wait(60) if ctx.attempt < 2 else None)).status == "COMPLETED"
        arrival = WaitForFile("arrival", tmp_path / "in.csv", every=1200, timeout=3600)
        assert "has not arrived in time" in sandbox.run_step(arrival).error.message
        (tmp_path / "in.csv").write_text("n\n1\n")
        assert sandbox.run_step(arrival).status == "COMPLETED"
