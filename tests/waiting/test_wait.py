"""A tasklet that returns a `Wait`, under `job.run` and with a worker that is cranked by hand."""

import threading
import time
from contextlib import suppress
from datetime import timedelta
from itertools import pairwise

import pytest
import sqlalchemy as sa

from batch_celery import REPEAT, DefinitionError, JobStep, Listener, Partitioned, StepError, Tasklet, Wait
from batch_celery.engine import commits, sleeping
from batch_celery.errors import RepositoryUnavailable
from batch_celery.pipelines import Pipeline
from batch_celery.queries import statistics
from tests.conftest import open_batch
from tests.support.waiting import wait_until
from tests.waiting.crank import Crank


class Calls(Listener):
    def __init__(self):
        self.seen = []

    def before_step(self, ctx):
        self.seen.append("before")

    def after_step(self, ctx, outcome):
        self.seen.append(str(outcome.status))


def an_hour(ctx):
    return Wait(timedelta(hours=1), reason="the bank is closed")


def test_a_wait_commits_keeps_the_state_and_is_neither_a_loss_nor_a_start(batch, db):
    with db.begin() as connection:
        connection.exec_driver_sql("CREATE TABLE looks (n INTEGER)")
    calls, times, keys = Calls(), [], []

    def look(ctx):
        times.append(time.monotonic())
        keys.append(ctx.idempotency_key)
        ctx.state["looks"] = looks = ctx.state.get("looks", 0) + 1
        ctx.connection.execute(sa.text("INSERT INTO looks VALUES (:n)"), {"n": looks})
        return REPEAT if looks == 7 else Wait(0.03) if looks < 9 else "FOUND"

    options = {"listeners": [calls], "start_limit": 1, "key_after_wait": "same"}
    step = batch.job("look", Tasklet("look", look, **options)).run().steps["look"]

    assert (step.status, step.exit_code, step.state, step.attempts) == ("COMPLETED", "FOUND", {"looks": 9}, [])
    assert calls.seen == ["before", "COMPLETED"]
    assert min(later - earlier for earlier, later in pairwise(times[:7])) >= 0.028
    assert keys == [keys[0]] * 7 + [keys[7]] * 2 and keys[0] != keys[7]
    with db.connect() as connection:
        assert sorted(connection.scalars(sa.text("SELECT n FROM looks"))) == list(range(1, 10))


@pytest.mark.parametrize(("meaning", "requests"), [("new", 3), ("same", 1)])
def test_a_key_used_before_a_wait_is_refused_until_the_tasklet_says_what_follows(sqlite_url, meaning, requests):
    keys = []

    def send(ctx):
        with suppress(Exception):
            keys.append(ctx.idempotency_key)
        return Wait(0) if len(keys) < 3 else None

    with open_batch(sqlite_url) as batch:
        assert "key_after_wait='same'" in batch.job("send", Tasklet("send", send)).run().error.message
    assert len(keys) == 1
    with open_batch(sqlite_url) as batch:
        assert batch.job("send", Tasklet("send", send, key_after_wait=meaning)).run().status == "COMPLETED"
    assert (len(keys), len(set(keys))) == (3, requests)


def test_a_tasklet_that_sends_once_and_then_polls_needs_no_option(sqlite_batch):
    def export(ctx):
        if "request" not in ctx.state:
            ctx.state["request"] = ctx.idempotency_key
        return Wait(0) if ctx.attempt < 3 else None

    assert sqlite_batch.job("export", Tasklet("export", export)).run().status == "COMPLETED"
    with pytest.raises(DefinitionError, match="must be 'same' or 'new'"):
        Tasklet("export", export, key_after_wait=True)


def test_waiting_for_says_why_and_until_when_and_a_stop_needs_no_worker(batch):
    crank = Crank(batch)
    alone = batch.job("alone", Tasklet("pay", an_hour)).launch()
    many = batch.job("many", Partitioned(Tasklet("pay", an_hour), lambda ctx, _: {"a": {}, "b": {}})).launch()
    crank.run()

    [sentence] = alone.waiting_for
    assert sentence.startswith("Step 'pay' is waiting until 2") and sentence.endswith(": the bank is closed.")
    assert many.waiting_for[0].startswith("2 partitions of step 'pay' are waiting, the first until")
    assert 3500 < sleeping.wake_in(batch.repository) <= 3600 and statistics.waiting(batch.repository)[0] == 0

    alone.stop(), many.stop()
    assert (alone.status, many.status) == ("STOPPED", "STOPPED")
    assert sleeping.wake_in(batch.repository) is None


def test_a_step_whose_wait_is_over_says_that_it_lacks_a_worker(batch):
    execution = batch.job("pay", Tasklet("pay", lambda ctx: Wait(0))).launch()
    Crank(batch).run()
    [sentence] = execution.waiting_for
    assert "no worker is running" in sentence and statistics.waiting(batch.repository)[0] == 1


