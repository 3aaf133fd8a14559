"""What a schedule launches, with time under the test's control."""

import re
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta

import pytest

from batch_celery import NotFound, signals
from batch_celery.pipelines import Pipeline
from batch_celery.queries import history_entries
from batch_celery.schedules.advancing import Advance


def test_a_failed_night_holds_the_next_until_it_is_restarted_or_abandoned(nights_everywhere):
    nights = nights_everywhere
    nights.schedule(after_previous="completed")
    nights.failing = {"03-03", "03-04"}
    nights.at("03-02 12:00")
    nights.at("03-05 23:00")

    report = nights.report
    assert nights.closed == ["03-02"]
    assert (report.missed, f"{report.next_due:%d %H}", report.last.status) == (2, "04 23", "FAILED")
    assert "Restart or abandon" in report.waiting_for[-1]
    assert nights.batch.purge(0) == 1

    nights.failing.remove("03-03")
    nights.batch.execution(report.last.execution_id).restart(here=True)
    nights.at("03-05 23:01")
    nights.batch.execution(nights.report.last.execution_id).abandon()
    nights.at("03-05 23:02")

    assert nights.closed == ["03-02", "03-03", "03-05"]
    assert nights.statuses == {"03-03": "COMPLETED", "03-04": "ABANDONED", "03-05": "COMPLETED"}
    assert [gap.due.day for gap in nights.report.gaps] == [4]
    assert nights.batch.purge(0) == 3
    assert nights.statuses == {"03-05": "COMPLETED"}, "the latest run stays"


@pytest.mark.parametrize(("after_previous", "launches"), [(None, 12), ("ended", 1)])
def test_processes_that_race_launch_each_time_once(nights_everywhere, after_previous, launches):
    nights = nights_everywhere
    schedule = nights.schedule(after_previous=after_previous)
    nights.at("03-01 12:00")
    nights.at("03-13 12:00", here=False)
    turns = [Advance(nights.batch.repository, nights.clock, schedule, 1) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(Advance.run, turns))

    assert sum(len(turn.launched) for turn in turns) == launches
    assert [each.params.day.day for each in nights.batch.executions("close")] == list(range(launches, 0, -1))


def test_a_time_that_comes_while_the_cursor_is_looked_at_is_not_slept_through(nights):
    class Slow:
        def __contains__(self, day):
            if moves:
                nights.at(moves.pop(), here=False)
            return False

    moves = []
    schedule = nights.schedule(skip=Slow())
    nights.at("03-02 12:00")
    moves.append("03-02 23:00")
    Advance(nights.batch.repository, nights.clock, schedule, 1).run()
    nights.batch.launcher.run_errands(every=True)
    assert nights.statuses == {"03-02": "RUNNING"}


def test_by_default_a_failed_night_is_a_gap_until_a_backfill_fills_it(nights):
    nights.schedule()
    nights.failing = {"03-02"}
    nights.at("03-02 12:00")
    nights.at("03-03 23:00")
    assert (nights.closed, nights.report.gap_count) == (["03-03"], 1)

    nights.failing = set()
    nights.schedules.backfill("close", "2026-03-02", "2026-03-03")
    nights.at("03-03 23:01")
    assert (nights.closed, nights.report.gap_count) == (["03-03", "03-02"], 0)


def test_a_night_that_fails_in_a_backfill_is_one_gap(nights_everywhere):
    nights = nights_everywhere
    nights.schedule()
    nights.failing = {"03-01", "03-02"}
    nights.at("03-02 12:00")
    nights.at("03-02 23:00")
    backfill = nights.schedules.backfill("close", "2026-03-01", "2026-03-02")
    nights.at("03-02 23:01")

    assert nights.report.gap_count == 2
    assert [(gap.due.day, gap.backfill_id) for gap in nights.report.gaps] == [(1, backfill.id), (2, backfill.id)]


