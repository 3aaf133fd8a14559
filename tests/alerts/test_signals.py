"""Which signals are sent, without workers. test_workers.py has those."""

import logging

import pytest
import sqlalchemy as sa

from batch_celery import Flow, JobStep, Partitioned, Tasklet, signals, stop
from batch_celery.pipelines import Member, Pipeline
from batch_celery.repository.schema import subscriptions, units
from tests.alerts.support import NOTHING, age, errands_in, flaky
from tests.waiting.crank import Crank


def on_each_extension(batch, hook, **options):
    def call(tx):
        for extension in batch.repository.extensions:
            getattr(extension, hook)(tx, batch.jobs, **options)

    batch.repository.transact(call)


def test_each_ending_is_sent_once_before_run_returns(batch, heard):
    job = batch.job("close", flaky(1))
    halting = batch.job("halting", Flow(NOTHING).on(NOTHING, {"*": stop(restart_at=NOTHING)}))

    failed, completed, stopped = job.run(), job.run(), halting.run()
    stopped.abandon()
    batch.launcher.run_errands()

    assert heard == [
        ("job_failed", "close", failed.id),
        ("job_completed", "close", completed.id),
        ("job_stopped", "halting", stopped.id),
    ]
    assert errands_in(batch) == []


def test_children_members_and_pipelines_are_heard_too(sqlite_batch, heard, connect):
    child = sqlite_batch.job("child", NOTHING)
    parent, broken = sqlite_batch.job("parent", JobStep("call", child)), sqlite_batch.job("broken", flaky(9))
    night = Pipeline(sqlite_batch, "night", [parent, Member(broken, after=parent)])
    members = []
    connect(signals.job_failed, lambda execution, **_: members.extend(each.path for each in execution.members), night)

    night.run()

    assert [each[:2] for each in heard] == [
        ("job_completed", "child"),
        ("job_completed", "parent"),
        ("job_failed", "broken"),
        ("job_failed", "night"),
    ]
    assert members == ["", "parent", "broken"]


def test_a_receiver_that_raises_changes_nothing_for_the_job_or_the_others(sqlite_batch, connect, caplog):
    calls = []
    connect(signals.job_completed, lambda **_: 1 / 0)
    connect(signals.job_completed, lambda execution, **_: calls.append(execution.status))

    assert sqlite_batch.job("close", NOTHING).run().status == "COMPLETED"

    assert calls == ["COMPLETED"]
    assert errands_in(sqlite_batch) == []
    assert [each.exc_info[0] for each in caplog.records if each.levelno == logging.ERROR] == [ZeroDivisionError]


def test_a_signal_that_is_cut_off_comes_again_with_pauses_and_not_for_ever(sqlite_batch, connect, caplog):
    calls = []

    def leave(**_):
        calls.append(1)
        raise SystemExit

    connect(signals.job_completed, leave)
    assert sqlite_batch.job("close", NOTHING).run().status == "COMPLETED"
    assert errands_in(sqlite_batch) == ["job_completed"] and 2 <= len(calls) < 11

    for _ in range(12):
        Crank(sqlite_batch).wake()

    assert (len(calls), errands_in(sqlite_batch)) == (11, [])
    assert "close.job_completed was given up" in caplog.text
    [_, entry] = sqlite_batch.executions()[0].history
    assert (entry.action, entry.detail) == ("drop signal", "job_completed") and "cut off 11 times" in entry.reason


def test_a_job_that_no_receiver_is_for_queues_nothing(sqlite_batch, connect):
    connect(signals.job_completed, lambda **_: None, "other")
    connect(signals.job_failed, lambda **_: None)
    statements = []
    sqlite_batch.job("close", NOTHING).launch()
    sa.event.listen(sa.Engine, "before_cursor_execute", note := lambda *call: statements.append(call[2]))
    try:
        Crank(sqlite_batch).run()
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)

    assert any(each.startswith("UPDATE batch_execution") for each in statements)
    assert [each for each in statements if each.startswith(("INSERT", "SELECT batch_subscription"))] == []


def test_a_process_without_receivers_queues_what_a_worker_has_registered(batch, caplog):
    job, calls = batch.job("close", NOTHING), []

    def receiver(execution, **_):
        calls.append(execution.id)

    signals.job_stopped.connect(receiver, sender=job)
    on_each_extension(batch, "registered", temporary=False)
    signals.job_stopped.disconnect(receiver, sender=job)
    on_each_extension(batch, "registered", temporary=False)  # An older worker starts.
    on_each_extension(batch, "upkeep")

    execution = job.launch().stop()
    batch.launcher.run_errands()
    assert errands_in(batch) == ["job_stopped"]
    signals.job_stopped.connect(receiver)
    batch.launcher.run_errands()
    signals.job_stopped.disconnect(receiver)
    assert calls == [execution.id]

    # No worker has had the receiver for two days.
    unheard = job.launch().stop()
    age(batch, subscriptions.c.renewed_at)
    age(batch, units.c.offer_at)
    on_each_extension(batch, "upkeep")
    job.launch().stop()
    assert errands_in(batch) == []
    assert [(each.execution_id, each.detail) for each in unheard.history if each.action == "drop signal"] == [
        (unheard.id, "job_stopped")
    ]
    assert "Dropped 1 job_stopped signals of job 'close'" in caplog.text


def test_a_late_signal_that_nobody_receives_is_dropped_into_the_history(batch):
    execution = batch.job("close", NOTHING, deadline=3600).launch()
    for column in (units.c.wake_at, units.c.offer_at):
        age(batch, column, units.c.kind == "errand")
    on_each_extension(batch, "upkeep")

    assert (errands_in(batch), execution.history[-1].detail) == ([], "job_late")


def test_run_sends_a_signal_in_the_middle_of_a_long_plan(sqlite_batch, heard):
    sqlite_batch.app.conf.batch_poll_interval = 1e-6
    other, seen = sqlite_batch.job("other", NOTHING), []

    def work(ctx):
        seen.append(len(heard))
        if len(seen) == 1:
            other.launch().stop()

    sqlite_batch.job("long", Partitioned(Tasklet("work", work), lambda ctx, size: {name: {} for name in "abc"})).run()

    assert seen == [0, 1, 1]


@pytest.mark.parametrize("purged", [False, True])
def test_a_receiver_may_act_and_a_purged_execution_is_passed_over(sqlite_batch, connect, purged):
    connect(signals.job_stopped, lambda execution, **_: execution.restart())
    execution = sqlite_batch.job("close", NOTHING).launch().stop()
    if purged:
        execution.abandon()
        assert sqlite_batch.purge(0) == 1

    sqlite_batch.launcher.run_errands()

    assert errands_in(sqlite_batch) == []
    assert [each.history[-1].by for each in sqlite_batch.executions(limit=1)] == ["job_stopped of close"] * (not purged)


@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_a_job_ends_while_a_starting_worker_holds_its_subscriptions(batch, connect):
    connect(signals.job_stopped, lambda **_: None)
    execution = batch.job("close", NOTHING).launch()
    on_each_extension(batch, "registered", temporary=False)

    with batch.repository.main.transaction() as connection:
        connection.execute(sa.select(subscriptions).with_for_update())
        assert execution.stop().ended_at is not None

    assert errands_in(batch) == ["job_stopped"]
