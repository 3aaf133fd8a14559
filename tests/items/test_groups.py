"""`Grouped` and `Partitioned(by=)` keep the items of a key together, whatever fails."""

import itertools
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk, ForEach, Partitioned, Retry, Skip, Tasklet
from batch_celery.errors import DefinitionError
from batch_celery.items import (
    BadRecord,
    CsvReader,
    Grouped,
    JsonLinesReader,
    MultiWriter,
    Origin,
    OrmWriter,
    PagedReader,
    Reader,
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
from tests.items.owners import execute, query
from tests.items.test_job_contract import Saboteur

only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
ROW = {"id": int, "account": str}
IN_RUNS = [{"id": n, "account": account} for n, account in enumerate("dddaccbbbbe", 1)]
SHUFFLED = [{"id": n, "account": account} for n, account in enumerate("abcadbeacba", 1)]


class Base(orm.DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entries"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    account = orm.mapped_column(sa.String(9))


class Result(Base):
    __tablename__ = "results"
    number = orm.mapped_column(sa.Integer, primary_key=True)
    account = orm.mapped_column(sa.String(9))
    id = orm.mapped_column(sa.Integer)
    ids = orm.mapped_column(sa.String(99))
    part = orm.mapped_column(sa.String(9))


class Balance(Base):
    __tablename__ = "balances"
    account = orm.mapped_column(sa.String(9), primary_key=True)
    id = orm.mapped_column(sa.Integer)


class ListReader(Reader):
    """It changes its checkpoint in place, and gives all items the same origin."""

    def __init__(self, items):
        self.items = items

    def open(self, ctx, checkpoint):
        self.at = checkpoint or [0]

    def read(self):
        if self.at[0] == len(self.items):
            return None
        self.at[0] += 1
        if isinstance(item := self.items[self.at[0] - 1], Exception):
            raise item
        return item

    def checkpoint(self):
        return self.at

    def locate(self, index):
        return Origin("the list")


@pytest.fixture
def make(db, tmp_path):
    Base.metadata.create_all(db)

    def make(kind, items):
        if kind == "csv":
            lines = [f"{item['id']},{item['account']}\n" for item in items]
            save(tmp_path, "".join(["id,account\n", *lines[:5]]), "1.csv")
            save(tmp_path, "".join(["id,account\n", *lines[5:]]), "2.csv")
            return CsvReader(tmp_path / "*.csv", ROW)
        if kind == "sql":
            with db.begin() as connection:
                connection.execute(sa.insert(Entry), items)
            return SqlReader(sa.select(Entry.id, Entry.account), page_size=2)
        if kind == "paged":
            return PagedReader(lambda at, ctx: (items[at : at + 3], at + 3 if at < len(items) else None), start=0)
        return ListReader(items) if kind == "own" else lambda ctx: items

    return make


def summary(group):
    ids = [each["id"] for each in (group if isinstance(group, list) else [group])]
    account = (group[0] if isinstance(group, list) else group)["account"]
    return {"account": account, "id": ids[0], "ids": ",".join(map(str, ids))}


def record(items, ctx):
    ctx.connection.execute(sa.insert(Result), [item | {"part": ctx.partition_name} for item in items])


def results(db):
    return query(db, "SELECT account, ids, part FROM results ORDER BY number")


def ids_by_account(pairs):
    found = {}
    for account, ids, *_ in pairs:
        found.setdefault(account, []).append(str(ids))
    return {account: ",".join(ids) for account, ids in found.items()}


def wanted(items):
    return ids_by_account((item["account"], item["id"]) for item in items)


def run_through_sabotage(job):
    for failures in itertools.count():
        if (execution := job.run()).status == "COMPLETED":
            assert failures
            return execution
        assert "Sabotage" in str(execution.error)
        assert failures < 15
    raise AssertionError


def gather(batch, reader, *, partitioned=None, name="job", **options):
    step = Chunk("step", reader=reader, processor=summary, writer=record, **options)
    return batch.job(name, step if partitioned is None else Partitioned(step, grid_size=3, **partitioned))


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
def test_for_each_calls_its_function_once_for_each_group(batch, make):
    calls = {}

    def send(group, ctx):
        calls[ctx.idempotency_key] = (group.key, len(group))

    step = ForEach("send", Grouped(make("csv", IN_RUNS), by="account"), send)
    assert batch.job("job", Partitioned(step, grid_size=3)).run().status == "COMPLETED"
    assert sorted(calls.values()) == [("a", 1), ("b", 4), ("c", 2), ("d", 3), ("e", 1)]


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
