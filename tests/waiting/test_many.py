"""What many sleeping or ready units cost a node, counted in the rows that the server reads."""

import pytest
import sqlalchemy as sa

from batch_celery import Partitioned, Tasklet
from batch_celery.engine import offers, sleeping
from batch_celery.engine.claims import Owner
from batch_celery.engine.sweeping import Sweep
from batch_celery.repository.schema import units
from batch_celery.runtime.execute import run_unit
from batch_celery.runtime.worker_context import WorkerContext
from tests.waiting.crank import Crank
from tests.waiting.test_wait import an_hour

DOUBLINGS = 12


def rows_read(connection, statement, parameters):
    """The most rows that any part of the statement's plan has read."""
    if connection.dialect.name == "postgresql":
        [explained] = connection.exec_driver_sql(f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", parameters).scalar()
        plans = [explained["Plan"]]
        for plan in plans:
            plans += plan.get("Plans", [])
        return max(plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0) for plan in plans)

    def reads():
        return sum(int(row[1]) for row in connection.exec_driver_sql("SHOW SESSION STATUS LIKE 'Handler_read%%'"))

    before = reads()
    connection.exec_driver_sql(statement, parameters).all()
    return reads() - before


@pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
def test_a_poll_a_sweep_and_a_wake_up_read_none_of_the_sleeping_units(batch, db):
    batch.job("pay", Tasklet("pay", an_hour)).launch()
    Crank(batch).run()
    columns = [column for column in units.c if column.name != "id"]
    with db.begin() as connection:
        for _ in range(DOUBLINGS):
            connection.execute(units.insert().from_select(columns, sa.select(*columns)))
        connection.exec_driver_sql("ANALYZE" if db.dialect.name == "postgresql" else "ANALYZE TABLE batch_unit")

    repository, statements = batch.repository, []
    sa.event.listen(repository.main.engine, "before_cursor_execute", lambda *given: statements.append(given[2:4]))
    taken = offers.take(repository, offers.ClaimFilter("node", ("pay",), "", (), True), "database", 1)
    Sweep(repository, lambda: 0).run()
    assert (taken.offers, sleeping.wake_due(repository)) == ([], 0) and taken.wake_in > 3000

    with db.connect() as connection:
        counts = {each[0]: rows_read(connection, *each) for each in statements if "batch_unit" in each[0]}
    assert len(counts) >= 3 and max(counts.values()) < 100, counts


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_sweep_reads_none_of_the_ready_partitions_of_a_plan_that_is_half_done(batch, db):
    batch.job("fan", Partitioned(Tasklet("part", print), lambda ctx, _: {str(n): {} for n in range(4000)})).launch()
    run_unit(WorkerContext(batch.repository, batch.jobs, Owner("node", "node", None)), 1, 0)
    with db.begin() as connection:
        connection.execute(units.update().where(units.c.id.between(2, 2000)).values(phase=None, node_id="node"))
        connection.exec_driver_sql("ANALYZE")

    statements = []
    sa.event.listen(batch.repository.main.engine, "before_cursor_execute", lambda *given: statements.append(given[2:4]))
    Sweep(batch.repository, lambda: 0).run()

    with db.connect() as connection:
        counts = [rows_read(connection, *each) for each in statements if "batch_unit" in each[0]]
    assert counts and max(counts) < 100, counts
