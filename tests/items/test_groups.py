"""`Grouped` gives the items of a key as one item, whatever fails."""

import itertools
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, ForEach, Partitioned, Retry, Skip
from batch_celery.items import (
    BadRecord,
    CsvReader,
    Grouped,
    MultiWriter,
    OrmWriter,
    PagedReader,
    SqlReader,
)
from tests.items.file_support import save
from tests.items.keyed_support import (
    IN_RUNS,
    ROW,
    SHUFFLED,
    Balance,
    Entry,
    ListReader,
    gather,
    ids_by_account,
    only_sqlite,
    reader_maker,
    record,
    results,
    run_through_sabotage,
    summary,
    wanted,
)
from tests.items.owners import query
from tests.items.test_job_contract import Saboteur

make = pytest.fixture(reader_maker, name="make")


@only_sqlite
@pytest.mark.parametrize(
    ("kind", "size", "partitioned"),
    [
        *((kind, *how) for kind in ("csv", "sql", "own") for how in [(1, None), (2, {})]),
        ("paged", 1, {}),
        ("sql", 1, {"by": lambda item: item["account"]}),
        ("csv", 1, {"by": lambda item: item["account"]}),
    ],
)
def test_no_failure_or_partition_cuts_a_group(batch, db, make, kind, size, partitioned):
    items = SHUFFLED if kind == "sql" else IN_RUNS
    reader = Grouped(make(kind, items), by="account")
    step = Chunk("step", reader=reader, processor=summary, writer=MultiWriter(record, Saboteur()), size=size)
    job = batch.job("job", step if partitioned is None else Partitioned(step, grid_size=3, **partitioned))

    run_through_sabotage(job)
    assert sorted(row[:2] for row in results(db)) == sorted(wanted(items).items())
    assert (len({row[2] for row in results(db)}) > 1) == (partitioned is not None)


@only_sqlite
@pytest.mark.parametrize("kind", ["csv", "paged", "own"])
@pytest.mark.parametrize("partitioned", [None, {}])
def test_a_key_that_comes_back_is_refused_before_any_write(batch, db, make, kind, partitioned):
    reader = Grouped(make(kind, [*IN_RUNS, {"id": 12, "account": "c"}]), by="account")
    error = str(gather(batch, reader, partitioned=partitioned, size=1).run().error)
    assert "account='c' comes back in " in error
    assert kind != "csv" or "2.csv, line 8" in error
    assert results(db) == []


@pytest.mark.parametrize("database_url", ["mysql"], indirect=True)
def test_keys_that_only_the_collation_finds_equal_are_refused(batch, make):
    reader = make("sql", [{"id": n, "account": account} for n, account in enumerate("aAa", 1)])
    assert "sorts another text as equal" in str(gather(batch, Grouped(reader, by="account")).run().error)


@only_sqlite
@pytest.mark.parametrize("partitioned", [None, {"by": "account"}])
@pytest.mark.parametrize(
    ("lines", "kept", "skipped"),
    [
        ("1,a x,a 3,a 4,b", {"b": "4"}, ["1,a x,a 3,a"]),
        ("1,a x,b y,b 4,b 5,c", {"a": "1", "c": "5"}, ["x,b y,b 4,b"]),
        ("1,a x,b 3,c", {"a": "1", "c": "3"}, ["x,b"]),
        # These do not show their keys.
        ("1,a 2,a,? 3,a 4,b", {"b": "4"}, ["1,a 2,a,? 3,a"]),
        ("1,a 2,b 3,b,? 4,c 5,d", {"a": "1", "d": "5"}, ["2,b 3,b,?", "4,c"]),
        ("1,a 2,?,? 3,?,? 4,?,? 5,a 6,b", {"b": "6"}, ["1,a 2,?,?", "3,?,?", "4,?,? 5,a"]),
    ],
)
def test_a_bad_record_costs_its_whole_group_once(batch, db, make, tmp_path, partitioned, lines, kept, skipped):
    path = save(tmp_path, "\n".join(["id,account", *lines.split()]))
    reader = Grouped(CsvReader(path, ROW, delimiter=",", header_line=1, footer=0), by="account")
    step = Chunk(
        "step",
        reader=reader,
        processor=summary,
        writer=MultiWriter(record, Saboteur()),
        size=1,
        skip=Skip(BadRecord, limit=9),
    )
    execution = run_through_sabotage(
        batch.job("job", Partitioned(step, grid_size=3, **partitioned) if partitioned else step)
    )

    assert ids_by_account(results(db)) == kept
    skips = sorted(execution.skips(), key=lambda skip: skip.line)
    assert [skip.record.replace("\n", " ") for skip in skips] == skipped
    assert all("in.csv, line" in skip.error for skip in skips)


