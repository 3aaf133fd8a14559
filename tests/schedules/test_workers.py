"""Schedules and backfills on real workers, which are killed."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from datetime import date, timedelta
from itertools import pairwise

import pytest
import sqlalchemy as sa

from batch_celery.testing import Sandbox
from tests.schedules.app import CLOSED, GOOD_FRIDAY, SUMMER, build
from tests.support.commands import Commands
from tests.support.traps import Trap
from tests.support.waiting import wait_until

APP = "tests.schedules.app"


def closed(db):
    with db.connect() as connection:
        return list(connection.scalars(sa.select(CLOSED.c.day).order_by(CLOSED.c.id)))


def kill_at(trap, workers):
    group = os.getpgid(trap.wait())
    next(worker for worker in workers if worker.pid == group).kill()


def most_at_once(batch):
    spans = [(each.created_at, each.ended_at) for each in batch.executions("close") if each.ended_at]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


@pytest.mark.slow
def test_a_berlin_close_completes_each_business_day_once_and_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAPS", str(tmp_path))
    with Sandbox(APP, tmp_path, database_url=f"sqlite:///{tmp_path / 'test.sqlite3'}") as sandbox:
        schedules = sandbox.batch.schedules
        CLOSED.create(sandbox.db)
        worker = sandbox.start_worker()
        assert schedules.report()[0].state == "UNREGISTERED", "a test's worker leaves schedules alone"

        def reaches(day, status="COMPLETED"):
            def is_there():
                last = schedules.report()[0].last
                return last and (str(last.due.date()), last.status) == (day, status) and last

            return wait_until(is_there, 120, what=f"{day} to be {status}")

        sandbox.set_time("2026-03-26 12:00+01:00")
        sandbox.set_time("2026-03-27 23:00+01:00")
        reaches("2026-03-27")

        # The only worker dies in the middle of Monday's close, and stays away for three days.
        trap = Trap(tmp_path, "close 2026-03-30")
        sandbox.set_time("2026-03-30 23:00+02:00")
        kill_at(trap, [worker])
        wait_until(lambda: "No running worker" in str(schedules.report()[0].waiting_for), 30, what="the outage to show")
        sandbox.set_time("2026-04-02 23:30+02:00")
        trap = Trap(tmp_path, "params 2026-04-01")
        sandbox.start_worker()
        os.kill(trap.wait(), signal.SIGKILL)
        reaches("2026-04-02")

        Trap(tmp_path, "close 2026-04-06", "The file is missing.")
        sandbox.set_time("2026-04-07 23:00+02:00")
        sandbox.batch.execution(reaches("2026-04-06", "FAILED").execution_id).restart()
        reaches("2026-04-07")

        sandbox.set_time("2026-10-27 22:59+01:00")
        reaches("2026-10-26")
        days = [date(2026, 3, 26) + timedelta(number) for number in range(215)]
        assert closed(sandbox.db) == [
            str(day) for day in days if day.weekday() < 5 and day not in {GOOD_FRIDAY, *SUMMER}
        ]
        assert {run.due.hour for run in schedules.runs()} == {23}
        assert most_at_once(sandbox.batch) == 1


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_three_workers_launch_every_two_seconds_once_and_in_order(workers, database_url, db):
    CLOSED.create(db)
    with closing(build("2", database_url)) as batch:
        batch.migrate()
        started = workers.start_many(3, APP, env={"WHEN": "2", "BATCH_DATABASE_URL": database_url})
        first = int(wait_until(lambda: closed(db), what="a first run")[0])
        traps = [Trap(workers.folder, f"close {first + seconds}") for seconds in range(2, 30, 2)]
        caught = wait_until(lambda: next((trap for trap in traps if trap.sprung), None), what="another run")
        for trap in traps:
            (workers.folder / f"{trap.place}.set").unlink(missing_ok=True)
        kill_at(caught, started)
        last = int(caught.place.split()[1]) + 4
        wait_until(lambda: str(last) in closed(db), what="the missed times to be made up")

        assert {int(later) - int(earlier) for earlier, later in pairwise(closed(db))} == {2}
        assert most_at_once(batch) == 1


def test_a_month_is_backfilled_three_at_a_time_through_kills(workers, postgres_url):
    db = sa.create_engine(postgres_url, poolclass=sa.NullPool)
    CLOSED.create(db)
    env = {"WHEN": "0 23 * 11 *", "BATCH_DATABASE_URL": postgres_url}
    with closing(build(env["WHEN"], postgres_url)) as batch, Commands(APP, workers.folder, **env) as celery:
        batch.migrate()
        started = workers.start_many(2, APP, env=env, concurrency=2)
        assert celery("schedules", "--pause", "close", "--reason", "backfill").code == 0
        refusal = celery("backfill", "close", "--from", "2005-11-01", "--to", "2025-11-30")
        assert (refusal.code, "has 630 runs" in refusal.err) == (4, True)

        traps = [Trap(workers.folder, f"close 2025-11-{day}") for day in (10, 11, 12)]
        command = celery.start("backfill", "close", "--from", "2025-11-01", "--to", "2025-11-30", "--parallel", "3")
        groups = [os.getpgid(trap.wait()) for trap in traps]
        command.wait_for("[9/30]")
        command.kill()
        (backfill,) = batch.schedules.backfills()
        assert (backfill.progress.completed, backfill.progress.running) == (9, 3)
        next(worker for worker in started if worker.pid == groups[0]).kill()
        for trap in traps:
            trap.release()

        assert backfill.wait(60).status == "COMPLETED"
        assert sorted(closed(db)) == [f"2025-11-{day:02}" for day in range(1, 31)]
        assert most_at_once(batch) == 3
        result = celery("backfill", "--follow", str(backfill.id), "--json")
        assert (result.code, result.json["completed"], len(result.json["runs"])) == (0, 30, 30)
        assert "COMPLETED" in celery("backfill", "--list").out
        assert "Resumed." in celery("schedules", "--resume", "close").out


@pytest.mark.slow
def test_the_worker_of_celerys_own_fixture_registers_no_schedule(sqlite_url):
    program = f"""
from celery.contrib.testing.worker import start_worker
from batch_celery.engine import definitions
from {APP} import app, batch
with start_worker(app, perform_ping_check=False):
    print(definitions.registered(batch.repository, "close") is None, batch.schedules.report()[0].state)
"""
    env = os.environ | {"BATCH_DATABASE_URL": sqlite_url}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=90)
    assert "False UNREGISTERED" in done.stdout + done.stderr, done.stderr


def test_a_rolling_deploy_changes_and_removes_a_schedule_for_good(workers, sqlite_url):
    def start(when):
        env = {"WHEN": when, "BATCH_DATABASE_URL": sqlite_url}
        return workers.start(APP, env=env, pool="solo", args=["--queues=other"])

    with closing(build("never", sqlite_url)) as batch:

        def stored():
            return [(each.when, each.state) for each in batch.schedules.report("close")]

        batch.migrate()
        first = start("0 23 1 1 *")
        wait_until(lambda: stored() == [("0 23 1 1 *", "ACTIVE")], what="the first release")
        second = start("0 22 1 1 *")
        first.kill()
        late = start("0 23 1 1 *")
        late.wait_for_log("was changed after this worker's version")
        late.kill()

        start("never")
        assert stored() == [("0 22 1 1 *", "ACTIVE")]
        second.kill()
        wait_until(lambda: stored() == [("0 22 1 1 *", "REMOVED")], what="the removal")
        start("0 22 1 1 *").wait_for_log("was removed after this worker's version")
        assert stored() == [("0 22 1 1 *", "REMOVED")]
