"""Flower's pages on large tables."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from statistics import median
from unittest import mock

import sqlalchemy as sa
from celery import Celery

from batch_celery import Batch, Chunk, Partitioned, Skip, Tasklet
from batch_celery.items import CsvReader
from batch_celery.pipelines import Member, Milestone, Pipeline
from batch_celery.repository.columns import now
from batch_celery.repository.schema import executions, history, instances, skips, units
from batch_celery.schedules.store import cursors, runs
from benchmarks.data import expect
from benchmarks.rig import at_most, report
from tests.flower.support import flower_thread

EXECUTIONS, PARTITIONS, SKIPS = 100_000, 10_000, 100_000
MEMBERS = 1_000
_numbers = sa.Table("numbers", sa.MetaData(), sa.Column("n", sa.Integer, primary_key=True, autoincrement=False))
n = _numbers.c.n
_TEXT = sa.cast(n, sa.String(20))


@dataclass
class Customer:
    customer: str
    encoding: str = "utf-8"


def pages(rig, rounds):
    """Each of Flower's pages, with 100,000 executions, 10,000 partitions and 100,000 skipped items."""
    url = rig.postgres.create_database()
    rig.callback(rig.postgres.drop_database, url)
    time_pages(url, rig.folder, rounds)


def time_pages(url, folder, rounds):
    """It takes any empty database."""
    with Celery(broker="batch://", set_as_current=False) as app:
        app.conf.batch_database_url = url
        with closing(Batch(app)) as batch:
            batch.migrate()
            addresses = fill(batch, folder)
            with flower_thread(app) as site:
                for name, (path, text) in addresses.items():
                    is_download = name.startswith("Download")
                    seconds = median(_fetch(site, path, text) for _ in range(1 if is_download else rounds))
                    report(name, f"{seconds:.2f} s", "" if is_download else at_most(seconds, 1, " s"))


def _fetch(site, path, text):
    began = time.perf_counter()
    page = site.page(path)
    seconds = time.perf_counter() - began
    expect((path, text in page), (path, True))
    return seconds


def fill(batch, folder):
    """Run one of each kind for real, and copy its rows. Returns each page's address, and a text that it must show."""
    path = folder / "orders.csv"
    path.write_text("id,name\n1,too,many\n")
    load = Chunk("load", CsvReader(path), lambda rows, ctx: None, skip=Skip(ValueError, limit=1))
    job = batch.job("invoice", Tasklet("send", lambda ctx: None), params=Customer)
    job.schedule("0 2 * * *", params={"customer": "nightly"})
    batch.schedules.sync(job)
    night = Pipeline(batch, "night", [Member(job, params={"customer": "member"})]).run()
    old, upload = job.run({"customer": "c0"}), batch.job("upload", load).run()
    wide = batch.job("wide", Partitioned(Tasklet("part", lambda ctx: None), lambda ctx, size: {"p0": {}})).run()
    queued = batch.job("queued", Tasklet("send", lambda ctx: None)).launch()
    large, yesterday = _large_pipeline(batch), _busy_schedule(batch)
    step = wide.steps["part"]
    with batch.repository.read() as connection:
        _numbers.create(connection)
        connection.exec_driver_sql("BEGIN")
        for first in range(1, max(EXECUTIONS, SKIPS), 10_000):
            connection.execute(_numbers.insert().values([{"n": each} for each in range(first, first + 10_000)]))
        params = '{"customer":"c' + _TEXT + '","encoding":"utf-8"}'
        _copy_runs(connection, old, EXECUTIONS, 1_000_000, params=params, ended_at=now(-86_400.0))
        _copy_runs(connection, queued, 1_000, 2_000_000)
        failed = (executions.c.job_name == "invoice", executions.c.id % 10 == 0)
        connection.execute(executions.update().where(*failed).values(status="FAILED", exit_code="FAILED"))
        partition = units.c.id == step.partitions[0].id
        _copy(connection, units, partition, PARTITIONS - 1, id=3_000_000 + n, partition_name="p" + _TEXT)
        # The lines come in another order than the ids, as they do from partitions.
        record = _TEXT + ",a name of the usual length,a street and a town,customer-" + _TEXT + "@example.com"
        _copy(connection, skips, skips.c.id == 1, SKIPS - 1, id=1 + n, line=3 + n * 7919 % SKIPS, record=record)
        connection.execute(units.update().filter_by(execution_id=upload.id).values(read_skip_count=SKIPS))
        connection.exec_driver_sql("COMMIT")
        _gather_statistics(connection)

    listed, skipped = "/batch/executions", f"/batch/executions/{upload.id}/skips"
    partitions = f"{listed}/{wide.id}/steps/{step.id}"
    return {
        "Overview": ("/batch", f"{EXECUTIONS // 10:,}"),
        "Overview, the last failures": (f"/batch?offset={EXECUTIONS // 10 - 1}", "invoice #1000010"),
        "Executions": (listed, "queued #2001000"),
        "Executions, the oldest": (f"{listed}?before=1000002", f"{SKIPS:,} skipped"),
        "Executions of a job and a status": (f"{listed}?job=invoice&status=FAILED", "invoice #"),
        "Executions of a day that has none": (f"{listed}?until=2020-01-01", "No execution matches"),
        "Executions by a parameter that one has": (f"{listed}?params=customer=c77", "invoice #1000077"),
        "An execution": (f"{listed}/1000077", "c77"),
        "An execution with all the partitions": (f"{listed}/{wide.id}", f"All {PARTITIONS:,} partitions"),
        "Partitions, the last page": (f"{partitions}?offset={PARTITIONS - 50}", f"of {PARTITIONS:,}"),
        "Partitions by name": (f"{partitions}?search=p77", "p77"),
        "An execution with all the skipped items": (f"{listed}/{upload.id}", f"all {SKIPS:,}"),
        "Skipped items": (skipped, f"{SKIPS:,} skipped"),
        "Skipped items, the last page": (f"{skipped}?offset={SKIPS - 50}", f"{SKIPS:,} skipped"),
        "Skipped items by a text that one has": (f"{skipped}?search=customer-77@", f"1 of {SKIPS:,}"),
        "One skipped item": (f"{skipped}/78", "customer-77@"),
        "Jobs": ("/batch/jobs", "invoice"),
        "Pipelines": ("/batch/pipelines", "night"),
        "A pipeline": (f"{listed}/{night.id}", "invoice"),
        "A pipeline with all the members": (f"{listed}/{large.id}", f"{MEMBERS:,} members"),
        "The member that they all require": (f"{listed}/{large.id}?member=first", f"{MEMBERS:,} members"),
        "Schedules, one of them due every minute": ("/batch/schedules", "1,440 completed"),
        "A day of that schedule": (f"/batch/schedules/one?job=poll&name=default&day={yesterday}", "1,440"),
        "Nodes": ("/batch/nodes", "1,001"),
        "Download of the report": (f"{skipped}/report", "customer-77@"),
        "Download of the records as text": (f"{skipped}/records/text", "customer-77@"),
    }


