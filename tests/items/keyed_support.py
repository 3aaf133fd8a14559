"""Items with keys, in each kind of reader, and jobs that note what they get."""

import itertools

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk, Partitioned
from batch_celery.items import (
    CsvReader,
    Origin,
    PagedReader,
    Reader,
    SqlReader,
)
from tests.items.file_support import save
from tests.items.owners import query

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


def reader_maker(db, tmp_path):
    """The fixture `make`: `make(kind, items)` gives a reader of those items."""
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
