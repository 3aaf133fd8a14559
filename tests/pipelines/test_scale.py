"""Large pipelines. Work is counted in statements and rows, and never timed."""

from collections import Counter
from contextlib import contextmanager

import pytest
import sqlalchemy as sa

from batch_celery import Tasklet
from batch_celery.pipelines import Member, Pipeline


@contextmanager
def counting(batch):
    """PostgreSQL's driver tells how many rows each statement read or wrote."""
    counts, engine = Counter(), batch.repository.main.engine

    def count(connection, cursor, *_):
        counts.update(statements=1, rows=max(cursor.rowcount, 0))

    sa.event.listen(engine, "after_cursor_execute", count)
    yield counts
    sa.event.remove(engine, "after_cursor_execute", count)


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_settling_a_job_costs_the_same_in_a_pipeline_of_ten_and_of_a_thousand(any_night, unqueued):
    night = any_night
    job = night.job("J")

    def cost(size, dependents):
        """The job has some dependents, and is one of the many that the last member waits for."""
        names = [f"J{number}" for number in range(size)]
        members = [Member(job, name="J0", new=True), Member(job, name="gate", new=True)]
        members += [Member(job, name=name, after="J0", new=True) for name in names[1 : dependents + 1]]
        members += [Member(job, name=name, after="gate") for name in names[dependents + 1 :]]
        last = night.pipeline(f"Last {size} {dependents}", *(Member(job, name=f"L{n}") for n in range(size // 10)))
        run = night.start(*members, Member(last, after=names), name=f"P {size} {dependents}")
        execution_id = run.member("J0").execution_id
        with counting(night.batch) as counts:
            night.work(execution_id)
            night.settle()
        assert len(night.running(run)) == dependents + 1
        return counts

    small, large, busier = cost(10, 2), cost(1000, 2), cost(10, 4)
    assert large == small
    assert busier["rows"] > small["rows"] > 0


@pytest.mark.slow
def test_a_pipeline_of_a_thousand_jobs_completes_in_order(sqlite_batch):
    with sqlite_batch.repository.read() as connection:
        # This is about the rules, and not about waiting for the disk.
        connection.exec_driver_sql("PRAGMA synchronous = OFF")
    log = []
    jobs = [sqlite_batch.job(f"J{n}", Tasklet("work", lambda ctx: log.append(ctx.job_name))) for n in range(1000)]
    after = {n: [n - 200, n - n % 200 - 200 + (n + 1) % 200] for n in range(200, 1000)}
    members = [Member(job, after=[jobs[each] for each in after.get(n, ())]) for n, job in enumerate(jobs)]
    run = Pipeline(sqlite_batch, "P", members[::-1]).run()
    assert (run.status, sorted(log)) == ("COMPLETED", sorted(job.name for job in jobs))
    place = {name: index for index, name in enumerate(log)}
    assert all(place[f"J{each}"] < place[f"J{n}"] for n in after for each in after[n])