def _large_pipeline(batch):
    first = batch.job("first", Tasklet("fail", lambda ctx: 1 / 0))
    middle = [Milestone(f"m{each}", after=first) for each in range(MEMBERS)]
    large = Pipeline(batch, "large", [first, *middle, Milestone("last", after=[each.name for each in middle])])
    with mock.patch.object(logging.getLogger("batch_celery"), "disabled", True):  # The failure is wanted.
        return large.run()


def _busy_schedule(batch):
    """It has as many due times as there are executions. Returns the date of yesterday."""
    job = batch.job("poll", Tasklet("poll", lambda ctx: None))
    job.schedule("* * * * *", params=lambda due: {"at": due}, timezone="UTC")
    batch.schedules.sync(job)
    now = datetime.now(UTC).replace(second=0, microsecond=0)
    dues = [now - timedelta(minutes=each) for each in range(1, EXECUTIONS)]

    def add(tx):
        runs.add_without_run(tx.connection, cursors.find(tx.connection, "poll")[0], dues, "COMPLETED", "")

    batch.repository.transact(add)
    return now.date() - timedelta(days=1)


def _copy_runs(connection, run, count, first_id, **changed):
    new_id, instance_id = first_id + n, run.record.instance_id
    own = {"id": new_id, "instance_id": new_id}
    _copy(connection, instances, instances.c.id == instance_id, count, id=new_id, params_key=_TEXT)
    _copy(connection, executions, executions.c.id == run.id, count, **own, **changed)
    _copy(connection, units, units.c.instance_id == instance_id, count, **own, execution_id=new_id, root_id=new_id)
    _copy(connection, history, history.c.instance_id == instance_id, count, **own, execution_id=new_id)


def _copy(connection, table, which, count, **changed):
    values = [changed.get(column.name, column) for column in table.c]
    rows = sa.select(*values).select_from(table.join(_numbers, n <= count)).where(which)
    connection.execute(table.insert().from_select(list(table.c), rows))


def _gather_statistics(connection):
    """As the servers do by themselves in time. SQLite does not."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql("VACUUM ANALYZE")
    elif connection.dialect.name != "sqlite":
        connection.exec_driver_sql("ANALYZE TABLE batch_execution, batch_unit, batch_skip, batch_history")
