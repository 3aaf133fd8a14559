"""`run --workers`, and what signals do to a run."""

import contextlib
import os
import signal

import psutil
import pytest
import sqlalchemy as sa
from celery import Celery

from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

COUNT = ("run", "count", "--workers", 1)
HOLD = ("run", "hold", "--workers", 1)


def midway(shop, *words):
    command = shop.start(*words)
    wait_until(lambda: (shop.folder / "midway").exists() or not command.running, what="the job to get going")
    assert command.running, command.result()
    (shop.folder / "midway").unlink()
    return command


def family(command):
    """The guard, the worker and its pool."""
    found = psutil.Process(command.pid).children(recursive=True)
    assert len(found) >= 3
    return found


def wait_until_gone(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_until(lambda: not any(map(lives, processes)), what="the worker to end")


def finish(shop, words):
    (shop.folder / "finish").touch()
    result = shop(*words, "--json")
    assert (result.code, result.json["status"]) == (0, "COMPLETED"), result
    return result


def numbers(url):
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.scalars(sa.text("SELECT n FROM numbers ORDER BY n")).all()


def test_ctrl_c_stops_at_a_commit_and_the_same_command_goes_on(shop, sqlite_url):
    command = midway(shop, *COUNT)
    processes = family(command)

    os.killpg(command.pid, signal.SIGINT)

    stopped = command.result()
    assert (stopped.code, stopped.err) == (3, "")
    assert "STOPPED" in stopped.out
    assert "celery -A tests.cli.shop batch restart 1 --workers 1" in stopped.out
    assert "\x1b" not in stopped.out
    wait_until_gone(processes)
    done = len(numbers(sqlite_url))
    assert 50 <= done < 1000

    again = finish(shop, COUNT).json
    assert (again["id"], again["counts"]["written"]) == (2, 1000 - done)
    assert numbers(sqlite_url) == list(range(1000))


@pytest.mark.parametrize("database_url", ["sqlite", "postgresql"], indirect=True)
def test_after_kill_9_of_everything_the_same_command_finishes_the_job(shop, database_url):
    shop.env["BATCH_DATABASE_URL"] = database_url
    midway(shop, *COUNT).kill()

    result = finish(shop, COUNT)

    assert result.json["id"] == 1
    assert "no live worker has it" in result.err
    assert numbers(database_url) == list(range(1000))


def test_a_second_ctrl_c_kills_the_worker_and_the_same_command_restarts_the_step_that_was_cut_off(shop):
    command = midway(shop, *HOLD)
    processes = family(command)
    command.send_signal(signal.SIGINT)
    command.wait_for("Press Ctrl-C again")

    command.send_signal(signal.SIGINT)

    assert "Killed the worker of execution 1" in command.result().err
    wait_until_gone(processes)
    assert finish(shop, HOLD).json["id"] == 2


def test_a_dead_worker_ends_the_command_and_the_same_command_restarts_a_step_that_cannot_be_transferred(shop):
    command = midway(shop, *HOLD, "--json")
    processes = family(command)

    command.children()[0].children()[0].kill()

    result = command.result()
    assert (result.code, result.json["error"]["type"]) == (1, "WorkerDied")
    assert "killed by signal 9" in result.err
    wait_until_gone(processes)
    assert finish(shop, HOLD).json["id"] == 2


def test_the_same_command_also_restarts_a_pipeline_whose_member_was_cut_off(shop):
    night = ("run", "night", "--workers", 1)
    command = midway(shop, *night)
    processes = family(command)

    command.children()[0].children()[0].kill()

    assert command.result().code == 1
    wait_until_gone(processes)
    assert finish(shop, night).json["id"] == 3


def test_a_live_run_is_refused_to_a_second_command_and_its_worker_does_not_outlive_kill_9(shop):
    command = midway(shop, *COUNT)
    processes = family(command)

    second = shop(*COUNT)
    assert second.code == 4
    assert "already running, as execution 1" in second.err

    command.send_signal(signal.SIGKILL)
    wait_until_gone(processes)


def test_a_worker_that_cannot_start_shows_its_log(shop):
    (shop.folder / "no-worker").touch()

    result = shop(*HOLD)

    assert result.code == 1
    assert "this worker cannot start" in result.err


def test_the_worker_leaves_other_tasks_and_other_executions_alone(shop, sqlite_batch, redis_url, workers):
    shop.env |= {"CELERY_BROKER_URL": redis_url, "BATCH_MODE": "database"}
    with Celery(broker=redis_url, set_as_current=False) as sender:
        sender.send_task("note", ["sent-before"])
    other = sqlite_batch.execution(shop("run", "parent", "who=other", "--detach", "--json").json["id"])
    del shop.env["BATCH_MODE"]

    result = shop("run", "parent", "--workers", 2)

    assert (result.code, result.err) == (0, "")
    assert [step.status for step in other.steps] == ["STARTING"]
    assert not list(shop.folder.glob("sent-*"))
    workers.start("tests.cli.shop", env=shop.env, args=["-Q", "celery,mail"])
    assert other.wait(60).status == "COMPLETED"
    wait_until(lambda: len(list(shop.folder.glob("sent-*"))) == 2, what="both ordinary tasks to run")


def test_a_broker_that_is_down_matters_only_to_an_app_that_sends_events(shop, sqlite_batch, redis_server, redis_url):
    shop.env["CELERY_BROKER_URL"] = redis_url
    redis_server.stop()
    (shop.folder / "send-events").touch()

    refused = shop(*HOLD)

    assert refused.code == 1
    assert "cannot be reached" in refused.err
    assert sqlite_batch.executions() == []
    (shop.folder / "send-events").unlink()
    finish(shop, HOLD)


def test_without_workers_a_run_says_what_it_waits_for_and_ctrl_c_leaves_it_running(shop, sqlite_batch):
    command = shop.start("run", "send")
    command.wait_for("no worker is running on this database. Start one: celery -A tests.cli.shop worker -Q mail")

    command.send_signal(signal.SIGINT)

    result = command.result()
    assert result.code == 130
    assert "carries on" in result.out
    assert "celery -A tests.cli.shop batch stop 1" in result.out
    assert sqlite_batch.execution(1).status.is_running
