"""Pipelines on real workers, which are killed at the worst moments."""

import os
import signal
import sys
from contextlib import closing

import pytest
import sqlalchemy as sa

from tests.pipelines import app
from tests.support.processes import ROOT, Process
from tests.support.traps import Trap
from tests.support.waiting import wait_until


class Site:
    def __init__(self, workers, url, broker_url, db):
        self.workers, self.db = workers, db
        self.env = {"NIGHT_DATABASE": url, "NIGHT_BROKER": broker_url}
        self.batch = app.build(url, broker_url, workers.folder)
        self.batch.migrate()
        app.DONE.create(db)

    def start(self, count):
        self.workers.start_many(count, app.__name__, env=self.env, concurrency=2, forked=True)

    def trap(self, place):
        return Trap(self.workers.folder, place)

    def kill_worker_at(self, trap):
        group = os.getpgid(trap.wait())
        next(worker for worker in self.workers.started if worker.pid == group).kill()

    def done(self):
        with self.db.connect() as connection:
            return sorted(connection.scalars(sa.select(app.DONE.c.what)))


@pytest.fixture
def site(request, workers, database_url, db):
    broker_url = request.getfixturevalue("redis_url") if getattr(request, "param", None) else "batch://"
    site = Site(workers, database_url, broker_url, db)
    with closing(site.batch), site.batch.app:
        yield site


BOTH_MODES = pytest.mark.parametrize(
    ("database_url", "site"), [("postgresql", "broker"), ("sqlite", None)], ids=["broker", "database"], indirect=True
)


@BOTH_MODES
def test_only_the_day_whose_imports_are_both_done_is_reported_and_once_despite_a_kill(site):
    site.start(2)
    launch = site.batch.launch
    monday, tuesday = launch("report", {"day": "mon"}), launch("report", {"day": "tue"})
    assert launch("A", {"day": "mon"}).wait(60).status == launch("B", {"day": "tue"}).wait(60).status == "COMPLETED"
    wait_until(lambda: tuesday.obstacles == ["C waits for a run of A with day=tue to finish; there is none yet."])
    wait_until(
        lambda: (
            monday.obstacles
            == ["C waits for a run of B with day=mon to finish and pass a condition; there is none yet."]
        )
    )

    trap = site.trap("in-an-evaluation")
    launch("B", {"day": "mon"})
    site.kill_worker_at(trap)
    assert monday.wait(60).status == "COMPLETED"
    assert site.done() == ["A-mon", "B-mon", "B-tue", "C-mon"]
    assert (tuesday.status, len(site.batch.executions("C"))) == ("STARTED", 1)


@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_predecessors_that_finish_together_start_their_dependent_once(site):
    site.start(2)
    for day in range(5):
        traps = [site.trap(f"{name}-{day}") for name in "AB"]
        run = site.batch.launch("pair", {"day": day})
        for trap in traps:
            trap.wait()
        for trap in traps:
            trap.release()
        assert run.wait(60).status == "COMPLETED"
    assert site.done() == [f"{name}-{day}" for name in "ABC" for day in range(5)]
    assert len(site.batch.executions("C")) == 5


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_takeover_repeats_no_submission_and_no_trigger_reruns_work_that_is_not_transferable(site):
    site.start(1)
    trap = site.trap("submitted")
    run = site.batch.launch("fan", {"day": "mon"})
    os.kill(trap.wait(), signal.SIGKILL)
    assert run.wait(60).status == "COMPLETED"
    assert site.done() == ["C-mon", "K-mon-1", "K-mon-2"]

    trap = site.trap("N-mon")
    run = site.batch.launch("once", {"day": "mon"})
    os.kill(trap.wait(), signal.SIGKILL)
    assert (run.wait(60).status, run.member("N").runs) == ("FAILED", 1)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_run_that_is_killed_while_it_only_waits_can_be_launched_again(site, tmp_path):
    command = [sys.executable, "-c", f"from {app.__name__} import batch; batch.jobs['report'].run({{'day': 'mon'}})"]
    process = Process(
        command, tmp_path / "run.log", env=os.environ | site.env | {"PYTHONPATH": str(ROOT)}, cwd=tmp_path
    )
    try:
        [first] = wait_until(lambda: site.batch.executions("report"))
        wait_until(lambda: first.members)
    finally:
        process.kill()
    for name in "AB":
        site.batch.jobs[name].run({"day": "mon"})
    assert site.batch.jobs["report"].run({"day": "mon"}).status == "COMPLETED"
    assert (first.status, first.error.type) == ("FAILED", "OwnerLost")
