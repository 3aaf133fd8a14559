from datetime import UTC, datetime, time, timedelta

import pytest
import sqlalchemy as sa

from batch_celery import DefinitionError, Limit, signals
from batch_celery.alerts import deadlines, lateness
from batch_celery.alerts.tables import deadlines as table
from batch_celery.pipelines import Pipeline
from batch_celery.repository.schema import units
from tests.alerts.support import NOTHING, age, errands_in, flaky

HOUR = timedelta(hours=1)


@pytest.fixture
def late(connect):
    found = []
    connect(signals.job_late, lambda sender, execution, due, deadline, **_: found.append((sender, execution, due)))
    return found


def pass_deadlines(batch):
    age(batch, table.c.deadline_at, by=HOUR)
    age(batch, units.c.wake_at, by=HOUR)
    batch.launcher.run_errands()


def late_executions(batch):
    return [each.execution_id for each in lateness.late_runs(batch.repository)]


def test_a_run_is_late_once_whatever_kept_it_from_completing(batch, late):
    quick = batch.job("quick", flaky(1), deadline=HOUR)
    assert [quick.run().status, quick.run().status] == ["FAILED", "COMPLETED"]
    assert errands_in(batch) == []
    slow = batch.job("slow", flaky(3), deadline=HOUR)
    slow.run()
    restarted = slow.run()
    waiting = Pipeline(batch, "night", [quick], deadline=3600).launch()
    assert (late, late_executions(batch), lateness.by_job(batch.repository)) == ([], [], {})

    pass_deadlines(batch)

    assert late == [("slow", restarted, None), ("night", waiting, None)]
    overdue = lateness.by_job(batch.repository)
    assert sorted(overdue) == ["night", "slow"] and overdue["slow"].runs == 1 and overdue["slow"].overdue_by >= 3599

    slow.run()
    completed = slow.run()
    waiting.stop().abandon()
    pass_deadlines(batch)

    assert len(late) == 2
    assert sorted(late_executions(batch)) == [waiting.id, completed.id]
    assert lateness.by_job(batch.repository) == {"night": (1, 0), "slow": (1, 0)}
    batch.purge(0)
    with batch.repository.read() as connection:
        assert connection.execute(sa.select(table)).all() == []


def test_a_run_that_completes_late_is_reported_although_no_process_saw_the_deadline_pass(sqlite_batch, connect):
    heard = []
    connect(signals.job_late, lambda execution, deadline, **_: heard.append((execution, deadline)))

    execution = sqlite_batch.job("close", NOTHING, deadline=1e-3).run()

    [(found, deadline)] = heard
    assert found == execution and execution.created_at <= deadline <= execution.ended_at


def test_a_run_that_a_limit_holds_back_is_late_too(sqlite_batch, late):
    job = sqlite_batch.job("close", NOTHING, deadline=HOUR, limits=[Limit(1)])
    first, held = job.launch(new=True), job.launch(new=True)
    assert "limit" in " ".join(held.waiting_for).lower()

    pass_deadlines(sqlite_batch)

    assert late == [("close", first, None), ("close", held, None)]


def test_a_due_time_is_late_once_whether_or_not_it_is_launched(batch, late):
    job, due = batch.job("close", NOTHING, deadline=2 * HOUR), datetime(2026, 3, 2, 22, tzinfo=UTC)

    def watch(execution, due):
        instance_id, which = execution and execution.record.instance_id, deadlines.Due("default", due, "UTC")
        batch.repository.transact(lambda tx: deadlines.watch(tx, "close", instance_id, due + HOUR, which))

    for _ in range(2):
        watch(None, due)
        batch.launcher.run_errands()
    assert (late, late_executions(batch)) == ([("close", None, due)], [None])

    execution = job.launch()
    watch(execution, due)
    pass_deadlines(batch)
    assert (len(late), late_executions(batch)) == (1, [execution.id])

    # The schedule's deadline is earlier than the job's own.
    second, due = job.launch(new=True), due + 24 * HOUR
    watch(second, due)
    batch.launcher.run_errands()
    assert (late[1:], errands_in(batch)) == ([("close", second, due)], [])

    # It has met the job's own deadline by the time that the schedule's is looked at.
    third, due = job.run(new=True), due + 24 * HOUR
    watch(third, due)
    batch.launcher.run_errands()
    assert late[2:] == [("close", third, due)]


def test_a_run_that_is_abandoned_in_time_is_not_late(sqlite_batch, late):
    sqlite_batch.job("close", flaky(1), deadline=HOUR).run().abandon()
    pass_deadlines(sqlite_batch)
    assert (late, late_executions(sqlite_batch)) == ([], [])


@pytest.mark.parametrize("deadline", [0, -1, "soon", time(6), datetime(2026, 1, 1), 1e18])
def test_a_deadline_is_a_length_of_time(sqlite_batch, deadline):
    with pytest.raises(DefinitionError, match="deadline of job 'close', which counts from its launch"):
        sqlite_batch.job("close", NOTHING, deadline=deadline)
