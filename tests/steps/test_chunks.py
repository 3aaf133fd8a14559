import sqlite3
from collections import Counter

import pytest
import sqlalchemy as sa

from batch_celery import BadRecord, Chunk, Counts, Param, Retry, Skip, current_step
from batch_celery.items import Reader, Writer
from tests.steps.ledger import Entry, add, insert, numbers

each_way = pytest.mark.parametrize("write", [insert, add], ids=["connection", "session"])


def failing_on(bad, write=insert, error=ValueError):
    def writer(ids, ctx):
        write(ids, ctx)
        if found := bad & set(ids):
            raise error(f"bad {min(found)}")

    return writer


@each_way
def test_a_failed_chunk_takes_its_checkpoint_with_it(batch, stored, write):
    bad = {35}
    job = batch.job("job", numbers(100, failing_on(bad, write), size=10))

    assert (job.run().counts, stored()) == (Counts(read=30, written=30, commits=3), list(range(1, 31)))
    bad.clear()
    load = job.run().steps["load"]
    assert (load.counts.read, load.totals.read, stored()) == (70, 100, list(range(1, 101)))


@each_way
def test_items_that_insert_and_then_raise_are_skipped_and_not_stored(batch, stored, write):
    execution = batch.job("job", numbers(4, failing_on({2, 3}, write), size=4, skip=Skip(ValueError, limit=2))).run()

    assert (stored(), execution.counts) == ([1, 4], Counts(read=4, written=2, write_skips=2, commits=1))


@each_way
def test_a_row_that_the_database_rejects_is_skipped(batch, stored, write):
    step = numbers(
        6, write, processor=lambda n: {3: 1, 5: 4}.get(n, n), size=3, skip=Skip(sa.exc.IntegrityError, limit=2)
    )

    execution = batch.job("job", step).run()

    assert stored() == [1, 2, 4, 6]
    assert [(skip.position, skip.error_type) for skip in execution.skips()] == [
        (3, "IntegrityError"),
        (5, "IntegrityError"),
    ]


@each_way
def test_a_processors_sql_and_state_go_back_with_its_failed_attempts(batch, stored, write):
    attempts = Counter()

    def process(number):
        ctx = current_step()
        write([number], ctx)
        ctx.state.setdefault("seen", []).append(number)
        ctx.job_state["sum"] = ctx.job_state.get("sum", 0) + number
        attempts[number] += 1
        if number in (1, 4) or (number == 3 and attempts[3] < 3):
            raise ValueError
        return number + 100

    policies = {"skip": Skip(ValueError, limit=2), "retry": Retry(ValueError, limit=2)}
    execution = batch.job("job", numbers(5, write, processor=process, size=5, **policies)).run()

    assert stored() == [2, 3, 5, 102, 103, 105]
    assert (execution.steps["load"].state, execution.job_state) == ({"seen": [2, 3, 5]}, {"sum": 10})


def test_a_session_and_state_that_a_writer_keeps_go_back_too(batch, stored):
    class Keeps(Writer):
        def open(self, ctx, checkpoint):
            self.session, self.state = ctx.session, ctx.state

        def write(self, ids):
            self.session.add_all(Entry(id=each) for each in ids)
            self.state["sum"] = self.state.get("sum", 0) + sum(ids)
            if {2, 5} & set(ids):
                raise ValueError

    execution = batch.job("job", numbers(6, Keeps(), size=3, skip=Skip(ValueError, limit=2))).run()

    assert (stored(), execution.steps["load"].state) == ([1, 3, 4, 6], {"sum": 14})


def test_changes_to_loaded_objects_go_back_with_a_skipped_item(batch, db, stored):
    with db.begin() as connection:
        connection.execute(sa.insert(Entry), [{"id": each} for each in range(1, 7)])

    def mark(entry):
        entry.note = "done"
        if entry.id in (2, 5):
            raise ValueError
        return entry

    step = Chunk(
        "mark",
        reader=lambda ctx: ctx.session.scalars(sa.select(Entry).order_by(Entry.id)).all(),
        resume="count",
        processor=mark,
        writer=lambda entries, ctx: None,
        size=3,
        skip=Skip(ValueError, limit=2),
    )

    assert batch.job("job", step).run().counts.written == 4
    with db.connect() as connection:
        assert connection.scalars(sa.select(Entry.id).filter_by(note="done").order_by(Entry.id)).all() == [1, 3, 4, 6]


class Lines(Reader):
    def open(self, ctx, checkpoint):
        self.line = checkpoint or 0

    def read(self):
        self.line += 1
        if self.line == 2:
            raise BadRecord("line 2 is torn")
        return self.line if self.line < 10 else None

    def checkpoint(self):
        return self.line


def test_skips_are_stored_once_with_position_and_error_and_outlive_a_restart(batch, stored):
    def process(number):
        if number == 8 and current_step().execution_id == 1:
            raise OSError
        return None if number == 3 else number + 0 // (number - 4)

    skip = Skip(ValueError, ZeroDivisionError, limit=3, exit_code="COMPLETED WITH SKIPS")
    job = batch.job("job", Chunk("load", Lines(), failing_on({5}), process, size=6, skip=skip))

    assert "position 8" in job.run().error.message
    done = job.run()

    assert stored() == [1, 6, 7, 8, 9]
    assert [(each.phase, each.position, each.item, each.error_type) for each in done.skips()] == [
        ("read", 2, None, "BadRecord"),
        ("process", 4, "4", "ZeroDivisionError"),
        ("write", 5, "5", "ValueError"),
    ]
    assert [each.error for each in done.skips()][::2] == ["line 2 is torn", "bad 5"]
    load = done.steps["load"]
    assert (load.counts.skipped, load.totals.skipped, load.exit_code) == (0, 3, "COMPLETED WITH SKIPS")


