"""What a skip, a retry or a restart finds when user code has changed things along the way."""

from dataclasses import dataclass

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk, Counts, DefinitionError, ForEach, Retry, Skip, Tasklet, current_step
from batch_celery.items import BatchReader, Writer
from tests.steps.ledger import Entry, add, insert, numbers

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def over(items, writer, **options):
    return Chunk("load", lambda ctx: items, writer, resume="count", **options)


def test_an_item_skipped_at_the_write_takes_its_processors_sql_with_it(batch, stored):
    def process(number):
        (add if number % 2 else insert)([number], current_step())
        if number == 5:
            raise ValueError
        return None if number == 6 else number + 100

    def write(ids, ctx):
        add(ids, ctx)
        if {104, 107} & set(ids):
            raise ValueError

    execution = batch.job("job", numbers(8, write, processor=process, size=3, skip=Skip(ValueError, limit=3))).run()

    assert stored() == [1, 2, 3, 6, 8, 101, 102, 103, 108]
    assert execution.counts == Counts(read=8, written=4, filtered=1, process_skips=1, write_skips=2, commits=3)
    assert [(each.position, each.phase) for each in execution.skips()] == [(4, "write"), (5, "process"), (7, "write")]


@on_sqlite
def test_a_batch_that_is_halved_keeps_its_processors_sql_once(batch, stored):
    class Batches(BatchReader):
        def open(self, ctx, checkpoint):
            self.done = checkpoint

        def read_batch(self, limit):
            done, self.done = self.done, True
            return None if done else [1, 2, 3, 4]

        def checkpoint(self):
            return self.done

    def process(ids):
        insert(ids, current_step())
        return ids

    def write(ids, ctx):
        insert([each + 100 for each in ids], ctx)
        if 3 in ids:
            raise ValueError

    execution = batch.job("job", Chunk("load", Batches(), write, process, 4, Skip(ValueError, limit=1))).run()

    assert (stored(), execution.counts.write_skips) == ([1, 2, 4, 101, 102, 104], 1)


@on_sqlite
@pytest.mark.parametrize(
    ("policy", "status", "paid"),
    [({"skip": Skip(ValueError, limit=1)}, "COMPLETED", [1, 3]), ({"retry": Retry(ValueError)}, "FAILED", [])],
)
def test_changes_to_objects_of_another_session_are_never_lost_silently(batch, db, stored, policy, status, paid):
    errors = [ValueError] * (2 if "skip" in policy else 1)
    with db.begin() as connection:
        connection.execute(sa.insert(Entry), [{"id": each} for each in (1, 2, 3)])

    def read(ctx):
        with orm.Session(db) as session:
            return session.scalars(sa.select(Entry).order_by(Entry.id)).all()

    def pay(entry):
        entry.note = "paid"
        return entry

    def write(entries, ctx):
        ctx.session.add_all(entries)
        if errors and 2 in [each.id for each in entries]:
            raise errors.pop()

    execution = batch.job("job", Chunk("load", read, write, pay, 3, resume="count", **policy)).run()

    with db.connect() as connection:
        assert (execution.status, connection.scalars(sa.select(Entry.id).filter_by(note="paid")).all()) == (
            status,
            paid,
        )


@dataclass
class Fee:
    cents: int


@on_sqlite
def test_items_that_are_changed_in_place_are_changed_once(batch, stored):
    time_outs = [TimeoutError]

    def process(row):
        row["cents"] *= 10
        if time_outs:
            raise time_outs.pop()
        return Fee(row["cents"])

    def write(fees, ctx):
        for fee in fees:
            fee.cents += 1
        insert([fee.cents for fee in fees], ctx)

    policies = {"skip": Skip(sa.exc.IntegrityError, limit=1), "retry": Retry(TimeoutError)}
    batch.job("job", over([{"cents": n} for n in (1, 2, 2)], write, processor=process, size=3, **policies)).run()

    assert stored() == [11, 21]


@on_sqlite
def test_closing_the_session_keeps_its_work_unless_the_block_raised(batch, stored):
    def work(ctx):
        with ctx.session as session:
            session.add(Entry(id=1))
            insert([2], ctx)
        with pytest.raises(ValueError), ctx.session as session:
            session.add(Entry(id=3))
            raise ValueError

    assert (batch.job("job", Tasklet("work", work)).run().status, stored()) == ("COMPLETED", [1, 2])


@on_sqlite
def test_a_processors_rollback_leaves_the_items_before_it(batch, stored):
    def process(number):
        session = current_step().session
        session.add(Entry(id=number))
        if number == 3:
            session.rollback()
        return number

    batch.job("job", numbers(4, lambda ids, ctx: None, processor=process, size=4)).run()

    assert stored() == [1, 2, 4]


@on_sqlite
@pytest.mark.parametrize("shape", [int, lambda n: (n, "x"), lambda n: {"note": "x", "id": n}, lambda n: Entry(id=n)])
def test_a_counted_reader_that_gives_other_items_is_not_resumed(batch, shape):
    left, written = [1, 2, 3, 4, 5], []

    def write(items, ctx):
        written.append(len(items))
        if len(written) == 2:
            raise OSError

    job = batch.job("job", Chunk("load", lambda ctx: map(shape, left), write, size=2, resume="count"))
    job.run()
    del left[:2]

    assert "use resume='start'" in job.run().error.message
    left[:0] = [1, 2]
    assert job.run().counts.written == 3


def test_a_writer_or_listener_that_would_never_run_is_refused(sqlite_batch):
    async def save(*arguments): ...

    for name, writer in {"coroutine": lambda ids, ctx: save(), "generator": lambda ids, ctx: (n for n in ids)}.items():
        assert f"returned a {name}" in sqlite_batch.job(name, numbers(1, writer)).run().error.message
    with pytest.raises(DefinitionError, match=r"Late\.write.* is async"):
        numbers(1, type("Late", (Writer,), {"write": save})())
    with pytest.raises(DefinitionError, match=r"Late\.before_step.* is async"):
        numbers(1, listeners=[type("Late", (), {"before_step": save})()])


@pytest.mark.parametrize("place", ["processor", "writer", "function of a ForEach"])
def test_an_item_that_is_found_bad_only_in_its_retry_is_skipped(sqlite_batch, place):
    outages, written = [ConnectionError()], []

    def send(text):
        if text == "n/a" and outages:
            raise outages.pop()
        return int(text)

    def write(items, ctx):
        written.extend(list(map(send, items)))

    items, options = ["1", "n/a", "3"], {"retry": Retry(ConnectionError), "skip": Skip(ValueError, limit=1)}
    if place == "function of a ForEach":
        step = ForEach("load", lambda ctx: items, lambda text, ctx: write([text], ctx), resume="count", **options)
    else:
        step = over(items, write, processor=send if place == "processor" else None, **options)
    run = sqlite_batch.job("load", step).run()

    assert (run.status, sorted(written)) == ("COMPLETED", [1, 3])
    assert [each.error_type for each in run.skips()] == ["ValueError"]