@pytest.mark.parametrize("partitioned", [False, True])
def test_a_stop_calls_the_after_step_of_a_waiting_step(sqlite_batch, partitioned):
    calls, crank = Calls(), Crank(sqlite_batch)
    step = Tasklet("pay", an_hour, listeners=[calls])
    execution = sqlite_batch.job("pay", Partitioned(step, lambda ctx, _: {"a": {}}) if partitioned else step).launch()
    crank.run()
    execution.stop()
    crank.run()
    assert (execution.status, calls.seen) == ("STOPPED", ["before", "STOPPED"])


@pytest.mark.parametrize("listeners", [0, 1])
def test_a_stop_during_the_call_is_not_slept_through(sqlite_batch, listeners):
    calls = Calls()

    def stop_then_wait(ctx):
        sqlite_batch.execution(ctx.execution_id).stop()
        ctx.state["seen"] = True
        return an_hour(ctx)

    execution = sqlite_batch.job("pay", Tasklet("pay", stop_then_wait, listeners=[calls] * listeners)).run()
    assert (execution.status, execution.steps["pay"].state) == ("STOPPED", {"seen": True})
    assert calls.seen == ["before", "STOPPED"] * listeners


@pytest.mark.parametrize(
    ("options", "order"), [({}, "abcabc"), ({"max_parallel": 2}, "ababcc"), ({"ordered": True}, "aabbcc")]
)
def test_a_waiting_partition_keeps_its_place(sqlite_batch, options, order):
    calls, crank = [], Crank(sqlite_batch)

    def twice(ctx):
        calls.append(ctx.partition_name)
        return an_hour(ctx) if ctx.attempt == 1 else None

    step = Partitioned(Tasklet("pay", twice), lambda ctx, _: {name: {} for name in "abc"}, **options)
    execution = sqlite_batch.job("pay", step).launch()
    for _ in range(4):
        crank.wake()
    assert (execution.status, "".join(calls)) == ("COMPLETED", order)


def test_a_parent_job_and_a_pipeline_show_the_wait_and_stop_it(sqlite_batch):
    crank, child = Crank(sqlite_batch), sqlite_batch.job("child", Tasklet("pay", an_hour))
    parents = [sqlite_batch.job("parent", JobStep("child", child)), Pipeline(sqlite_batch, "night", [child])]
    for day, parent in enumerate(parents):
        execution = parent.launch({"day": day})
        crank.run()
        assert "the bank is closed" in "".join(execution.waiting_for)
        execution.stop()
        crank.run()
        assert (execution.status, sleeping.wake_in(sqlite_batch.repository)) == ("STOPPED", None)


def test_a_run_that_waits_is_stopped_from_another_thread(sqlite_batch):
    def stop():
        wait_until(lambda: [each for each in sqlite_batch.executions() if each.waiting_for])[0].stop()

    job = sqlite_batch.job("pay", Tasklet("pay", an_hour))
    thread = threading.Thread(target=stop, daemon=True)
    thread.start()
    assert job.run().status == "STOPPED"
    thread.join()


def test_a_wait_that_only_the_step_database_has_committed_is_taken_over(sqlite_batch, tmp_path, monkeypatch):
    def look(ctx):
        ctx.state["looks"] = ctx.state.get("looks", 0) + 1
        return an_hour(ctx)

    def cut_off(connection):
        if connection.info.pop("doomed", False):
            raise RepositoryUnavailable("cut off")

    def doom(tx, unit, work, commit=commits.commit):
        tx.connection.info["doomed"] = unit.attempt == 1
        return commit(tx, unit, work)

    crank = Crank(sqlite_batch)
    step = Tasklet("look", look, database=f"sqlite:///{tmp_path}/data.db", transferable=True)
    execution = sqlite_batch.job("look", step).launch()
    monkeypatch.setattr(commits, "commit", doom)
    sa.event.listen(sqlite_batch.repository.main.engine, "commit", cut_off)
    crank.run()

    step = execution.steps["look"]
    assert (step.state, step.attempt, step.counts.commits) == ({"looks": 1}, 2, 1)
    assert "the bank is closed" in execution.waiting_for[0]
    execution.stop()
    assert execution.status == "STOPPED"


@pytest.mark.parametrize("seconds", [None, "soon", float("nan"), True, 1.8e9])
def test_a_wait_refuses_what_is_no_duration(seconds):
    with pytest.raises(StepError, match="number of seconds or a timedelta"):
        Wait(seconds)


def test_a_time_that_has_passed_is_no_wait_and_a_reason_keeps_no_password():
    assert Wait(-0.2).seconds == 0
    assert Wait(1, reason="no answer from\nsftp://me:secret@bank").reason == "no answer from sftp://me:***@bank"
