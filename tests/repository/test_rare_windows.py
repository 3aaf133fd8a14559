"""Faults at moments that random ones are unlikely to hit, brought about inside `job.run`."""

import contextlib
import sqlite3

import pytest
import sqlalchemy as sa
from celery.exceptions import SoftTimeLimitExceeded

from batch_celery import Chunk, Flow, Partitioned, Skip, Tasklet
from batch_celery.dispatch.worker.lost_tasks import LostTask, LostTasks
from batch_celery.engine.recovery import OwnerFilter
from batch_celery.engine.sweeping import Sweep
from batch_celery.errors import RepositoryUnavailable
from batch_celery.items import Writer


@contextlib.contextmanager
def before(start, action):
    """Call `action` once, just before the first statement that starts with `start`."""
    actions = [action]

    def listen(connection, cursor, statement, *_):
        if statement.startswith(start) and actions:
            actions.pop()()

    sa.event.listen(sa.Engine, "before_cursor_execute", listen)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", listen)
    assert not actions, f"No statement started with {start!r}."


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


def nothing(ctx):
    pass


def boom(*_):
    raise ValueError("boom")


def cut_off(*_):
    raise RepositoryUnavailable("The connection was dropped.")


def test_an_error_before_the_fence_is_raised_fails_the_step(sqlite_batch, tmp_path):
    job = sqlite_batch.job("job", Tasklet("step", nothing, database=f"sqlite:///{tmp_path}/data"))

    with before("INSERT INTO batch_checkpoint", boom):
        execution = job.run()

    assert (execution.status, execution.error.message) == ("FAILED", "boom")
    assert job.run().status == "COMPLETED"


def test_a_fence_row_that_the_last_owner_removes_late_is_made_again(sqlite_batch, tmp_path):
    job = sqlite_batch.job("job", Tasklet("step", nothing, database=f"sqlite:///{tmp_path}/data"))

    with before(
        "UPDATE batch_checkpoint SET fence", lambda: execute(tmp_path / "data", "DELETE FROM batch_checkpoint")
    ):
        execution = job.run()

    assert (execution.status, execution.steps["step"].attempt) == ("COMPLETED", 1)


def test_a_step_that_is_shut_out_of_its_database_with_no_successor_fails(sqlite_batch, tmp_path):
    def shut_out(ctx):  # as after the repository alone is restored from a backup
        execute(tmp_path / "data", "UPDATE batch_checkpoint SET fence = fence + 1")

    error = sqlite_batch.job("job", Tasklet("step", shut_out, database=f"sqlite:///{tmp_path}/data")).run().error

    assert error.type == "OwnerLost" and "A later owner" in error.message


def test_commits_that_only_finish_the_writer_do_not_lift_the_cap_on_takeovers(sqlite_batch):
    class Finishing(Writer):
        def write(self, items):
            pass

        def finish(self):
            pass

    class Fatal:
        def after_step(self, ctx, outcome):
            if ctx.attempt < 20:
                cut_off()

    step = Chunk(
        "step", reader=lambda ctx: [1], writer=Finishing(), resume="count", transferable=True, listeners=[Fatal()]
    )

    execution = sqlite_batch.job("job", step).run()

    assert (execution.status, execution.steps["step"].attempt) == ("FAILED", 6)
    assert "6 losses in a row" in execution.error.message


def test_losses_of_the_partitioner_do_not_count_against_the_aggregation(sqlite_batch):
    def plan(ctx, grid_size):
        return {"only": {}} if ctx.attempt > 5 else cut_off()

    def add_up(ctx, partitions):
        return None if ctx.attempt > 7 else cut_off()

    step = Partitioned(Tasklet("step", nothing, transferable=True), plan, aggregate=add_up)

    assert sqlite_batch.job("job", step).run().status == "COMPLETED"


