"""Who did what."""

import getpass

import pytest
import sqlalchemy as sa

from batch_celery import AlreadyRunning, InvalidAction, JobStep, Tasklet
from batch_celery.engine import history, stopping
from batch_celery.pipelines import Pipeline
from batch_celery.queries import history_entries
from tests.alerts.support import NOTHING, flaky


@pytest.fixture(autouse=True)
def user(monkeypatch):
    monkeypatch.setenv("LOGNAME", "ops")
    monkeypatch.delenv("SUDO_USER", raising=False)


def told(execution):
    return [(each.action, each.by, each.reason) for each in execution.history]


def test_an_instance_has_one_history_until_it_is_purged(batch):
    job = batch.job("close", NOTHING)
    first = job.launch(reason="month's end \0 ü, at postgresql://me:secret@db/x")
    with pytest.raises(AlreadyRunning):
        job.launch(by="nobody")
    second = first.stop(by="night shift", reason="wrong rates").restart(by=17)
    second.stop().abandon(by="audit").abandon(by="again")
    batch.repository.transact(lambda tx: history.record(tx, "pause", "close"))

    assert (
        told(first)
        == told(second)
        == [
            ("launch", "ops", "month's end \\x00 ü, at postgresql://me:***@db/x"),
            ("stop", "night shift", "wrong rates"),
            ("restart", "17", None),
            ("stop", "ops", None),
            ("abandon", "audit", None),
        ]
    )
    assert [each.execution_id for each in first.history] == [first.id] * 2 + [second.id] * 3
    assert first.created_at <= first.history[0].at <= first.history[1].at <= first.ended_at
    assert len(history_entries.of_job(batch.repository, "close", 50)) == 6
    batch.purge(0)
    assert history_entries.of_job(batch.repository, "close", 50) == []


def test_a_launch_that_is_rolled_back_leaves_no_entry(batch, db):
    job = batch.job("close", NOTHING)
    batch.migrate()
    with db.connect() as connection, connection.begin() as transaction:
        connection.execute(sa.select(1))
        job.launch(connection=connection)
        transaction.rollback()

    assert history_entries.of_job(batch.repository, "close", 50) == []


def test_a_stop_that_another_process_applies_later_is_recorded_once_for_who_asked(sqlite_batch, monkeypatch):
    execution = sqlite_batch.job("close", NOTHING).launch()
    with monkeypatch.context() as patch:
        patch.setattr(stopping, "apply_requests", lambda *_: None)  # as when its row is locked
        execution.stop(by="night shift", reason="wrong rates")

    with history.acting("a worker"):
        sqlite_batch.repository.transact(lambda tx: stopping._apply(execution.id, tx))  # It dies before it tidies up.
        stopping.apply_requests(sqlite_batch.repository, [execution.id])

    assert told(execution)[1:] == [("stop", "night shift", "wrong rates")]


def test_what_a_job_or_pipeline_launches_is_recorded_as_its_doing(sqlite_batch):
    child, other = sqlite_batch.job("child", NOTHING), sqlite_batch.job("other", NOTHING)
    parent = sqlite_batch.job("parent", JobStep("call", child))
    starter = sqlite_batch.job("starter", Tasklet("start", lambda ctx: other.launch() and None))

    night = Pipeline(sqlite_batch, "night", [parent, starter]).run(by="cron", reason="as usual")

    of = {each.job_name: each for each in sqlite_batch.executions()}
    assert told(night) == [("launch", "cron", "as usual")]
    assert told(of["parent"]) == [("launch", f"pipeline night (execution {night.id})", None)]
    assert told(of["child"]) == [("launch", f"job parent (execution {of['parent'].id})", None)]
    assert told(of["other"]) == [("launch", f"job starter (execution {of['starter'].id})", None)]


def test_the_user_of_a_process(sqlite_batch, monkeypatch):
    job = sqlite_batch.job("close", flaky(0))
    assert told(sqlite_batch.execution(job.s(new=True).delay().get())) == [("launch", "task batch.launch", None)]
    monkeypatch.setenv("SUDO_USER", "admin")
    assert told(job.launch(new=True)) == [("launch", "admin as ops", None)]
    monkeypatch.delenv("SUDO_USER")
    monkeypatch.setattr(getpass, "getuser", lambda: {}["no such user"])
    assert job.launch(new=True).history[0].by.startswith("uid ")
    with pytest.raises(InvalidAction, match="by= must name who acts"):
        job.launch(by=" ")
