"""While a snapshot is open, as under pg_dump, old versions of rows stay. A partition must not cost more for that."""

import pytest
import sqlalchemy as sa

from batch_celery import Partitioned, Tasklet
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)

BLOCKS = """SELECT heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read
    FROM pg_statio_user_tables WHERE relname = 'batch_unit'"""
OURS = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'batch%%'"


def test_a_partition_of_a_large_plan_reads_no_more_than_one_of_a_small_plan(batch, db):
    def ask(query):
        with db.connect() as connection:
            return connection.exec_driver_sql(query).scalar()

    def blocks_so_far():
        batch.close()  # A session reports its figures when it ends.
        wait_until(lambda: not ask(OURS), what="our sessions to end")
        return ask(BLOCKS)

    def cost(count):
        before = blocks_so_far()
        assert job.run({"count": count}).status == "COMPLETED"
        return (blocks_so_far() - before) / count

    nothing = Tasklet("nothing", lambda ctx: None)
    job = batch.job("job", Partitioned(nothing, lambda ctx, _: {str(n): {} for n in range(ctx.params.count)}))
    batch.migrate()
    with db.connect().execution_options(isolation_level="REPEATABLE READ") as report:
        report.execute(sa.select(1))
        small, large = cost(400), cost(2_000)

    assert large < 1.5 * small, (small, large)