def test_runs_by_hand_are_taken_over_and_register_nothing(nights):
    nights.schedule()
    nights.job.run({"day": date(2026, 3, 2)})
    nights.batch.purge(0)
    nights.job.run({"day": date(2026, 3, 3)})
    nights.failing = {"03-04"}
    nights.job.run({"day": date(2026, 3, 4)})
    nights.failing = set()
    running = nights.job.launch({"day": date(2026, 3, 5)})
    assert nights.report.state == "UNREGISTERED"

    nights.at("03-02 12:00")
    nights.at("03-06 23:00")
    assert nights.closed == ["03-02", "03-03", "03-04"]
    assert [run.launched for run in nights.schedules.runs()] == [False, False, True, False]
    assert f"the end of execution {running.id}" in nights.report.waiting_for[-1]

    running.stop()
    nights.at("03-06 23:01")
    assert list(nights.statuses.values()) == ["COMPLETED"] * 3 + ["STOPPED", "COMPLETED"]


def test_params_that_raise_hold_the_schedule_and_lose_no_day(nights):
    rates = {2: 1.0}
    nights.schedule(params=lambda due: {"day": due.date(), "rate": rates[due.day]})
    nights.at("03-02 12:00")
    nights.at("03-04 23:00")
    assert "cannot launch 2026-03-03 23:00:00+01:00. KeyError: 3" in nights.report.waiting_for[0]

    rates |= {3: 1.1, 4: 1.2}
    nights.at("03-04 23:01")
    assert nights.closed == ["03-02", "03-03", "03-04"]
    assert "KeyError: 3" not in str(nights.report.waiting_for)


def test_params_that_read_the_clock_launch_nothing(nights):
    nights.schedule(params=lambda due: {"day": date(2026, 3, 5)})
    nights.at("03-02 12:00")
    assert "could not launch 2026-03-02 23:00" in nights.report.waiting_for[-1]
    nights.at("03-05 09:00")
    assert nights.closed == []
    assert "whatever time is due" in nights.report.waiting_for[0]


def test_two_times_with_the_same_params_leave_a_gap(nights):
    nights.schedule("0 11,23 * * *")
    nights.at("03-02 09:00")
    nights.at("03-03 12:00")
    (gap,) = nights.report.gaps
    assert nights.closed == ["03-02", "03-03"]
    assert (gap.status, gap.due.hour) == ("REFUSED", 23)
    assert "those of 2026-03-02 11:00" in gap.note


def test_without_a_params_function_one_run_makes_up_a_long_outage(nights):
    nights.schedule(timedelta(seconds=2), params=None, name="often")
    nights.schedule("* * * * *", params={"day": "2026-01-01"}, name="fixed")
    nights.at("01-01 12:00")
    nights.at("12-01 12:00:03")
    nights.at("12-01 12:00:04")
    found = [(run.schedule, f"{run.due:%m %M:%S}", run.launched) for run in nights.schedules.runs()]
    assert found == [("fixed", "12 00:00", True), ("often", "12 00:02", True), ("often", "12 00:04", True)]


def test_a_pipeline_runs_its_members_at_each_time(nights):
    Pipeline(nights.batch, "night", [nights.job]).schedule("0 23 * * *")
    for moment in ("03-02 12:00", "03-03 12:00", "03-04 12:00"):
        nights.at(moment)
    assert len(nights.closed) == 2


def test_a_restarted_night_is_not_said_to_wait_for_a_rerun(nights):
    nights.failing = {"03-03"}
    failed = Pipeline(nights.batch, "night", [nights.job]).run({"day": "2026-03-03"})

    [reason] = failed.restart().waiting_for
    assert "no worker is running" in reason


def test_a_pause_is_made_up_unless_the_operator_skips_it(nights):
    nights.schedule(skip={date(2026, 3, 5)})
    with pytest.raises(NotFound, match="no schedule in use"):
        nights.schedules.pause("close")
    nights.at("03-02 12:00")
    nights.schedules.pause("close", by="ops", reason="audit")
    nights.at("03-04 12:00")
    assert (nights.closed, nights.report.state, nights.report.missed) == ([], "PAUSED", 2)
    assert re.match(r"It was paused by ops at \S+ \S+ CES?T: audit\. ", nights.report.waiting_for[0])
    nights.schedules.resume("close")
    nights.at("03-04 12:01")

    nights.schedules.pause(nights.job)
    nights.at("03-07 12:00")
    nights.schedules.resume(nights.job, skip_missed=True, by="ops")
    nights.at("03-07 23:00")
    assert nights.closed == ["03-02", "03-03", "03-07"]
    assert [(gap.due.day, gap.note) for gap in nights.report.gaps] == [(4, "Skipped by ops."), (6, "Skipped by ops.")]
    entries = [
        (each.action, each.by, each.reason) for each in history_entries.of_job(nights.batch.repository, "close", 50)
    ]
    assert ("pause schedule", "ops", "audit") in entries
    assert ("launch", "schedule", "due 2026-03-07 23:00:00+01:00") in entries


