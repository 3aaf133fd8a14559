"""`launch()` inside `atomic()`."""

import contextlib
import threading

import django.db
import pytest
from django.core.handlers.base import BaseHandler
from django.db import connection, transaction
from django.test import override_settings

from batch_celery import Chunk, Limit, Status, Tasklet, signals
from batch_celery.errors import AlreadyComplete, AlreadyRunning, ConfigurationError, InvalidAction, NotFound
from batch_celery.pipelines import Pipeline
from tests.django.project.billing.models import Customer


class Undo(Exception):
    pass


@contextlib.contextmanager
def rolled_back(using=None):
    with pytest.raises(Undo), transaction.atomic(using):
        yield
        raise Undo


def from_another_thread(read):
    found = []
    thread = threading.Thread(target=lambda: found.append(read()))
    thread.start()
    thread.join()
    return found[0]


def fail(ctx):
    raise ValueError("no")


@pytest.fixture
def job(batch):
    return batch.job("greet", Tasklet("greet", lambda ctx: None))


@pytest.mark.parametrize("way", ["job", "name", "pipeline", "restart", "signature"])
def test_a_launch_exists_only_if_its_transaction_commits(batch, job, way):
    failed = batch.job("fail", Tasklet("fail", fail)).run() if way == "restart" else None
    pipeline = Pipeline(batch, "nightly", [job])
    launch = {
        "job": job.launch,
        "name": lambda: batch.launch("greet"),
        "pipeline": pipeline.launch,
        "restart": lambda: failed.restart(),
        "signature": job.s().delay,
    }[way]
    before = batch.executions()
    with rolled_back():
        launch()
    assert batch.executions() == before
    with transaction.atomic():
        Customer.objects.create(name="Ada")
        launch()
        assert from_another_thread(batch.executions) == before
    assert len(batch.executions()) == len(before) + 1


def test_an_inner_block_takes_only_its_own_launch_with_it(batch, job):
    with transaction.atomic():
        job.launch({"n": 1})
        with rolled_back():
            job.launch({"n": 2})
        with transaction.atomic():
            job.launch({"n": 3})
    assert [each.params["n"] for each in batch.executions()] == [3, 1]


def test_a_refusal_leaves_the_transaction_usable(batch, job):
    job.run({"n": 1})
    with transaction.atomic():
        Customer.objects.create(name="Ada")
        with pytest.raises(AlreadyComplete):
            job.launch({"n": 1})
        job.launch({"n": 2})
        with pytest.raises(AlreadyRunning):
            job.launch({"n": 2})
        Customer.objects.create(name="Bob")
    assert (Customer.objects.count(), len(batch.executions())) == (2, 2)


def test_a_broken_transaction_launches_nothing(batch, job):
    with transaction.atomic():
        Customer.objects.create(email="a")
        with pytest.raises(django.db.IntegrityError):
            Customer.objects.create(email="a")
        with pytest.raises(transaction.TransactionManagementError):
            job.launch()
    assert batch.executions() == []


@pytest.mark.parametrize("use_tz", [True, False])
def test_the_execution_can_be_read_inside_the_block(batch, job, use_tz):
    connection.close()
    with override_settings(USE_TZ=use_tz, TIME_ZONE="Asia/Tokyo"):
        with transaction.atomic():
            execution = job.launch({"n": 1})
            inside = (execution.status, execution.params["n"], execution.job_state, execution.created_at)
            for action in (execution.wait, execution.stop):
                with pytest.raises(InvalidAction, match="inside the transaction that launched it"):
                    action()
        connection.close()
    assert inside == (Status.STARTING, 1, {}, batch.execution(execution.id).created_at)


def test_a_rolled_back_execution_says_why_it_is_missing(job):
    with rolled_back():
        execution = job.launch()
    with pytest.raises(NotFound, match="only if and when that commits"):
        execution.refresh()


def test_with_autocommit_off(batch, job):
    transaction.set_autocommit(False)
    try:
        job.launch({"n": 1})
        transaction.rollback()
        job.launch({"n": 2})
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    assert [each.params["n"] for each in batch.executions()] == [2]


def test_the_repository_may_be_named_by_its_url(database_url, make_batch):
    batch = make_batch(batch_database_url=database_url)
    with rolled_back():
        batch.job("greet", Tasklet("greet", lambda ctx: None)).launch()
    assert batch.executions() == []


def test_a_repository_elsewhere_needs_on_commit(database_url, make_batch, tmp_path):
    batch = make_batch(batch_database_url=f"sqlite:///{tmp_path / 'jobs.sqlite3'}")
    job = batch.job("greet", Tasklet("greet", lambda ctx: None))
    with transaction.atomic():
        with pytest.raises(ConfigurationError, match=r"transaction.on_commit\(lambda: job.launch\(...\)\)"):
            job.launch()
        transaction.on_commit(job.launch)
        Customer.objects.create(name="Ada")
    assert (Customer.objects.count(), len(batch.executions())) == (1, 1)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("order", [("default", "other"), ("other", "default")])
