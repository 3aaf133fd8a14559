"""Real workers on batch://."""

import time

import pytest
import sqlalchemy as sa
from kombu.exceptions import OperationalError

from tests.conftest import open_batch
from tests.support.waiting import wait_until


@pytest.fixture
def start(workers):
    return lambda url, *args: workers.start(
        "tests.transport.app", env={"BATCH_DATABASE_URL": url}, args=args, forked=True
    )


def answers(batch, worker):
    return batch.app.control.ping([worker.name], timeout=30) == [{worker.name: {"ok": "pong"}}]


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def test_a_worker_is_inspected_watched_and_controlled(batch, database_url, start, monitor, tmp_path):
    worker = start(database_url, "-E", "--max-tasks-per-child=1")
    inspect = batch.app.control.inspect([worker.name], timeout=30)
    assert inspect.stats()[worker.name]["broker"]["transport"] == "batch"

    with monitor(batch.app) as events:
        execution = batch.launch("hang")
        wait_until((tmp_path / "hanging").exists)
        task_id = execution.steps["hang"].task_id
        batch.app.control.revoke(task_id, terminate=True)
        assert execution.wait(60).status == "STOPPED"
        assert wait_until(lambda: of_type(events, "task-revoked"))[0]["uuid"] == task_id
        assert [event["name"] for event in of_type(events, "task-received")] == ["hang.hang"]

        # This pool process exits straight after it has sent its event.
        assert batch.launch("quick").wait(60).status == "COMPLETED"
        wait_until(lambda: of_type(events, "custom-last-words"))

        batch.app.control.shutdown([worker.name])
        assert worker.wait() == 0
        wait_until(lambda: of_type(events, "worker-offline"))
    assert "Connected to batch://\n" in worker.log()
    assert "ERROR" not in worker.log()
    assert "No hostname" not in worker.log()


def test_remote_control_works_through_a_transaction_pooler(postgres_url, pgbouncer, start):
    url = pgbouncer.url_for(postgres_url)
    worker = start(url)
    with open_batch(url) as batch:
        assert answers(batch, worker)


def test_an_unwatched_worker_leaves_the_table_alone(postgres_url, start, tmp_path):
    """Any statement on the table would queue behind the lock."""
    worker = start(postgres_url, "-E", "--heartbeat-interval=1")
    with open_batch(postgres_url) as batch:
        assert answers(batch, worker)
    engine = sa.create_engine(postgres_url)
    with engine.connect() as locker, engine.connect().execution_options(isolation_level="AUTOCOMMIT") as watcher:
        locker.exec_driver_sql("LOCK TABLE batch_event")
        waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 'batch_event'::regclass"
        # Each heartbeat is an event. By the third, the relay has had the time to store the first two.
        heartbeats = tmp_path / "heartbeats"
        before = len(heartbeats.read_text())
        wait_until(lambda: len(heartbeats.read_text()) >= before + 3, what="three of Celery's heartbeats")
        assert watcher.exec_driver_sql(waiting).scalar() == 0
    engine.dispose()


def test_jobs_run_while_the_event_table_is_locked(postgres_url, start, monitor):
    worker = start(postgres_url, "-E")
    engine = sa.create_engine(postgres_url)
    with open_batch(postgres_url) as batch, monitor(batch.app) as events:
        assert answers(batch, worker)
        with engine.connect() as locker:
            locker.exec_driver_sql("LOCK TABLE batch_event")
            assert [batch.launch("quick", new=True).wait(60).status for _ in range(3)] == ["COMPLETED"] * 3
        wait_until(lambda: len(of_type(events, "task-succeeded")) == len(of_type(events, "custom-last-words")) == 3)
    engine.dispose()


def test_a_worker_and_a_monitor_outlast_a_database_outage(postgres, postgres_url, start, monitor):
    worker = start(postgres_url)
    with open_batch(postgres_url) as batch, monitor(batch.app) as events:
        assert answers(batch, worker)
        postgres.stop()
        worker.wait_for_log("relay of events and remote control failed")
        with pytest.raises(OperationalError, match="Cannot use the database"):
            batch.app.control.shutdown([worker.name])
        postgres.start()
        restarted = time.time()
        assert answers(batch, worker)
        wait_until(lambda: any(event["timestamp"] > restarted for event in of_type(events, "worker-heartbeat")))
    assert worker.running
