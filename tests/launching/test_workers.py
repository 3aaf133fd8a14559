"""Launching for stock workers, from processes that have none of the jobs' code unless they say so."""

import os
import signal
import sys
from datetime import date

import pytest
from celery import chain, group

from batch_celery import AlreadyComplete, InvalidParameters, NotFound
from tests.flows.sites import open_site
from tests.launching.shop_app import Day, note_day
from tests.steps.ledger import Base
from tests.support.processes import ROOT, Process
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

APP = "tests.launching.shop_app"
MODES = {
    "broker": ("postgresql", "redis"),
    "database-sqlite": ("sqlite", "batch"),
    "database-postgresql": ("postgresql", "batch"),
}

DIES_AFTER_COMMIT = f"""
import os, signal, sqlalchemy as sa
from {APP} import Entry, batch

with sa.create_engine(os.environ["BATCH_DATABASE_URL"]).begin() as connection:
    batch.jobs["count"].launch(connection=connection)
    connection.execute(sa.insert(Entry).values(id=1))
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module", params=MODES)
def site(request):
    with open_site(request, *MODES[request.param]) as site:
        Base.metadata.create_all(site.db)
        site.workers.start(APP, env=site.env, concurrency=2)
        yield site


@pytest.fixture
def python(site, tmp_path):
    started = []

    def start(*arguments):
        env = os.environ | site.env | {"PYTHONPATH": str(ROOT)}
        started.append(Process([sys.executable, *arguments], tmp_path / "python.log", env=env, cwd=tmp_path))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        print(process.log())


def test_a_job_is_launched_by_name_with_its_types_and_defaults(site):
    execution = site.batch.launch("report", {"day": "2026-03-04"}).wait(60)

    assert (execution.status, execution.job_state) == ("COMPLETED", {"day": date(2026, 3, 4)})
    with pytest.raises(AlreadyComplete):
        site.batch.launch("report", {"day": date(2026, 3, 4), "copies": "1"})


def test_a_bad_launch_by_name_is_refused_as_early_as_it_can_be(site):
    with pytest.raises(NotFound, match="Did you mean 'report'"):
        site.batch.launch("reprot")
    with pytest.raises(InvalidParameters, match="day='soon'"):
        site.batch.launch("report", {"day": "soon"})

    failed = site.batch.launch("report", {"day": "2026-03-05", "copies": 0}).wait(60)

    assert (failed.status, failed.job_state) == ("FAILED", {})
    assert "copies must be at least 1" in failed.error.message


def test_a_celery_task_runs_as_a_step(site):
    assert site.batch.launch("doubling", {"number": 21}).wait(60).steps["double"].state == {"result": 42}


def test_a_crash_just_after_the_callers_commit_still_runs_the_job(site, python):
    assert python("-c", DIES_AFTER_COMMIT).wait(timeout=60) == -signal.SIGKILL

    (execution,) = site.batch.executions("count")
    assert execution.wait(60).job_state == {"entries": 1}


def test_beat_launches_a_new_instance_or_computed_parameters_each_time(site, python):
    def completed(job):
        return site.batch.executions(job, status="COMPLETED", limit=1_000)

    python("-m", "celery", "-A", APP, "beat")

    wait_until(lambda: min(len(completed("tick")), len(completed("daily"))) >= 3, what="three of each job")
    ticks, days = completed("tick"), [each.job_state["day"] for each in completed("daily")]
    assert len({each.record.instance_id for each in ticks}) == len(ticks)
    assert len(set(days)) == len(days)


@pytest.mark.parametrize("site", ["broker"], indirect=True)
def test_a_launch_takes_its_place_in_a_canvas_among_the_apps_own_tasks(site):
    app, result = site.batch.app, site.folder / "launched"
    daily = site.batch.job("daily", note_day, params=Day)
    days = [date(2030, 1, day) for day in (1, 2, 3)]

    chain(app.signature("double", [1]), daily.s({"day": days[0]}), app.signature("note", [str(result)])).delay()
    group(daily.s({"day": day}) for day in days[1:]).delay()

    wait_until(result.exists, what="the end of the chain")
    assert site.batch.execution(int(result.read_text())).wait(60).job_state == {"day": days[0]}
    wait_until(lambda: {*days} <= {each.params.day for each in site.batch.executions("daily", status="COMPLETED")})


@pytest.mark.parametrize("site", ["broker"], indirect=True)
def test_a_chain_that_is_sent_twice_makes_two_new_instances(site):
    day = date(2031, 1, 1)
    report = site.batch.job("report", note_day, params=Day)
    twice = chain(site.batch.app.signature("double", [1]), report.s({"day": day}, new=True))

    twice.delay()
    twice.delay()

    wait_until(lambda: [each.params.day for each in site.batch.executions("report")].count(day) == 2)