@dataclass
class Tidied:
    id: int
    account: str

    def __post_init__(self):
        self.account = self.account.upper()


@only_sqlite
def test_the_key_of_a_bad_record_is_not_trusted_if_the_row_type_may_change_it(batch, tmp_path):
    seen = []
    reader = Grouped(CsvReader(save(tmp_path, "id,account\n1,a\nx,a\n3,b\n4,c\n"), Tidied), by="account")
    step = Chunk("step", reader=reader, writer=lambda groups, ctx: seen.extend(groups), skip=Skip(BadRecord, limit=2))
    batch.job("job", step).run()
    assert [(group.key, group.account, group) for group in seen] == [("C", "C", [Tidied(4, "c")])]


@only_sqlite
def test_rows_added_to_a_committed_group_never_give_a_second_one(batch, db, make, tmp_path):
    faults = [RuntimeError()]

    def add_interest(items, ctx):
        ctx.connection.execute(sa.insert(Entry), [{"account": item["account"]} for item in items])
        if items[0]["account"] == "c" and faults:
            raise faults.pop()

    reader = Grouped(make("sql", SHUFFLED), by="account")
    job = batch.job(
        "sql", Chunk("step", reader=reader, processor=summary, writer=MultiWriter(record, add_interest), size=1)
    )
    assert [job.run().status for _ in range(2)] == ["FAILED", "COMPLETED"]
    assert [row[:2] for row in results(db)] == sorted(wanted(SHUFFLED).items())

    job = gather(batch, Grouped(CsvReader(save(tmp_path, "id,account\n1,a\nx,b\n"), ROW), by="account"), size=1)
    assert job.run().counts.written == 1
    save(tmp_path, "id,account\n1,a\n2,a\n")
    assert "more items with account='a', whose group this job has already committed" in str(job.run().error)


@only_sqlite
def test_a_group_of_objects_is_saved_or_retried_whole(batch, db, make):
    make("sql", SHUFFLED)
    faults = [TimeoutError()]

    def drop_last(group):
        group.pop()
        if faults:
            raise faults.pop()
        return [Balance(account=group.account, id=len(group))]

    reader = Grouped(SqlReader(sa.select(Entry).order_by(Entry.id.desc())), by=["account"])
    batch.job(
        "job", Chunk("step", reader=reader, processor=drop_last, writer=OrmWriter(), retry=Retry(TimeoutError))
    ).run()
    assert query(db, "SELECT * FROM balances ORDER BY account") == [("a", 3), ("b", 2), ("c", 1), ("d", 0), ("e", 0)]


@only_sqlite
def test_a_read_that_fails_inside_a_group_is_retried_or_refused(batch, db, make):
    def flaky():
        calls = itertools.count()

        def fetch(at, ctx):
            if next(calls) == 12:  # The check for runs has read all pages by then.
                raise TimeoutError
            return IN_RUNS[at[0] : at[0] + 1], [at[0] + 1] if at[0] < 10 else None

        return Grouped(PagedReader(fetch, start=[0]), by="account")

    assert gather(batch, flaky(), retry=Retry(TimeoutError)).run().counts.retries == 1
    assert ids_by_account(results(db)) == wanted(IN_RUNS)
    error = gather(batch, flaky(), name="skip", skip=Skip(TimeoutError, limit=1), size=1).run().error
    assert "in the middle of the group account='d'" in str(error)
    moving = Grouped(ListReader([IN_RUNS[0], KeyError(), IN_RUNS[1]]), by="account")
    assert "must raise BadRecord" in str(gather(batch, moving, name="own", skip=Skip(KeyError, limit=1)).run().error)


@only_sqlite
def test_for_each_calls_its_function_once_for_each_group(batch, make):
    calls = {}

    def send(group, ctx):
        calls[ctx.idempotency_key] = (group.key, len(group))

    step = ForEach("send", Grouped(make("csv", IN_RUNS), by="account"), send)
    assert batch.job("job", Partitioned(step, grid_size=3)).run().status == "COMPLETED"
    assert sorted(calls.values()) == [("a", 1), ("b", 4), ("c", 2), ("d", 3), ("e", 1)]