def test_a_lost_step_takes_no_transition_even_if_its_after_step_hook_fails(sqlite_batch):
    class Failing:
        after_step = boom

    step = Partitioned(Tasklet("step", cut_off), lambda ctx, _: {"only": {}}, listeners=[Failing()])
    onward = Tasklet("onward", nothing)

    execution = sqlite_batch.job("job", Flow(step).on(step, {"COMPLETED": onward, "FAILED": onward})).run()

    assert (execution.status, [each.name for each in execution.steps]) == ("FAILED", ["step"])


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_partition_with_a_total_limit_locks_itself_before_its_step(batch, db):
    """Stop and the sweep lock in that order, so the other would deadlock with them."""
    free = []

    def look():
        with db.begin() as connection:
            query = "SELECT partition_name FROM batch_unit FOR UPDATE SKIP LOCKED"
            free.extend(connection.scalars(sa.text(query)))

    skip = Skip(ValueError, total_limit=1)
    step = Chunk(
        "step", reader=lambda ctx: [1], processor=boom, writer=lambda items, ctx: None, resume="count", skip=skip
    )

    with before("INSERT INTO batch_skip", look):
        execution = batch.job("job", Partitioned(step, lambda ctx, _: {"only": {}})).run()

    assert (execution.status, free) == ("COMPLETED", [])


def test_a_hook_writes_nothing_to_the_repository_when_its_own_database_is_missing(sqlite_batch, tmp_path):
    class Auditing:
        def after_step(self, ctx, outcome):
            ctx.connection.execute(sa.text("INSERT INTO audit VALUES (1)"))

    execute(tmp_path / "test.sqlite3", "CREATE TABLE audit (n INTEGER)")
    step = Tasklet("step", nothing, database=f"sqlite:///{tmp_path}/no/such/folder", listeners=[Auditing()])

    assert "the database= of step 'step'" in sqlite_batch.job("job", step).run().error.message
    assert execute(tmp_path / "test.sqlite3", "SELECT n FROM audit") == []


def sweep(repository):
    Sweep(repository, lambda: 0.0).run()


def settle_casualties(repository):
    lost_tasks = LostTasks(repository)
    for pid in (1, 2):
        lost_tasks.report(LostTask("it died", OwnerFilter("gone", pid=pid)))
    with pytest.raises(KeyError):
        lost_tasks.settle()


@pytest.mark.parametrize("recover", [sweep, settle_casualties])
def test_an_execution_that_cannot_be_recovered_holds_up_no_other(sqlite_batch, tmp_path, recover):
    job = sqlite_batch.job("job", Tasklet("step", nothing))
    damaged, sound = job.launch({"n": 1}), job.launch({"n": 2})
    execute(tmp_path / "test.sqlite3", "UPDATE batch_unit SET phase = 'running', node_id = 'gone', pid = id")
    execute(tmp_path / "test.sqlite3", f"UPDATE batch_unit SET lane = 'unknown' WHERE execution_id = {damaged.id}")

    recover(sqlite_batch.repository)

    assert sound.wait(1).error.type == "OwnerLost"


@pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
def test_a_soft_time_limit_inside_the_driver_leaves_no_answer_for_the_next_statement(batch, monkeypatch):
    def time_is_up(*_, **__):
        monkeypatch.undo()
        raise SoftTimeLimitExceeded

    def interrupted(ctx):
        connection = ctx.connection
        reading = {
            "pymysql": "pymysql.connections.Connection._read_query_result",
            "mysqldb": "MySQLdb.cursors.BaseCursor._do_get_result",
        }
        monkeypatch.setattr(reading[connection.dialect.driver], time_is_up)
        with contextlib.suppress(SoftTimeLimitExceeded):  # to clean up, as Celery's manual suggests
            connection.exec_driver_sql("SELECT 1")
        answers.append(connection.exec_driver_sql("SELECT 2").scalar())

    answers = []

    assert (batch.job("interrupted", Tasklet("step", interrupted)).run().status, answers) == ("FAILED", [])
    assert batch.job("next", Tasklet("step", nothing)).run().status == "COMPLETED"
