"""The parts of a random job: postings are read, turned from units into cents, and written, with faults on the way."""

import csv
import json
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Listener
from batch_celery.items import (
    CsvReader,
    CsvWriter,
    FixedWidthReader,
    JsonLinesReader,
    JsonLinesWriter,
    MultiWriter,
    OrmWriter,
    PagedReader,
    SqlReader,
    TableWriter,
    key_ranges,
)

ACCOUNTS = range(1, 7)
FIELDS = {"id": int, "account": int, "amount": int}


class Base(orm.DeclarativeBase):
    pass


def key():
    return orm.mapped_column(sa.Integer, primary_key=True, autoincrement=False)


class Account(Base):
    __tablename__ = "accounts"
    id = key()
    balance = orm.mapped_column(sa.Integer, nullable=False)


class Posting(Base):
    __tablename__ = "postings"
    id = key()
    account = orm.mapped_column(sa.ForeignKey("accounts.id"), nullable=False)
    amount = orm.mapped_column(sa.Integer, sa.CheckConstraint("amount > -100"), nullable=False)
    owner = orm.relationship(Account)


class Copy(Base):
    __tablename__ = "copies"
    id = key()
    account = orm.mapped_column(sa.Integer)
    amount = orm.mapped_column(sa.Integer, sa.CheckConstraint("amount > -100"))


class Latest(Base):
    __tablename__ = "latest"
    id = orm.mapped_column(sa.Integer)
    account = key()
    amount = orm.mapped_column(sa.Integer, sa.CheckConstraint("amount > -100"))


@dataclass(slots=True)
class Row:
    id: int
    account: int
    amount: int


class Crash(Exception):
    pass


class Unwanted(Exception):
    pass


class Scenario(Listener):
    """A negative amount is rejected by every table. Each other fault strikes chosen ids."""

    SKIPPED = (Unwanted, sa.exc.IntegrityError)

    def __init__(self, chance, batch, db, folder):
        self.chance, self.batch, self.db, self.folder = chance, batch, db, folder
        ids = range(1, chance.choice([2, 30, 60]))
        amounts = [-1, *range(1, 15)]
        self.rows = [{"id": n, "account": chance.choice(ACCOUNTS), "amount": chance.choice(amounts)} for n in ids]
        self.filtered, self.unwanted, self.time_outs, self.crashes = (self.some(ids) for _ in range(4))
        self.chunks, self.lost_chunks, self.stops = 0, self.some(range(1, 9)), self.some(range(1, 9))
        Base.metadata.create_all(db)
        with db.begin() as connection:
            for table in reversed(Base.metadata.sorted_tables):
                connection.execute(table.delete())
            connection.execute(sa.insert(Account), [{"id": each, "balance": 0} for each in ACCOUNTS])
            connection.execute(sa.insert(Posting), self.rows)

    def some(self, values):
        return set(self.chance.sample(values, min(len(values), self.chance.randrange(3))))

    def after_chunk(self, ctx):
        self.chunks += 1
        if self.chunks in self.lost_chunks:
            raise Crash
        if self.chunks in self.stops:
            self.batch.execution(ctx.execution_id).stop()

    def processor(self, change):
        """Filters, or else changes the item in place and only then meets its faults."""

        def process(item):
            number = item["id"] if isinstance(item, dict) else item.id
            if number in self.filtered:
                return None
            result = change(item)
            for faults, error in ((self.time_outs, TimeoutError), (self.crashes, Crash)):
                if number in faults:
                    faults.remove(number)
                    raise error
            if number in self.unwanted:
                raise Unwanted
            return result

        return process

    def expect(self, actual, result, *, rejects=True):
        """The plain loop. `result` makes the expected data from the rows that get through."""
        kept = [row for row in self.rows if row["id"] not in self.filtered]
        good = [row for row in kept if row["id"] not in self.unwanted and (row["amount"] > 0 or not rejects)]
        self.expected_skips, self.actual = len(kept) - len(good), actual
        self.expected = lambda: result([(row["id"], row["account"], row["amount"] * 100) for row in good])

    def table(self, model):
        with self.db.connect() as connection:
            return sorted(map(tuple, connection.execute(sa.select(model.__table__))))

    def files(self, suffix, parse):
        rows = [row for path in self.folder.glob(f"out*.{suffix}") for row in parse(path.read_text().splitlines())]
        return sorted(tuple(int(row[name]) for name in FIELDS) for row in rows)

    def save(self, name, header, line):
        (self.folder / name).write_text(header + "".join(line(row) + "\n" for row in self.rows))
        return self.folder / name

    @property
    def page_size(self):
        return self.chance.choice([3, 10, 2000])


def in_cents(item):
    if isinstance(item, dict):
        item["amount"] *= 100
        return item
    item.amount *= 100
    return {name: getattr(item, name) for name in FIELDS}


