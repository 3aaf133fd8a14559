"""An owner that was replaced commits nothing, even if its session has not been evicted."""

import pytest

from batch_celery import Chunk, Flow, Partitioned, Tasklet
from batch_celery.items import Writer
from tests.steps.slot import Slot

pytestmark = pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)


def test_a_replaced_owner_leaves_no_row_no_output_and_no_claim(batch, db):
    def sql(statement):
        with db.begin() as connection:
            result = connection.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None

    def take_over(ctx):
        sql(f"UPDATE batch_unit SET attempt = 2 WHERE id = {ctx.fence >> 20}")

    def write(items, ctx):
        ctx.connection.exec_driver_sql(f"INSERT INTO numbers VALUES ({items[0]})")
        if items == [2]:
            take_over(ctx)

    class Output(Writer):
        def open(self, ctx, checkpoint):
            self.ctx = ctx

        def write(self, items):
            pass

        def before_finish(self):
            take_over(self.ctx)

        def finish(self):
            finished.append(True)

    finished = []
    sql("CREATE TABLE numbers (n INTEGER)")
    flows = {
        "chunk": Chunk("load", reader=lambda ctx: [1, 2, 3], writer=write, resume="count", size=1),
        "output": Chunk("export", reader=lambda ctx: [1], writer=Output(), resume="count"),
        "step": Flow(Tasklet("first", take_over), Tasklet("second", take_over)),
        "partition": Partitioned(Tasklet("part", take_over), lambda ctx, _: {"a": {}, "b": {}}),
    }
    for name, flow in flows.items():
        batch.job(name, flow).launch()

    reports = Slot(batch).run_all()

    assert sorted((each.unit.step_name, each.result) for each in reports) == [
        ("export", "superseded"),
        ("first", "superseded"),
        ("load", "superseded"),
        ("part", "opened"),
        *[("part", "superseded")] * 2,
    ]
    assert (sql("SELECT n FROM numbers"), finished) == ([(1,)], [])
    assert sql("SELECT step_name FROM batch_unit WHERE ended_at IS NOT NULL OR step_name = 'second'") == []
