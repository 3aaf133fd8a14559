"""The database refuses what does not fit, however it was set up."""

import pytest
import sqlalchemy as sa

from batch_celery import Status, Tasklet
from tests.conftest import open_batch


def run_sql(batch, *statements):
    def work(ctx):
        for statement in statements:
            result = ctx.connection.exec_driver_sql(statement)
        ctx.state["answer"] = result.scalar() if result.returns_rows else None

    return batch.job(f"job{len(batch.jobs)}", Tasklet("work", work, transactional=False)).run()


@pytest.mark.parametrize("option", [{"sql_mode": "PIPES_AS_CONCAT"}, {"init_command": "SET sql_mode = 'ANSI'"}])
def test_a_lax_sql_mode_clips_nothing_and_keeps_its_other_flags(mysql_url, option):
    with open_batch(sa.make_url(mysql_url).update_query_dict(option).render_as_string(False)) as batch:
        clipped = run_sql(batch, "CREATE TABLE names (name VARCHAR(3))", "INSERT INTO names VALUES ('Annabel')")
        joined = run_sql(batch, "SELECT 'a' || 'b'")

        assert clipped.status is Status.FAILED and "Data too long" in clipped.error.message
        assert joined.steps["work"].state == {"answer": "ab"}


def test_declared_foreign_keys_are_enforced(batch):
    execution = run_sql(
        batch,
        "CREATE TABLE parents (id INTEGER PRIMARY KEY)",
        "CREATE TABLE children (parent INTEGER, FOREIGN KEY (parent) REFERENCES parents (id))",
        "INSERT INTO children VALUES (7)",
    )

    assert execution.status is Status.FAILED and "foreign key" in execution.error.message.lower()
