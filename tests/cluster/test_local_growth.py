"""What `job.run` reads in order to choose a partition does not grow with the plan."""

import sqlalchemy as sa

from batch_celery import Partitioned, Tasklet


def rows_read(connection, statement, parameters):
    """How much the database reads to answer a query, in a measure of its own."""
    raw = connection.connection.dbapi_connection
    if connection.dialect.name == "sqlite":
        steps = []
        raw.set_progress_handler(lambda: steps.append(1), 1)
        raw.execute(statement, parameters).fetchall()
        raw.set_progress_handler(None, 1)
        return len(steps)
    if connection.dialect.name == "postgresql":
        plan = connection.exec_driver_sql(f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", parameters).scalar()[0]["Plan"]
        while "Plans" in plan:
            (plan,) = plan["Plans"]
        return plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
    return float(connection.exec_driver_sql(f"ANALYZE {statement}", parameters).one().r_rows)


def test_choosing_a_partition_reads_as_much_in_a_large_plan_as_in_a_small_one(batch, db):
    choices, costs = [], {}

    def remember(connection, cursor, statement, parameters, *_):
        if statement.startswith("SELECT") and "ORDER BY batch_unit." in statement and "offer_at <=" in statement:
            choices.append((statement, parameters))

    def part(ctx):
        if ctx.partition_name == "3":
            with db.connect() as connection:
                costs[ctx.params["n"]] = max(rows_read(connection, *choice) for choice in choices[-4:])
            batch.execution(ctx.execution_id).stop()

    job = batch.job(
        "job", Partitioned(Tasklet("part", part), lambda ctx, _: {str(n): {} for n in range(ctx.params["n"])})
    )
    sa.event.listen(batch.repository.main.engine, "before_cursor_execute", remember)

    for size in (200, 2000):
        assert job.run({"n": size}).status == "STOPPED"

    # A choice that is replayed may pass over the four partitions that have run since, if its plan goes by id.
    assert costs[2000] <= 2 * costs[200] + 4, costs
