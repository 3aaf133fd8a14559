"""When a schedule is due, and the declarations that are refused."""

from dataclasses import make_dataclass
from datetime import date, datetime, timedelta

import pytest
from celery import Celery
from celery.schedules import crontab

from batch_celery import Batch, DefinitionError, InvalidParameters, Tasklet


@pytest.fixture
def job():
    with Celery("times", broker="batch://", set_as_current=False) as app:
        yield Batch(app).job("close", Tasklet("close", lambda ctx: None))


def times(job, when, since, until, form="%d %H:%M%z", **options):
    schedule = job.schedule(when, **{"timezone": "Europe/Berlin"} | options)
    return [f"{due:{form}}".removesuffix("00") for due in schedule.times(since, until)]


@pytest.mark.parametrize(
    ("when", "since", "until", "expected"),
    [
        ("30 2 * * *", "2026-03-28", "2026-03-30", ["28 02:30+01", "29 03:00+02", "30 02:30+02"]),
        ("30 2 * * *", "2026-10-24", "2026-10-26", ["24 02:30+02", "25 02:30+02", "26 02:30+01"]),
        ("30 2 * * *", "2026-10-25T02:10+01:00", "2026-10-26", ["26 02:30+01"]),
        ("*/30 2 * * *", "2026-10-25", "2026-10-25", ["25 02:00+02", "25 02:30+02"]),
        ("0 */2 * * *", "2026-03-29", "2026-03-29T04:00", ["29 00:00+01", "29 03:00+02", "29 04:00+02"]),
        ("0 * * * *", "2026-10-25T01:30", "2026-10-25T03:00", ["25 02:00+02", "25 02:00+01", "25 03:00+01"]),
        (crontab(minute=0), "2026-10-25T01:30", "2026-10-25T03:00", ["25 02:00+02", "25 02:00+01", "25 03:00+01"]),
        (timedelta(hours=1), "2026-03-29T01:00", "2026-03-29T03:00", ["29 01:00+01", "29 03:00+02"]),
        (timedelta(days=1), "2026-03-29", "2026-03-30", ["29 00:00+01", "30 00:00+02"]),
        (timedelta(weeks=1), "2026-03-20", "2026-03-31", ["23 00:00+01", "30 00:00+02"]),
        ("0 6 LW * *", "2026-05-01", "2026-05-31", ["29 06:00+02"]),
    ],
)
def test_a_clock_change_neither_doubles_nor_drops_a_run(job, when, since, until, expected):
    assert times(job, when, since, until) == expected


@pytest.mark.parametrize("zone", ["America/Santiago", "Australia/Lord_Howe", "Atlantic/Azores", "America/Havana"])
@pytest.mark.parametrize("when", ["0 0 * * *", "15 2 * * *", "30 23 * * *", timedelta(days=1)], ids=str)
def test_a_daily_schedule_has_each_date_of_a_year_once(job, zone, when):
    days = [str(date(2026, 1, 1) + timedelta(number)) for number in range(365)]
    assert times(job, when, "2026-01-01", "2026-12-31", "%Y-%m-%d", timezone=zone) == days


def test_cron_wants_either_kind_of_day_and_celery_both(job):
    february = ("2026-02-01", "2026-02-14", "%d")
    assert times(job, "0 9 1-3 * mon", *february) == ["01", "02", "03", "09"]
    assert times(job, crontab(0, 9, day_of_week="mon", day_of_month="1-3"), *february, name="celery") == ["02"]


def test_the_default_zone_is_the_apps_even_if_that_is_set_later(job):
    schedule = job.schedule("0 23 * * *", skip={date(2026, 7, 1)})
    job.batch.app.conf.timezone = "Asia/Tokyo"
    assert [due.isoformat() for due in schedule.times("2026-07-01", "2026-07-02")] == ["2026-07-02T23:00:00+09:00"]


@pytest.mark.parametrize(
    ("when", "options", "said"),
    [
        ("0 25 * * *", {}, "Bad hour"),
        ("0 0 30 2 *", {}, "Bad day-of-month"),
        ("@daily", {}, "five fields"),
        ("0 0 23 * * *", {}, "five fields"),
        (3600, {}, "a timedelta"),
        (timedelta(0), {}, "whole seconds"),
        ("0 23 * * *", {"timezone": "Berlin"}, "names no time zone"),
        ("0 23 * * *", {"params": lambda: {"day": date.today()}}, "must take the time that was due"),
        ("0 23 * * *", {"skip": ["2026-12-25"]}, "container of dates"),
        ("0 23 * * *", {"skip": {datetime(2026, 12, 25)}}, "container of dates"),
        ("0 23 * * *", {"skip": iter([date(2026, 12, 25)])}, "container of dates"),
        ("0 23 * * *", {"after_previous": True}, '"ended", "completed" or None'),
        ("0 23 * * *", {"deadline": "06:00"}, "deadline must be"),
        ("0 23 * * *", {"name": "taken"}, "declared twice"),
    ],
)
def test_a_wrong_declaration_is_refused_at_import(job, when, options, said):
    job.schedule("0 1 * * *", name="taken")
    with pytest.raises(DefinitionError, match=said):
        job.schedule(when, **options)


def test_fixed_parameters_must_name_all_that_the_job_needs(job):
    daily = job.batch.job("daily", Tasklet("close", lambda ctx: None), params=make_dataclass("Day", [("day", date)]))
    with pytest.raises(DefinitionError, match="no value for the parameter 'day'"):
        daily.schedule("0 23 * * *")
    with pytest.raises(InvalidParameters, match="Did you mean 'day'"):
        daily.schedule("0 23 * * *", params={"days": date(2026, 3, 2)})


@pytest.mark.parametrize(
    ("since", "said"),
    [("2026-10-25T02:30", "twice or never"), ("2026-03-29T02:30", "twice or never"), ("1.3.26", "not a date")],
)
def test_a_range_must_be_unambiguous(job, since, said):
    with pytest.raises(InvalidParameters, match=said):
        times(job, "0 23 * * *", since, "2026-12-31")
