"""Purging, and what history costs."""

import threading

import pytest
import sqlalchemy as sa

from batch_celery import AlreadyComplete, Chunk, Flow, JobStep, NotFound, NotRestartable, Partitioned, Skip, Tasklet
from batch_celery.repository import schema


def maybe_fail(ctx):
    if ctx.params.get("fail"):
        raise ValueError("as asked")


STEP = Tasklet("step", maybe_fail)


def count(db, table):
    with db.connect() as connection:
        return connection.scalar(sa.text(f"SELECT count(*) FROM {table}"))


def rejecting(items):
    options = {"processor": int, "writer": lambda items, ctx: None, "skip": Skip(ValueError, limit=items)}
    return Chunk("load", reader=lambda ctx: ["x"] * items, resume="count", **options)


def test_purge_keeps_what_is_recent_running_or_restartable(batch):
    job, once = batch.job("job", STEP), batch.job("once", STEP, restartable=False)
    completed, abandoned = job.run({"n": 1}), job.run({"n": 2, "fail": True}).abandon()
    final = once.run({"fail": True})
    kept = [job.run({"n": 3, "fail": True}), job.launch({"n": 4}), job.launch({"n": 5}).stop()]

    assert batch.purge(3600) == 0
    assert (batch.purge(0, dry_run=True), len(batch.executions())) == (3, 6)
    assert batch.purge(0, job="once") == 1
    assert batch.purge(0) == 2

    assert batch.executions() == kept[::-1]
    for execution in (completed, abandoned, final):
        with pytest.raises(NotFound):
            execution.refresh()
    for n, fail in [(1, {}), (2, {"fail": True})]:
        with pytest.raises(AlreadyComplete, match="purged"):
            job.launch({"n": n} | fail)
    with pytest.raises(NotRestartable, match="purged"):
        once.launch({"fail": True})
    assert kept[2].restart(here=True).status == "COMPLETED"


def test_purge_keeps_a_child_that_its_parents_restart_needs(batch):
    runs, problems = [], [ValueError("once")]

    def last(ctx):
        if problems:
            raise problems.pop()

    child = batch.job("child", Tasklet("step", runs.append))
    parent = batch.job("parent", Flow(JobStep("call", child), Tasklet("last", last)))
    parent.run()

    assert batch.purge(0) == 0
    assert (parent.run().status, len(runs)) == ("COMPLETED", 1)
    assert batch.purge(0) == 3


def test_purge_works_in_small_transactions_and_one_that_is_cut_short_is_finished_by_the_next(batch, db):
    job = batch.job("job", rejecting(1200))
    job.run()
    deleted = []

    @sa.event.listens_for(batch.repository.main.engine, "after_cursor_execute")
    def cut_short(connection, cursor, statement, *_):
        if statement.startswith("DELETE FROM batch_skip"):
            deleted.append(cursor.rowcount)
            if len(deleted) == 2:
                raise InterruptedError

    with pytest.raises(InterruptedError):
        batch.purge(0)
    assert count(db, "batch_skip") == 700
    with pytest.raises(AlreadyComplete):
        job.launch()

    assert batch.purge(0) == 1
    assert max(deleted) == 500
    assert [count(db, f"batch_{table}") for table in ("skip", "unit", "execution", "instance")] == [0, 0, 0, 1]


def test_purge_leaves_nothing_of_instances_that_were_forced_to_be_new(batch, db):
    job = batch.job("job", Partitioned(STEP, lambda ctx, size: {"a": {}, "b": {}}))
    job.run(new=True)

    assert batch.purge(0) == 1
    assert [count(db, f"batch_{table}") for table in ("unit", "execution", "instance")] == [0, 0, 0]


@pytest.mark.parametrize("data", ["sqlite", "postgres"])
def test_a_steps_own_database_keeps_checkpoints_only_for_unfinished_work(sqlite_batch, request, tmp_path, data):
    url = request.getfixturevalue("postgres_url") if data == "postgres" else f"sqlite:///{tmp_path}/data.sqlite3"
    db, failing = sa.create_engine(url, poolclass=sa.NullPool), {"b"}

    def step(ctx):
        assert ctx.partition_name not in failing

    job = sqlite_batch.job("job", Partitioned(Tasklet("step", step, database=url), lambda *_: {"a": {}, "b": {}}))

    assert (job.run().status, count(db, "batch_checkpoint")) == ("FAILED", 1)
    failing.clear()
    assert (job.run().status, count(db, "batch_checkpoint")) == ("COMPLETED", 0)


def test_a_long_history_adds_no_statement_and_no_scan(batch, db, unqueued):
    load = Chunk("load", reader=lambda ctx: range(50), writer=lambda items, ctx: None, size=10, resume="count")
    job = batch.job("job", Flow(STEP, Partitioned(load, lambda ctx, size: {"a": {}, "b": {}})))
    job.run(new=True)
    statements, thread = [], threading.get_ident()

    @sa.event.listens_for(batch.repository.main.engine, "before_cursor_execute")
    def record(connection, cursor, statement, values, context, many):
        if threading.get_ident() == thread:
            statements.append((statement, None if many else values))

    job.run(new=True)
    before = len(statements)
    multiply_history(db)
    statements.clear()
    job.run(new=True)

    assert len(statements) == before
    with db.connect() as connection:
        explained = [each for each in statements if each[1] is not None and each[0].startswith(("SEL", "UPD", "WITH"))]
        assert len(explained) > 20
        assert {statement for statement, values in explained if scans(connection, statement, values)} == set()


def multiply_history(db):
    """Double the instances, executions and units twelve times."""
    moved = {"id", "instance_id", "execution_id", "root_id", "parent_id"}
    with db.begin() as connection:
        for doubling in range(12):
            for table in (schema.instances, schema.executions, schema.units):
                columns = {each.name: each + (1000 << doubling) if each.name in moved else each for each in table.c}
                if table is schema.instances:
                    columns["params_key"] = sa.cast(columns["id"], sa.String(64))
                connection.execute(table.insert().from_select(list(columns), sa.select(*columns.values())))
        tables = "batch_instance, batch_execution, batch_unit"
        connection.exec_driver_sql(f"ANALYZE TABLE {tables}" if db.name == "mysql" else "SELECT 1")
        connection.exec_driver_sql("ANALYZE" if db.name == "postgresql" else "SELECT 1")


def scans(connection, statement, values):
    large = ("batch_instance", "batch_execution", "batch_unit", "e", "step")
    explain = "EXPLAIN QUERY PLAN" if connection.dialect.name == "sqlite" else "EXPLAIN"
    plan = connection.exec_driver_sql(f"{explain} {statement}", values).all()
    if connection.dialect.name == "mysql":
        return any(row.table in large and row.type in ("ALL", "index") and int(row.rows) > 100 for row in plan)
    lines = [f"{row[-1]} " for row in plan if "batch_unit_open" not in row[-1]]  # that index has only open units
    return any(f"{scan} {table} " in line for line in lines for table in large for scan in ("SCAN", "Seq Scan on"))
