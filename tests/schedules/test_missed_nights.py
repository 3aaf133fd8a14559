"""A night that does not run is made up or reported, whatever kept it from running."""

from datetime import date, timedelta
from types import SimpleNamespace

import pytest

from batch_celery.alerts import lateness
from batch_celery.engine import sleeping
from batch_celery.engine.extensions import errands_of
from batch_celery.engine.units import ERRAND
from batch_celery.model.step_keys import step_key
from batch_celery.repository.schema import units
from batch_celery.schedules import checking
from batch_celery.schedules.lateness import overdue

HOUR = timedelta(hours=1)


@pytest.fixture
def check(nights, monkeypatch):
    """Moves the clock, and runs the pending check as the only worker would, if it had this process's code."""
    repository = nights.batch.repository

    def survey(_):
        own = errands_of(repository.extensions, nights.batch.jobs, every=True)
        return [SimpleNamespace(steps={"close": [step_key(name, ERRAND, None) for _, name in own]})]

    def check(moment):
        nights.at(moment, here=False)
        repository.transact(lambda tx: sleeping.wake_now(tx, units.c.step_name == checking.NAME))
        nights.batch.launcher.run_errands(every=True)

    monkeypatch.setattr(checking, "nodes", SimpleNamespace(survey=survey))
    return check


def overdue_by(nights):
    return lateness.by_job(nights.batch.repository)["close"].overdue_by


def test_two_schedules_that_are_due_together_are_each_late_on_their_own_day(nights, late):
    for name in ("north", "south"):
        nights.schedule("30 0 * * *", name=name, deadline=HOUR)
    nights.at("03-02 12:00")
    nights.schedules.pause("close")
    nights.at("03-03 02:00")
    assert late == [("03-03", None)] * 2


@pytest.mark.parametrize("way_on", ["skip", "remove", "one run for all"])
def test_a_late_time_that_will_get_no_run_is_overdue_no_longer(nights, way_on):
    nights.schedule(deadline=HOUR, **({"params": None} if way_on == "one run for all" else {}))
    nights.at("03-02 12:00")
    nights.schedules.pause("close")
    nights.at("03-04 12:00")
    assert overdue_by(nights) > 0

    nights.schedules.resume("close", skip_missed=way_on == "skip")
    if way_on == "remove":
        nights.job.schedules.clear()
        nights.schedules.sync("close")
    nights.at("03-04 12:01")
    assert overdue_by(nights) == 0


def test_lateness_shows_while_no_worker_is_up(nights_everywhere):
    nights, repository = nights_everywhere, nights_everywhere.batch.repository
    nights.schedule("0 23 1 1 *", deadline=timedelta(days=3000))
    nights.at("01-01 12:00")
    assert overdue(repository) == {"close": 0}

    nights.deploy("0 23 1 1 *", deadline=HOUR)
    nights.at("01-01 12:00")
    unlaunched = overdue(repository)["close"]
    nights.at("01-01 23:00", here=False)
    nights.batch.launcher.run_errands(every=True)
    assert nights.statuses == {"01-01": "RUNNING"}
    assert 0 < unlaunched <= overdue(repository)["close"]


def test_each_night_after_a_rollback_is_late_until_it_is_made_up(nights, check, late):
    options = {"deadline": HOUR, "skip": {date(2026, 3, 3)}}
    for when in ("0 21 * * *", "0 22 * * *", "0 21 * * *"):
        nights.deploy(when, **options)
        nights.at("03-02 12:00")
    for day in (2, 3, 4):
        check(f"03-0{day} 23:00")
    assert late == [("03-02", None), ("03-04", None)]

    nights.schedules.sync("close")
    nights.at("03-04 23:01")
    assert (nights.closed, overdue_by(nights)) == (["03-02", "03-04"], 0)


@pytest.mark.parametrize(("after_previous", "closed"), [("completed", ["03-02", "03-03", "03-04"]), ("ended", [])])
def test_the_nights_while_older_code_had_removed_it(nights, check, late, caplog, after_previous, closed):
    options = {"deadline": HOUR / 2, "after_previous": after_previous}
    nights.schedule(**options)
    nights.at("03-02 12:00")
    nights.job.schedules.clear()
    check("03-02 12:01")
    assert nights.report.state == "ACTIVE"
    check("03-02 12:02")
    assert nights.report.state == "REMOVED"

    nights.deploy(**options)
    check("03-03 23:30")
    assert late == [("03-03", None)]

    nights.at("03-05 12:00", here=False)
    nights.schedules.sync("close")
    nights.at("03-05 12:00")
    assert (nights.closed, late[-1][0], overdue_by(nights)) == (closed, "03-04", 0)
    assert ("--from 2026-03-02T23:00:00+01:00 --to 2026-03-04T23:00" in caplog.text) == (not closed)


def test_a_worker_that_does_not_import_it_reports_it_late_and_removes_nothing(nights, check, late):
    nights.schedule(deadline=HOUR).module = "this"  # It exists, and nothing has imported it.
    nights.at("03-02 12:00")
    nights.job.schedules.clear()
    for moment in ("03-02 12:01", "03-02 12:02", "03-03 00:00"):
        check(moment)
    assert (nights.report.state, late) == ("ACTIVE", [("03-02", None)])