def test_a_receiver_gets_the_deadline_by_the_tests_clock_even_in_the_future(nights):
    heard = []

    def receive(deadline, **_):
        heard.append(deadline.isoformat())

    nights.schedule(deadline=timedelta(hours=7))
    signals.job_late.connect(receive)
    try:
        for moment in ("2037-03-28 12:00+01:00", "2037-03-29 12:00+02:00"):
            nights.clock.set(datetime.fromisoformat(moment), here=True)
    finally:
        signals.job_late.disconnect(receive)
    assert heard == ["2037-03-29T07:00:00+02:00"]


def test_each_late_night_is_reported_once_launched_or_not(nights, late):
    nights.schedule(after_previous="completed", deadline=timedelta(hours=7), skip={date(2026, 3, 4)})
    nights.failing = {"03-03"}
    for moment in ("03-02 12:00", "03-02 23:00", "03-03 23:00", "03-04 05:59"):
        nights.at(moment)
    assert late == []
    for moment in ("03-04 06:00", "03-06 06:00", "03-06 07:00"):
        nights.at(moment)
    assert late == [("03-03", "FAILED"), ("03-05", None)]

    nights.failing = set()
    nights.batch.execution(nights.report.last.execution_id).restart(here=True)
    nights.at("03-06 23:00")
    nights.at("03-08 12:00")
    assert late[2:] == [("03-07", "COMPLETED")]


@pytest.mark.parametrize(
    ("old", "changed_at", "new", "closed"),
    [
        ("0 23 * * *", "03-03 22:30", "0 22 * * *", ["03-02", "03-03", "03-04"]),
        ("0 22 * * *", "03-03 22:30", "0 23 * * *", ["03-02", "03-03", "03-04"]),
        ("0 23 * * mon", "03-04 12:00", "0 23 * * *", ["03-02", "03-04"]),
    ],
)
def test_a_change_of_time_neither_drops_nor_adds_a_day(nights, old, changed_at, new, closed):
    nights.schedule(old)
    nights.at("03-02 12:00")
    nights.at(changed_at)
    nights.deploy(new)
    nights.at(changed_at)
    nights.at("03-04 23:30")
    assert (nights.closed, nights.report.gaps) == (closed, [])


def test_an_older_version_comes_back_only_on_request(nights):
    for when in ("0 23 * * *", "0 22 * * *", "0 23 * * *"):
        nights.deploy(when)
        nights.at("03-02 12:00")
    nights.at("03-03 12:00")
    assert (nights.report.when, nights.closed) == ("0 22 * * *", [])
    assert "--sync close" in nights.report.waiting_for[-1]

    nights.schedules.sync("close")
    nights.at("03-03 12:01")
    assert (nights.report.when, nights.closed) == ("0 23 * * *", ["03-02"])

    nights.job.schedules.clear()
    nights.schedules.sync("close")
    nights.deploy()
    nights.at("03-05 12:00")
    assert (nights.report.state, nights.closed) == ("REMOVED", ["03-02"])
    nights.schedules.sync("close")
    nights.at("03-05 23:00")
    assert (nights.closed, nights.report.gap_count) == (["03-02", "03-05"], 2)


def test_a_holiday_counts_as_it_stands_on_the_day(nights):
    holidays = {date(2026, 3, 2), date(2026, 3, 3)}
    nights.schedule(skip=holidays)
    nights.at("03-02 12:00")
    nights.at("03-03 12:00")
    holidays.clear()
    holidays.add(date(2026, 3, 4))
    nights.at("03-05 23:00")
    assert nights.closed == ["03-03", "03-05"]
