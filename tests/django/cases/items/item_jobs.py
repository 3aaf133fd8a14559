"""Runs one-step jobs for the tests of QuerySetReader and ModelWriter."""

import contextvars
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, connections

from batch_celery import Chunk, Partitioned
from batch_celery.django import QuerySetReader

one_database = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
_numbers = itertools.count()


def job_of(batch, reader, writer, *, grid_size=None, partitioner=None, **options):
    if isinstance(reader, list):
        items, options["resume"] = reader, "count"
        reader = lambda ctx: items  # noqa: E731
    step = Chunk("step", reader=reader, writer=writer, **options)
    if grid_size or partitioner:
        step = Partitioned(step, grid_size=grid_size or 1, partitioner=partitioner)
    return batch.job(f"job{next(_numbers)}", step)


def errors_of(execution):
    return "\n".join(
        [str(execution.error), *(str(step.error) for top in execution.steps for step in (top, *top.partitions))]
    )


def complete(job):
    execution = job.run()
    assert execution.status == "COMPLETED", errors_of(execution)
    return execution


def run(batch, reader, writer, **options):
    return complete(job_of(batch, reader, writer, **options))


def refusal(batch, reader, writer, **options):
    execution = job_of(batch, reader, writer, **options).run()
    assert execution.status == "FAILED"
    return errors_of(execution)


def read(batch, rows, *, page_size=3, size=7, **options):
    found = []
    run(batch, QuerySetReader(rows, page_size=page_size), lambda items, ctx: found.extend(items), size=size, **options)
    return found


def failing_at(calls, function):
    """Makes these calls raise, after they have done their work."""
    count = itertools.count(1)

    def call(*arguments):
        result = function(*arguments)
        if next(count) in calls:
            raise RuntimeError("a passing fault")
        return result

    return call


def restart_until_complete(job, failures):
    for _ in range(failures):
        execution = job.run()
        assert "a passing fault" in errors_of(execution)
    return complete(job)


def in_another_session(action):
    def act():
        try:
            action()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        # A thread that a step starts may not write. In an empty context, this one counts as another program's.
        contextvars.Context().run(pool.submit, act).result()


def column(model, *names):
    return list(model.objects.order_by("pk").values_list(*names, flat=len(names) == 1))


def vendor():
    return connection.vendor