def csv_file(scenario):
    path = scenario.save("in.csv", "id,account,amount\n", "{id},{account},{amount}".format_map)
    return {"reader": CsvReader(path, scenario.chance.choice([Row, FIELDS]))}, [None]


def json_lines(scenario):
    return {"reader": JsonLinesReader(scenario.save("in.jsonl", "", json.dumps))}, [None]


def fixed_width(scenario):
    path = scenario.save("in.txt", "", "{id:4}{account:4}{amount:4}".format_map)
    return {"reader": FixedWidthReader(path, Row, columns=dict.fromkeys(FIELDS, 4))}, [None]


def table_rows(scenario):
    reader = SqlReader(sa.select(Posting.__table__), page_size=scenario.page_size)
    return {"reader": reader}, [None, key_ranges(Posting.id), key_ranges(Posting.account)]


def objects(scenario):
    reader = SqlReader(sa.select(Posting).options(orm.joinedload(Posting.owner)), page_size=scenario.page_size)
    return {"reader": reader}, [None, key_ranges(Posting.id), key_ranges(Posting.account)]


def pages(scenario):
    size = scenario.page_size

    def fetch(start, ctx):
        following = start + size if start + size < len(scenario.rows) else None
        return [dict(row) for row in scenario.rows[start : start + size]], following

    return {"reader": PagedReader(fetch, start=0)}, []


def iterable(scenario):
    def read(ctx):
        return (Row(**row) for row in scenario.rows[ctx.partition.get("start") : ctx.partition.get("end")])

    def split(ctx, parts):
        return {str(n): {"start": n * 60 // parts, "end": (n + 1) * 60 // parts} for n in range(parts)}

    return {"reader": read, "resume": "count"}, [split]


def copy_in_cents(item):
    """A write of SQL would refuse to leave a change to a loaded object unsaved."""
    return in_cents(Row(item.id, item.account, item.amount) if isinstance(item, Posting) else item)


def last_of_each_account(rows):
    return sorted({row[1]: row for row in rows}.values())


def insert(scenario):
    scenario.expect(lambda: scenario.table(Copy), sorted)
    writer = TableWriter(Copy, upsert=scenario.chance.random() < 0.5, copy=scenario.chance.random() < 0.5)
    return {"processor": scenario.processor(copy_in_cents), "writer": writer}


def upsert(scenario):
    scenario.expect(lambda: scenario.table(Latest), last_of_each_account)
    return {"processor": scenario.processor(copy_in_cents), "writer": TableWriter("latest", upsert=True)}


def library_sql(scenario):
    def write(rows, ctx):
        ctx.connection.execute(sa.insert(Copy), rows)

    scenario.expect(lambda: scenario.table(Copy), sorted)
    return {"processor": scenario.processor(copy_in_cents), "writer": write}


def new_objects(scenario):
    scenario.expect(lambda: scenario.table(Copy), sorted)
    return {"processor": scenario.processor(lambda item: Copy(**in_cents(item))), "writer": OrmWriter()}


def merged_objects(scenario):
    scenario.expect(lambda: scenario.table(Latest), last_of_each_account)
    return {"processor": scenario.processor(lambda item: Latest(**in_cents(item))), "writer": OrmWriter(merge=True)}


def changed_objects(scenario):
    def book(posting):
        posting.amount *= 100
        posting.owner.balance += posting.amount
        return posting

    def result(rows):
        postings = {row["id"]: tuple(row.values()) for row in scenario.rows} | {row[0]: row for row in rows}
        return sorted(postings.values()), [(n, sum(row[2] for row in rows if row[1] == n)) for n in ACCOUNTS]

    scenario.expect(lambda: (scenario.table(Posting), scenario.table(Account)), result)
    return {"processor": scenario.processor(book), "writer": OrmWriter()}


def csv_output(scenario):
    scenario.expect(lambda: scenario.files("csv", csv.DictReader), sorted, rejects=False)
    return {"processor": scenario.processor(in_cents), "writer": CsvWriter(scenario.folder / "out.csv")}


def file_and_upsert(scenario):
    def actual():
        return scenario.files("jsonl", lambda lines: map(json.loads, lines)), scenario.table(Latest)

    scenario.expect(actual, lambda rows: (sorted(rows), last_of_each_account(rows)))
    writer = MultiWriter(JsonLinesWriter(scenario.folder / "out.jsonl"), TableWriter(Latest, upsert=True))
    return {"processor": scenario.processor(copy_in_cents), "writer": writer}


def by_name(*functions):
    return {each.__name__.replace("_", " "): each for each in functions}


READERS = by_name(csv_file, json_lines, fixed_width, table_rows, objects, pages, iterable)
WRITERS = by_name(
    insert, upsert, library_sql, new_objects, merged_objects, changed_objects, csv_output, file_and_upsert
)
