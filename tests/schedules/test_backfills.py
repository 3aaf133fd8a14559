"""Backfills, run in this process. test_workers.py has them side by side."""

from datetime import date

import pytest

from batch_celery import InvalidAction, InvalidParameters, NotFound
from batch_celery.engine import last_runs


def backfill(nights, since="2026-03-02", until="2026-03-04", **options):
    begun = nights.schedules.backfill("close", since, until, **options)
    nights.at("04-01 12:00")
    return begun.progress


def test_it_passes_over_what_completed_and_restarts_what_failed(nights_everywhere):
    nights = nights_everywhere
    nights.schedule()
    nights.at("04-01 12:00")
    nights.job.run({"day": date(2026, 3, 2)})
    nights.failing = {"03-03"}
    first = backfill(nights)
    assert (first.status, first.completed, first.passed_over, first.failed) == ("FAILED", 2, 1, 1)

    nights.failing = set()
    assert backfill(nights).status == "COMPLETED"
    assert nights.closed == ["03-02", "03-04", "03-03"]
    assert len({each.record.instance_id for each in nights.batch.executions("close")}) == 3

    assert nights.batch.purge(0) == 4
    assert nights.schedules.backfills() == []
    assert backfill(nights).passed_over == 3


def test_days_that_a_later_one_has_covered_run_only_if_asked_again(nights):
    def read_last_run(execution):
        last_runs.of_instance(nights.batch.repository, "close", execution.record.instance_id)

    nights.schedule()
    nights.at("04-01 12:00")
    nights.failing = {"03-03"}
    backfill(nights, "2026-03-03", "2026-03-04")
    nights.failing = set()
    read_last_run(nights.batch.executions("close")[0])

    assert backfill(nights, "2026-03-02", "2026-03-03", again=True).status == "COMPLETED"
    assert nights.closed == ["03-04", "03-02", "03-03"]
    for each in nights.batch.executions("close")[:2]:  # The day that had failed, and the one that had never run.
        read_last_run(each)


def test_a_purge_of_some_of_its_runs_changes_neither_its_counts_nor_its_status(nights):
    nights.schedule()
    nights.at("04-01 12:00")
    nights.failing = {"03-03"}
    before = backfill(nights)

    assert nights.batch.purge(0) == 2
    assert (before.completed, nights.schedules.backfills()[0].progress) == (2, before)


def test_again_runs_new_instances_and_a_failed_one_of_those_is_restarted(nights):
    nights.schedule()
    nights.at("04-01 12:00")
    backfill(nights, until="2026-03-03")
    nights.closed.clear()
    nights.failing = {"03-03"}
    assert backfill(nights, again=True).status == "FAILED"
    assert nights.statuses == {"03-02": "COMPLETED", "03-03": "FAILED", "03-04": "COMPLETED"}

    nights.failing = set()
    assert backfill(nights).passed_over == 2
    assert nights.closed == ["03-02", "03-04", "03-03"]


def test_it_ends_at_a_failure_if_each_night_needs_the_last(nights):
    nights.schedule(after_previous="completed")
    nights.at("04-01 12:00")
    nights.failing = {"03-03"}
    assert (backfill(nights).status, nights.closed) == ("FAILED", ["03-02"])


def test_a_time_that_cannot_be_launched_fails_the_backfill_and_not_the_others(nights):
    nights.schedule(params=lambda due: {"day": due.date(), "share": 1 / (due.day - 3)})
    nights.at("04-01 12:00")
    assert (backfill(nights).status, nights.closed) == ("FAILED", ["03-02", "03-04"])
    assert "ZeroDivisionError" in nights.schedules.backfills()[0].runs[1].note


def test_the_same_request_joins_it_and_a_stop_ends_it(nights):
    nights.schedule()
    nights.at("04-01 12:00")
    first, second = (nights.schedules.backfill("close", "2026-03-30", "2026-04-30", again=True) for _ in range(2))
    assert (first.id, first.progress.total) == (second.id, 2), "it does not reach into the future"
    assert "No running worker" in first.waiting_for[0]

    first.stop()
    nights.at("04-01 12:01")
    assert (second.wait(0).status, nights.closed) == ("STOPPED", [])
    with pytest.raises(InvalidAction, match="nothing to stop"):
        first.stop()
    nights.batch.purge(3600)
    assert len(nights.schedules.backfills()) == 1
    nights.batch.purge(0)
    assert nights.schedules.backfills() == []


def test_a_doubtful_request_stores_nothing(nights):
    with pytest.raises(NotFound, match=r"job\.schedule"):
        backfill(nights)
    nights.schedule(name="nightly")
    nights.schedule(params=None, name="plain")
    nights.at("04-01 12:00")
    for error, said, options in [
        (NotFound, "Choose one", {"name": None}),
        (InvalidAction, "same parameters", {"name": "plain"}),
        (InvalidAction, "has 3,655 runs", {"since": "2016-03-02"}),
        (InvalidParameters, "Swap them", {"since": "2026-03-05"}),
        (InvalidParameters, "has not been due", {"since": "2026-05-01", "until": "2026-05-02"}),
        (InvalidParameters, "parallel must be", {"parallel": 0}),
    ]:
        with pytest.raises(error, match=said):
            backfill(nights, **{"name": "nightly"} | options)
    assert nights.schedules.backfills() == []
