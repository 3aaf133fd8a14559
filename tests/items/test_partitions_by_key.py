"""`Partitioned(by=)`, and the partitions of `Grouped`, keep the items of a key in one partition."""

import itertools
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Partitioned, Skip, Tasklet
from batch_celery.errors import DefinitionError
from batch_celery.items import (
    BadRecord,
    Grouped,
    JsonLinesReader,
    MultiWriter,
    OrmWriter,
    SqlReader,
    TableWriter,
    byte_ranges,
    key_ranges,
)
from batch_celery.items.arrow import ArrowCsvReader
from batch_celery.model.keys import key_digest, partition_number
from batch_celery.runtime.keyed import shares
from tests.conftest import open_batch
from tests.items.file_support import save
from tests.items.keyed_support import (
    IN_RUNS,
    SHUFFLED,
    Balance,
    Entry,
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
from tests.items.owners import execute, query
from tests.items.test_job_contract import Saboteur

make = pytest.fixture(reader_maker, name="make")


@pytest.mark.parametrize(
    ("kind", "database_url"),
    [*((kind, "sqlite") for kind in ("csv", "sql", "paged", "own", "list")), ("sql", "postgresql"), ("sql", "mysql")],
    indirect=["database_url"],
)
def test_the_items_of_a_key_go_to_one_partition_in_order(batch, db, make, kind, monkeypatch):
    monkeypatch.setattr(shares, "_MOST_PASSED", 1)
    items = [*SHUFFLED, {"id": 12, "account": None}] if kind == "sql" else SHUFFLED
    options = {"resume": "count"} if kind == "list" else {}
    writer = MultiWriter(record, Saboteur())
    step = Chunk("step", reader=make(kind, items), processor=summary, writer=writer, size=2, **options)

    run_through_sabotage(batch.job("job", Partitioned(step, by="account", grid_size=3)))
    assert ids_by_account(results(db)) == wanted(items)
    assert len({(account, part) for account, _, part in results(db)}) == len(wanted(items))
    assert len({part for *_, part in results(db)}) > 1


@only_sqlite
@pytest.mark.parametrize("grouped", [False, True])
def test_a_bad_record_stops_every_partition_so_that_it_can_be_mended(batch, db, make, tmp_path, grouped):
    text = "".join(f'{{"id": {item["id"]}, "account": "{item["account"]}"}}\n' for item in IN_RUNS)
    reader = JsonLinesReader(save(tmp_path, text.replace('{"id": 8', "{oops")))
    job = gather(batch, Grouped(reader, by="account") if grouped else reader, partitioned={"by": "account"}, size=1)
    assert [each.status for each in job.run().steps[0].partitions] == ["FAILED"] * 3

    save(tmp_path, text)
    assert job.run().status == "COMPLETED"
    assert ids_by_account(results(db)) == wanted(IN_RUNS)


@only_sqlite
@pytest.mark.parametrize("kind", ["csv", "own"])
def test_each_bad_record_is_skipped_once_and_every_item_has_its_own_place(batch, db, make, kind, monkeypatch):
    monkeypatch.setattr(shares, "_MOST_PASSED", 1)
    bad = {"id": "x", "account": "b"} if kind == "csv" else BadRecord("bad")
    keys = []

    def write(items, ctx):
        keys.append(ctx.idempotency_key)
        if items[0]["id"] == 9:
            raise LookupError

    reader = make(kind, [bad, *SHUFFLED[:7], bad, *SHUFFLED[7:]])
    step = Chunk("step", reader=reader, writer=write, skip=Skip(BadRecord, LookupError, limit=3), size=20)
    execution = batch.job("job", Partitioned(step, by="account", grid_size=3)).run()

    assert (execution.counts.read, execution.counts.read_skips, len(set(keys))) == (11, 2, 11)
    if kind == "csv":
        assert sorted((skip.line, skip.record) for skip in execution.skips()) == [(2, "x,b"), (5, "x,b"), (7, "9,c")]


@only_sqlite
@pytest.mark.parametrize("kind", ["csv", "sql"])
def test_partitions_that_upsert_by_their_key_need_no_order(batch, db, make, kind):
    reader = Grouped(make(kind, IN_RUNS), by="account")
    faults = [RuntimeError()]

    def balance(group):
        if faults:
            raise faults.pop()
        return {"account": group.key, "id": len(group)}

    step = Chunk("step", reader=reader, processor=balance, writer=TableWriter(Balance, upsert=True))
    statuses = [each.status for each in batch.job("job", Partitioned(step, grid_size=4)).run().steps[0].partitions]
    assert "COMPLETED" in statuses[statuses.index("FAILED") :]


@only_sqlite
def test_a_job_that_moves_a_row_to_another_key_is_refused(batch, db, make):
    def merge(items, ctx):
        ctx.connection.execute(sa.update(Entry).where(Entry.id == items[0]["id"]).values(account="e"))

    step = Chunk("step", reader=make("sql", SHUFFLED), writer=merge)
    assert "could then be read twice" in str(batch.job("job", Partitioned(step, by="account", grid_size=3)).run().error)


@pytest.mark.parametrize(
    ("kind", "database_url"),
    [("groups", "sqlite"), ("objects", "sqlite"), ("rows", "postgresql"), ("rows", "mysql")],
    indirect=["database_url"],
)
def test_a_job_that_changes_what_a_function_takes_for_the_key_is_refused(batch, db, make, kind):
    table = make("sql", IN_RUNS)

    def job(name, account):
        def change(entry):
            entry.account = account(entry.account)
            return entry

        def update(items, ctx):
            for row in itertools.chain(*items) if kind == "groups" else items:
                ctx.connection.execute(sa.update(Entry).filter_by(id=row["id"]).values(account=account(row["account"])))

        def by(item):
            return (item.account if kind == "objects" else item["account"])[0]

        if kind == "objects":
            step = Chunk("step", reader=SqlReader(sa.select(Entry)), processor=change, writer=OrmWriter())
        else:
            step = Chunk("step", reader=Grouped(table, by=by) if kind == "groups" else table, writer=update)
        return batch.job(name, Partitioned(step, by=None if kind == "groups" else by, grid_size=3))

    assert job("keeps", lambda account: f"{account}+").run().status == "COMPLETED"
    assert query(db, "SELECT account FROM entries ORDER BY id") == [(f"{row['account']}+",) for row in IN_RUNS]
    assert "has changed to 'e'" in str(job("moves", lambda account: "e").run().error)


@only_sqlite
def test_what_could_cut_a_key_is_refused(batch, db, make, tmp_path):
    file, table = make("csv", IN_RUNS), make("sql", IN_RUNS)
    by_account = Grouped(table, by="account")
    cases = [
        (Grouped(file, by="account"), {"partitioner": byte_ranges(file, size=9)}, "could cut a group in two"),
        (by_account, {"partitioner": key_ranges(Entry.id)}, "could cut a group in two"),
        (by_account, {"by": "id"}, "Partition by the group's key"),
        (file, {"by": "acount"}, "finds no key in {'id': 1, 'account': 'd'}"),
        (file, {"by": lambda item: object()}, "cannot be a key"),
        (ArrowCsvReader(tmp_path / "1.csv"), {"by": "account"}, "reads whole batches"),
    ]
    for number, (reader, options, message) in enumerate(cases):
        job = gather(batch, reader, name=f"job{number}", partitioned=options, skip=Skip(Exception, limit=99))
        assert message in str(job.run().error)
    assert set(ids_by_account(results(db)).items()) <= set(wanted(IN_RUNS).items())

    assert gather(batch, by_account, partitioned={"partitioner": key_ranges(Entry.account)}).run().counts.written == 5
    execute(db, "DELETE FROM entries")
    assert gather(batch, by_account, name="empty", partitioned={}).run().status == "COMPLETED"

    with pytest.raises(DefinitionError, match="either by= or a partitioner"):
        gather(batch, file, partitioned={"by": "account", "partitioner": key_ranges(Entry.id)})
    with pytest.raises(DefinitionError, match="no items"):
        Partitioned(Tasklet("step", print), by="account")
    with pytest.raises(DefinitionError, match="groupby"):
        Grouped([], by="account")


@pytest.mark.parametrize("grouped", [False, True])
def test_a_restart_refuses_partitions_that_were_cut_by_another_key(sqlite_url, grouped):
    engine = sa.create_engine(sqlite_url, poolclass=sa.NullPool)
    Entry.__table__.create(engine)
    execute(engine, "INSERT INTO entries VALUES (1, 'a'), (2, 'a')")
    errors = []
    for by in ("id", "account"):
        reader = SqlReader(sa.select(Entry.id, Entry.account))
        step = Chunk("step", reader=Grouped(reader, by=by) if grouped else reader, writer=lambda items, ctx: 1 / 0)
        with open_batch(sqlite_url) as batch:
            errors.append(str(batch.job("job", Partitioned(step, by=None if grouped else by, grid_size=2)).run().error))
    assert "ZeroDivisionError" in errors[0]
    assert ("could cut a group" if grouped else "do not go by its present by=") in errors[1]


def test_a_keys_partition_is_the_same_in_every_process_and_release():
    keys = ["a", 7, None, date(2026, 1, 2), datetime(2026, 1, 2, tzinfo=UTC), UUID(int=1), b"x", ("a", Decimal("1.5"))]
    assert [partition_number(key, 1000) for key in keys] == [343, 890, 680, 389, 453, 696, 241, 728]
    assert key_digest(("a", 7)) == "8e6bfcc30d33ac3a813632f6"
    assert len({partition_number(key, 1000) for key in (7, 7.0, Decimal("7.00"), "007", " 7")}) == 1
    assert len({key_digest(key) for key in (70, 70.0, Decimal("7E1"), "70", "070")}) == 3
