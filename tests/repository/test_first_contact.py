import pytest
import sqlalchemy as sa

from batch_celery import Status, Tasklet


@pytest.mark.parametrize("transferable", [True, False])
def test_a_step_outlives_a_connection_that_drops_while_its_own_database_is_first_looked_at(
    sqlite_batch, postgres_url, transferable
):
    admin, dropped = sa.create_engine(postgres_url), []

    def drop_once(connection, cursor, statement, *_):
        if "pg_class" in statement and not dropped:
            dropped.append(connection.connection.driver_connection.info.backend_pid)
            with admin.connect() as other:
                other.exec_driver_sql(f"SELECT pg_terminate_backend({dropped[0]}, 10000)")

    step = Tasklet("step", lambda ctx: None, database=postgres_url, transferable=transferable)
    sa.event.listen(sa.Engine, "before_cursor_execute", drop_once)
    try:
        execution = sqlite_batch.job("job", step).run()
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", drop_once)
        admin.dispose()

    assert dropped
    assert (execution.status, execution.error) == (Status.COMPLETED, None)
