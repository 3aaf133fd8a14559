"""An exception that refuses every assignment is handled like any other."""

from contextlib import suppress
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, ForEach, Partitioned, Retry, Skip, Tasklet, current_step
from batch_celery.items import JsonLinesWriter
from batch_celery.model.raising import contextmanager
from tests.calls.service import ends


@dataclass(frozen=True)
class Declined(Exception):
    codes: list


def charge(item, ctx=None):
    if item == 2:
        with current_step().read_connection() as connection:
            raise Declined([connection.scalar(sa.select(51))])
    return item


def step_of(kind, **options):
    options |= {"resume": "count"}
    if kind == "processor":
        return Chunk("step", lambda ctx: [1, 2, 3], lambda items, ctx: None, charge, **options)
    if kind == "writer":
        return Chunk(
            "step", lambda ctx: [1, 2, 3], lambda items, ctx: ctx.session and list(map(charge, items)), **options
        )
    return ForEach("step", lambda ctx: [1, 2, 3], charge, concurrency=kind, **options)


@pytest.mark.parametrize("kind", ["processor", "writer", 1, 2])
def test_it_is_retried_and_skipped_or_else_fails_the_step(sqlite_batch, kind):
    step = step_of(kind, retry=Retry(Declined, limit=1), skip=Skip(Declined, limit=1))
    execution = ends(sqlite_batch.job("skips", step).run())
    assert [each.error_type for each in execution.skips()] == ["Declined"] and execution.counts.retries

    error = ends(sqlite_batch.job("fails", step_of(kind)).run(), "FAILED", "[51]").error
    assert error.type == "Declined" and (kind == "writer" or "position 2" in error.message)


def test_it_fails_a_tasklet_and_a_merge(sqlite_batch, tmp_path):
    class Refusing(JsonLinesWriter):
        def merge_parts(self, *arguments):
            charge(2)

    writing = Chunk("step", lambda ctx: [{"n": 1}], Refusing(tmp_path / "out.jsonl", merge=True), resume="count")
    merging = Partitioned(writing, lambda ctx, grid_size: {"a": {}})
    for name, step in {"tasklet": Tasklet("step", lambda ctx: charge(2)), "merge": merging}.items():
        assert ends(sqlite_batch.job(name, step).run(), "FAILED").error.type == "Declined"


@pytest.mark.parametrize("error", [Declined([]), StopIteration(), RuntimeError(), KeyboardInterrupt()])
def test_a_block_passes_on_or_swallows_what_its_generator_does(error):
    @contextmanager
    def block(*swallowed):
        with suppress(*swallowed):
            yield

    with block(type(error)):
        raise error
    with pytest.raises(type(error)) as caught, block():
        raise error.with_traceback(None)
    assert caught.value is error and "block" not in [entry.name for entry in caught.traceback]