def test_one_skip_too_many_names_the_limit_the_item_and_the_cause(batch, stored):
    error = batch.job("job", numbers(9, failing_on({2, 7}), size=3, skip=Skip(ValueError, limit=1))).run().error

    assert (error.type, error.root_cause, stored()) == ("SkipLimitExceeded", "ValueError: bad 7", [1, 3, 4, 5, 6])
    assert all(words in error.message for words in ("'load'", "may skip 1", "position 7"))


def test_total_limit_is_not_renewed_by_a_restart(batch, stored):
    job = batch.job("job", numbers(9, failing_on({2, 7}), size=3, skip=Skip(ValueError, total_limit=1)))

    assert [job.run().error.type for _ in range(2)] == ["SkipLimitExceeded"] * 2
    assert stored() == [1, 3, 4, 5, 6]


@pytest.mark.parametrize("option", ["limit", "total_limit"])
def test_a_skip_limit_may_be_a_parameter(sqlite_batch, option):
    step = numbers(9, failing_on({2, 7}, write=lambda ids, ctx: None), skip=Skip(ValueError, **{option: Param("most")}))
    job = sqlite_batch.job("job", step)

    assert "may skip no items, and one has failed" in job.run({"most": 0}).error.message
    assert "raise the parameter most" in job.run({"most": 1}).error.message
    assert "the parameter most is None" in job.run({"most": None}).error.message
    assert job.run({"most": "2"}).counts.skipped == 2


def test_a_lost_connection_is_never_skipped(batch, stored):
    step = numbers(3, failing_on({2}, error=ConnectionResetError), size=3, skip=Skip(Exception, limit=9))

    assert (batch.job("job", step).run().error.type, stored()) == ("ConnectionResetError", [])


def test_a_generators_error_is_not_taken_for_the_end_of_its_input(batch, stored):
    torn = [ValueError("torn")]

    def read(ctx):
        yield from (1, 2, 3)
        if torn:
            raise torn.pop()
        yield from (4, 5)

    policies = {"skip": Skip(ValueError, limit=9), "retry": Retry(ValueError)}
    job = batch.job("job", Chunk("load", read, insert, size=2, resume="count", **policies))

    assert (job.run().error.message, stored()) == ("torn", [1, 2])
    assert (job.run().status, stored()) == ("COMPLETED", [1, 2, 3, 4, 5])


def test_an_iterable_that_gives_what_is_left_is_read_from_its_start(batch, stored):
    bad = {4}
    job = batch.job(
        "job", Chunk("load", lambda ctx: sorted({*range(1, 7)} - {*stored()}), failing_on(bad), size=2, resume="start")
    )

    job.run()
    bad.clear()

    assert (job.run().counts.read, stored()) == (4, [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_an_iterable_that_has_shrunk_below_its_checkpoint_is_an_error(batch, stored):
    items = [1, 2, 3, 4, 5]
    job = batch.job("job", Chunk("load", lambda ctx: items, failing_on({5}), size=2, resume="count"))

    job.run()
    del items[:4]

    assert "had committed 4 items, but its reader now gives only 1" in job.run().error.message


@pytest.mark.parametrize(
    ("items", "resume", "remedy"),
    [([1], None, "resume='count'"), ({"a", "b"}, "count", "Use sorted()"), ("in.csv", "count", "iterable of items")],
)
def test_an_iterable_that_cannot_be_resumed_writes_nothing(sqlite_batch, items, resume, remedy):
    written = []
    step = Chunk("load", lambda ctx: items, lambda ids, ctx: written.extend(ids), resume=resume)

    assert remedy in sqlite_batch.job("job", step).run().error.message
    assert written == []


@pytest.mark.parametrize("skipped", [(ValueError,), (ValueError, TimeoutError)])
def test_an_item_is_retried_while_a_failed_chunk_is_written_item_by_item(sqlite_batch, skipped):
    written, timeouts = [], [TimeoutError()]

    def write(items, ctx):
        if 1 in items:
            raise ValueError("bad")
        if 2 in items and timeouts:
            raise timeouts.pop()
        written.extend(items)

    policies = {"skip": Skip(*skipped, limit=5), "retry": Retry(TimeoutError)}
    step = Chunk("load", lambda ctx: [1, 2, 3], write, resume="count", size=3, **policies)
    execution = sqlite_batch.job("job", step).run()

    assert (execution.status, written) == ("COMPLETED", [2, 3])
    assert (execution.counts.skipped, execution.counts.retries) == (1, 1)


@pytest.mark.parametrize(
    ("fits", "status", "expected"), [(4, "COMPLETED", [16, 16, 16, 4, 16]), (0, "FAILED", [16, 16, 16, 4, 1, 1])]
)
def test_a_chunk_that_keeps_losing_its_lock_is_made_smaller(sqlite_batch, fits, status, expected):
    sizes = []

    def write(items, ctx):
        sizes.append(len(items))
        if len(items) > fits and items[0] == 0:
            busy = sqlite3.OperationalError("database is locked")
            busy.sqlite_errorname = "SQLITE_BUSY"
            raise sa.exc.OperationalError("UPDATE", None, busy)

    step = Chunk("load", lambda ctx: range(20), write, resume="count", size=16, transferable=True)

    execution = sqlite_batch.job("job", step).run()

    assert (execution.status, sizes) == (status, expected)
    assert ("last commit 5 times" in str(execution.error)) == (status == "FAILED")