def test_a_second_open_transaction_needs_on_commit(batch, job, add_alias, postgres_url, order):
    add_alias("other", postgres_url)
    with transaction.atomic(order[0]), transaction.atomic(order[1]):
        with pytest.raises(ConfigurationError, match="using='other'"):
            job.launch()
        django.db.connections["other"].cursor().execute("SELECT 1")
        transaction.on_commit(job.launch, using="other")
    assert len(batch.executions()) == 1


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_run_refuses_a_transaction(batch, job):
    with transaction.atomic(), pytest.raises(InvalidAction, match="outside atomic"):
        job.run()
    assert batch.executions() == []


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_broker_mode_publishes_on_commit(database_url, make_batch):
    batch = make_batch(broker_url="memory://", task_default_queue="on-commit")
    job = batch.job("greet", Tasklet("greet", lambda ctx: None))
    with batch.app.connection_for_read() as broker:
        queue = broker.SimpleQueue("on-commit")
        with rolled_back():
            job.launch()
        with transaction.atomic():
            job.launch()
            assert queue.qsize() == 0
        assert queue.qsize() == 1


def test_a_launch_from_a_step_commits_with_its_chunk(batch, job):
    failures, seen = [ValueError("once")], []

    def write(numbers, ctx):
        for n in numbers:
            seen.append(job.launch({"n": n}).status)
            with rolled_back():
                job.launch({"n": -n})
        if 4 in numbers and failures:
            raise failures.pop()

    parent = batch.job("parent", Chunk("launch", reader=lambda ctx: range(1, 5), resume="count", writer=write, size=2))
    assert "once" in str(parent.run().error)
    assert [each.params["n"] for each in batch.executions("greet")] == [2, 1]
    assert parent.run().status == "COMPLETED"
    assert [each.params["n"] for each in batch.executions("greet")] == [4, 3, 2, 1]
    assert seen == [Status.STARTING] * 6


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_atomic_requests(batch, job, monkeypatch):
    def view(fails):
        job.launch({"fails": fails})
        if fails:
            raise Undo

    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    handle = BaseHandler().make_view_atomic(view)
    with pytest.raises(Undo):
        handle(True)
    handle(False)
    assert [each.params["fails"] for each in batch.executions()] == [False]


def test_a_search_sees_the_launches_of_its_own_transaction(batch, job):
    with rolled_back():
        execution = job.launch({"n": 1})
        assert batch.executions("greet", params={"n": 1}) == [execution]
        assert batch.executions()[0].status == "STARTING"
    assert batch.executions() == []


def test_abandon_and_purge_are_part_of_the_transaction(batch):
    """On a connection of their own, they would wait for ever for SQLite's write lock, which the caller holds."""
    failed = batch.job("fail", Tasklet("fail", fail)).run()
    with rolled_back():
        Customer.objects.create(name="Ada")
        assert failed.abandon().status == "ABANDONED"
    assert failed.status == "FAILED"

    with transaction.atomic():
        failed.abandon()
    with rolled_back():
        Customer.objects.create(name="Ada")
        assert batch.purge(0) == 1
    assert [each.status for each in batch.executions()] == ["ABANDONED"]


def test_a_limited_launch_takes_its_permit_when_its_transaction_commits(batch):
    job = batch.job("limited", Tasklet("greet", lambda ctx: None), limits=[Limit(1)])
    with rolled_back():
        job.launch({"n": 0})
    with transaction.atomic():
        first, second = job.launch({"n": 1}), job.launch({"n": 2})

    assert second.waiting_for == [f"Job 'limited' is waiting for Limit(1), which is taken by execution {first.id}."]


def test_history_deadlines_signals_and_the_last_run_work_in_djangos_transactions(batch):
    def count(ctx):
        Customer.objects.create(name="x")
        ctx.job_state["runs"] = 1 + (ctx.last_run.job_state["runs"] if ctx.last_run else 0)

    def receiver(execution, **_):
        heard.append((execution.job_state["runs"], Customer.objects.count()))

    job, heard = batch.job("count", Tasklet("count", count), deadline=3600), []
    with rolled_back():
        assert [(each.action, each.by) for each in job.launch(new=True, by="web").history] == [("launch", "web")]
    signals.job_completed.connect(receiver, sender=job)
    try:
        job.run(new=True)
        with transaction.atomic():
            assert batch.purge(0) == 1
        job.run(new=True)
    finally:
        signals.job_completed.disconnect(receiver, sender=job)

    assert heard == [(1, 1), (2, 2)]
