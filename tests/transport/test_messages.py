"""What batch:// carries, refuses and keeps."""

import multiprocessing
import time

import pytest
import sqlalchemy as sa
from celery import Celery
from kombu.exceptions import OperationalError

from batch_celery.dispatch.transport import relay
from batch_celery.dispatch.transport.database_transport import NoBroker
from batch_celery.errors import ConfigurationError
from batch_celery.repository import events as event_table
from tests.conftest import open_batch
from tests.support.waiting import wait_until


def send(app, kind, count=1, **fields):
    with app.events.default_dispatcher() as dispatcher:
        for number in range(count):
            dispatcher.send(kind, number=number, **fields)


def rows(batch, topic):
    with batch.repository.connect_live() as connection:
        return connection.scalar(sa.text("SELECT count(*) FROM batch_event WHERE topic = :topic"), {"topic": topic})


@pytest.mark.parametrize(("protocol", "serializer"), [(1, "json"), (1, "pickle"), (2, "json"), (2, "pickle")])
def test_an_ordinary_task_is_refused(sqlite_batch, protocol, serializer):
    sqlite_batch.app.conf.update(task_protocol=protocol, task_serializer=serializer)
    subject = "The message for 'celery'" if (protocol, serializer) == (1, "pickle") else "The task 'shop.email'"
    with pytest.raises(NoBroker, match=f"{subject} cannot be sent.*Set a real broker URL"):
        sqlite_batch.app.send_task("shop.email")


def test_a_command_says_when_the_app_has_no_batch():
    with Celery(broker="batch://", set_as_current=False) as app, pytest.raises(ConfigurationError, match="Call Batch"):
        app.control.ping()


def test_events_arrive_once_in_order_and_in_few_rows(batch, monitor):
    with monitor(batch.app) as events, monitor(batch.app, "worker.#") as worker_events:
        send(batch.app, "task-counted", 2000, text="é\0😀")
        send(batch.app, "worker-done")
        wait_until(lambda: worker_events and len(events) > 2000)
    assert [event["number"] for event in events] == [*range(2000), 0]
    assert events[0]["text"] == "é\0😀"
    assert [event["type"] for event in worker_events] == ["worker-done"]
    assert rows(batch, "event") < 200


def test_two_apps_in_one_process_keep_to_their_own_databases(sqlite_batch, tmp_path, monitor):
    with open_batch(f"sqlite:///{tmp_path}/other") as other, monitor(sqlite_batch.app) as a, monitor(other.app) as b:
        send(sqlite_batch.app, "first")
        send(other.app, "second")
        wait_until(lambda: a and b)
    assert [[event["type"] for event in events] for events in (a, b)] == [["first"], ["second"]]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_sends_its_own_events_before_it_exits_and_not_its_parents(batch, monitor):
    with monitor(batch.app) as events:
        send(batch.app, "parent", 5)
        child = multiprocessing.get_context("fork").Process(target=send, args=(batch.app, "child", 5))
        child.start()
        child.join()
        send(batch.app, "end")
        wait_until(lambda: any(event["type"] == "end" for event in events))
    assert sorted(event["type"] for event in events) == ["child"] * 5 + ["end"] + ["parent"] * 5


@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_rows_that_commit_out_of_order_are_each_read_once(batch, db):
    tail = event_table.Tail(batch.repository, time.monotonic())
    insert = sa.text("INSERT INTO batch_event (topic, created_at, messages) VALUES ('event', now(), :text)")
    with db.connect() as one, db.connect() as two, db.connect() as three, db.connect() as four:
        for connection, text in zip((one, two, three, four), "1234", strict=True):
            connection.execute(insert, {"text": text})
        for connection, text in ((four, "4"), (two, "2"), (three, "3"), (one, "1")):
            connection.commit()
            assert tail.read(["event"]) == [("event", text)]
    assert tail.read(["event"]) == []


def test_closing_the_batch_does_not_deafen_a_listener(sqlite_batch, monitor):
    with monitor(sqlite_batch.app) as events:
        sqlite_batch.close()
        send(sqlite_batch.app, "afterwards")
        assert wait_until(lambda: events)[0]["type"] == "afterwards"


def test_events_that_nobody_reads_are_not_stored(batch):
    send(batch.app, "task-counted", 10)
    batch.close()
    assert rows(batch, "event") == 0


def test_the_table_empties_after_the_monitor_has_gone(batch, database_url, monitor, monkeypatch):
    """A monitor says no goodbye, so one that is killed leaves just the same behind."""
    monkeypatch.setattr(relay, "LEASE", 0.25)
    monkeypatch.setattr(event_table, "KEEP", 0.4)
    with open_batch(database_url) as flower, monitor(flower.app):
        wait_until(lambda: send(batch.app, "task-counted") or rows(batch, "event"))
    wait_until(lambda: send(batch.app, "task-counted") or rows(batch, "event") + rows(batch, "monitor") == 0)


def test_a_message_that_is_too_large_holds_up_no_other(sqlite_batch, monitor, caplog):
    with monitor(sqlite_batch.app) as events:
        send(sqlite_batch.app, "huge", text="x" * 3_000_000)
        send(sqlite_batch.app, "small")
        assert wait_until(lambda: events)[0]["type"] == "small"
    assert "It was dropped" in caplog.text
    with pytest.raises(OperationalError, match="up to 3,000,000 bytes"):
        sqlite_batch.app.control.revoke("x" * 3_000_000)
