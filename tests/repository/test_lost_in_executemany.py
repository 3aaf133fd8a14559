import sqlalchemy as sa

from batch_celery import Status, Tasklet
from tests.support.servers import PgBouncer


def test_a_step_outlives_a_pooled_session_that_is_ended_during_executemany(sqlite_batch, postgres, postgres_url):
    admin = sa.create_engine(postgres_url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    rounds = range(12)  # In about one round of three, the pooler's error arrives well before it closes the socket.
    ended = []

    def load(ctx):
        if len(ended) == number:
            ended.append(ctx.connection.exec_driver_sql("SELECT pg_backend_pid()").scalar())
            other.exec_driver_sql(f"SELECT pg_terminate_backend({ended[-1]})")
        ctx.connection.exec_driver_sql("INSERT INTO t VALUES (%s)", [(number,)] * 20)

    with PgBouncer(postgres) as pool, admin.connect() as other:
        other.exec_driver_sql("CREATE TABLE t (a int)")
        for number in rounds:
            step = Tasklet("load", load, database=pool.url_for(postgres_url), transferable=True)
            execution = sqlite_batch.job(f"job{number}", step).run()
            assert (execution.status, execution.error) == (Status.COMPLETED, None)

        assert other.exec_driver_sql("SELECT a FROM t ORDER BY a").scalars().all() == sorted([*rounds] * 20)
