"""A service that trusts `ctx.idempotency_key` handles every item once."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Retry, Skip, current_step
from batch_celery.items import CsvReader, MultiWriter, SqlReader, TableWriter
from tests.conftest import open_batch
from tests.steps.ledger import Entry, insert, numbers

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
SKIP = Skip(PermissionError, limit=9)


class Service:
    """Remembers keys, declines some cards, and loses the answer for others once."""

    def __init__(self, declined=(), lost=()):
        self.declined, self.lost, self.by_key = set(declined), set(lost), {}

    def charge(self, card, key):
        if card in self.declined:
            raise PermissionError("declined")
        assert self.by_key.setdefault(key, card) == card, "The key has passed to another card."
        if card in self.lost:
            self.lost.remove(card)
            raise TimeoutError

    def each_with_the_key(self, items, ctx):
        for item in items:
            self.charge(card_of(item), ctx.idempotency_key)

    def each_with_its_number(self, items, ctx):
        for item in items:
            self.charge(card_of(item), f"{ctx.idempotency_key}:{card_of(item)}")

    def in_threads(self, items, ctx):
        with ThreadPoolExecutor(2) as pool:
            calls = [pool.submit(self.each_with_its_number, [item], ctx) for item in items]
        for call in calls:
            if isinstance(call.exception(), Exception):
                raise call.exception()

    @property
    def charged(self):
        return sorted(self.by_key.values())


def card_of(item):
    return int(item["card"] if "card" in item else item["id"]) if isinstance(item, dict) else item


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("writer", ["each_with_the_key", "each_with_its_number", "in_threads"])
def test_a_declined_card_charges_no_other_again(sqlite_batch, writer, size):
    service = Service(declined={3, 9}, lost={6, 11})
    job = sqlite_batch.job("job", numbers(12, getattr(service, writer), size=size, skip=SKIP))

    assert [job.run().status for _ in range(3)] == ["FAILED", "FAILED", "COMPLETED"]
    assert service.charged == [1, 2, 4, 5, 6, 7, 8, 10, 11, 12]


def test_sql_beside_the_calls_is_written_once(batch, stored):
    service = Service(declined={3}, lost={5})
    writer = MultiWriter(insert, service.each_with_the_key)

    execution = batch.job("job", numbers(6, writer, size=6, skip=SKIP, retry=Retry(TimeoutError))).run()

    assert (execution.counts.written, service.charged, stored()) == (5, [1, 2, 4, 5, 6], [1, 2, 4, 5, 6])


def test_a_writer_that_is_all_or_nothing_gets_whole_chunks(sqlite_batch):
    sizes = []

    def write(items, ctx):
        sizes.append(ctx.idempotency_key and len(items))

    sqlite_batch.job("job", numbers(10, write, size=4, skip=SKIP, all_or_nothing=True)).run()

    assert sizes == [4, 4, 2]


@on_sqlite
@pytest.mark.parametrize("kind", ["count", "start", "file"])
def test_a_processor_has_a_key_for_each_item(batch, stored, tmp_path, kind):
    service = Service(lost={7})
    (tmp_path / "in.csv").write_text("card\n" + "".join(f"{n}\n" for n in range(1, 13)))
    source = {
        "count": {"reader": lambda ctx: range(1, 13), "resume": "count"},
        "start": {"reader": lambda ctx: sorted({*range(1, 13)} - {*stored()}), "resume": "start"},
        "file": {"reader": CsvReader(tmp_path / "in.csv")},
    }[kind]

    def process(item):
        service.charge(card_of(item), current_step().idempotency_key)
        return {"id": card_of(item)}

    job = batch.job("job", Chunk("load", writer=TableWriter("entries"), processor=process, **source))

    assert [job.run().status for _ in range(2)] == ["FAILED", "COMPLETED"]
    assert service.charged == stored() == list(range(1, 13))


@on_sqlite
@pytest.mark.parametrize("shape", [int, lambda n: {"id": n}, lambda n: {"cents": 5, "card": n}])
def test_a_key_stays_with_its_item_when_what_is_left_shifts(batch, stored, shape):
    service, due = Service(declined={1, 2}, lost={8}), set(range(1, 13))

    def write(items, ctx):
        service.each_with_the_key(items, ctx)
        insert(list(map(card_of, items)), ctx)

    step = Chunk("load", lambda ctx: map(shape, sorted(due - {*stored()})), write, size=4, resume="start", skip=SKIP)
    job = batch.job("job", step)
    assert job.run().status == "FAILED"
    due.add(0)

    assert job.run().status == "COMPLETED"
    assert service.charged == stored() == [0, *range(3, 13)]


def test_equal_items_have_keys_of_their_own_or_are_refused(sqlite_batch, tmp_path):
    (tmp_path / "in.csv").write_text("card\n" + "7\n" * 5)
    sources = {
        "count": {"reader": lambda ctx: [7] * 5, "resume": "count"},
        "file": {"reader": CsvReader(tmp_path / "in.csv")},
        "start": {"reader": lambda ctx: [7] * 5, "resume": "start"},
    }
    results = []
    for name, source in sources.items():
        service = Service()
        job = sqlite_batch.job(name, Chunk("load", writer=service.each_with_the_key, size=2, skip=SKIP, **source))
        error = job.run().error
        results.append(len(service.charged) if error is None else "an `id` of its own" in error.message)

    assert results == [5, 5, True]


@on_sqlite
def test_a_key_stays_with_its_row_when_an_earlier_one_is_deleted_and_the_size_changed(database_url, db, stored):
    service = Service(lost={8})
    with db.begin() as connection:
        connection.execute(sa.insert(Entry), [{"id": n} for n in range(1, 13)])

    def run(size):
        step = Chunk("load", SqlReader(sa.select(Entry.id)), service.each_with_the_key, size=size, skip=SKIP)
        with open_batch(database_url) as batch:
            return batch.job("job", step).run().status

    assert run(10) == "FAILED"
    with db.begin() as connection:
        connection.execute(sa.delete(Entry).filter_by(id=2))

    assert (run(3), service.charged) == ("COMPLETED", list(range(1, 13)))


@on_sqlite
@pytest.mark.parametrize("change", [sa.delete(Entry).filter_by(id=4), sa.insert(Entry).values(id=0)])
def test_a_row_that_leaves_or_enters_the_open_chunk_charges_no_other_again(batch, db, stored, change):
    service = Service(lost={6})
    with db.begin() as connection:
        connection.execute(sa.insert(Entry), [{"id": n} for n in range(1, 13)])
    job = batch.job("job", Chunk("load", SqlReader(sa.select(Entry.id)), service.each_with_its_number, size=6))
    job.run()

    with db.begin() as connection:
        connection.execute(change)

    assert (job.run().status, service.charged) == ("COMPLETED", sorted({*stored(), 4}))


def test_mending_a_line_that_has_an_id_keeps_its_key(sqlite_batch, tmp_path):
    service, path = Service(), tmp_path / "in.csv"

    def process(row):
        service.charge(card_of(row), current_step().idempotency_key)
        return int(row["cents"])

    job = sqlite_batch.job("job", Chunk("load", CsvReader(path), print, process, size=9))
    path.write_text("id,cents\n1,5\n2,5\n3,five\n4,5\n")
    assert job.run().status == "FAILED"
    path.write_text("id,cents\n1,5\n3,5\n4,5\n")

    assert (job.run().status, service.charged) == ("COMPLETED", [1, 2, 3, 4])


def test_a_failed_call_of_several_items_is_not_repeated_apart(sqlite_url):
    service = Service(declined={4})

    def run(**options):
        with open_batch(sqlite_url) as batch:
            return batch.job("job", numbers(12, service.each_with_its_number, size=6, **options)).run().error

    run()
    assert "all_or_nothing=True" in run(skip=SKIP).message
    service.declined.clear()

    assert (run(skip=SKIP), service.charged) == (None, list(range(1, 13)))


def test_a_writer_that_asks_for_the_key_only_later_still_repeats_under_it(sqlite_batch):
    service = Service(lost={700})

    def write(items, ctx):
        service.each_with_its_number([item for item in items if item > 690], ctx)

    job = sqlite_batch.job("job", numbers(710, write))

    assert [job.run().status for _ in range(2)] == ["FAILED", "COMPLETED"]
    assert service.charged == list(range(691, 711))


def test_a_writer_that_asks_late_gets_its_items_unchanged_and_one_a_call(sqlite_batch, tmp_path):
    (path := tmp_path / "in.csv").write_text("id,cents\n" + "".join(f"{n},5\n" for n in range(9)))
    charges = {}

    def write(rows, ctx):
        for row in rows:
            row["cents"] *= 10
            if row["id"] > 3:
                charges[ctx.idempotency_key] = (row["id"], row["cents"])

    sqlite_batch.job("job", Chunk("load", CsvReader(path, {"id": int, "cents": int}), write, size=3)).run()

    assert list(charges.values()) == [(n, 50) for n in range(4, 9)]


def test_the_open_chunk_of_version_0_1_keeps_its_key(sqlite_batch, sqlite_url):
    keys = []

    def write(items, ctx):
        keys.append((ctx.idempotency_key.removeprefix(ctx.step_key), items))
        if len(keys) == 1:
            raise TimeoutError

    job = sqlite_batch.job("job", numbers(6, write, size=2, skip=SKIP))
    job.run()
    stored = {"sequence": 1, "reader": [2, None], "consumed": 2, "keyed": True, "has_written": True}
    with sa.create_engine(sqlite_url, poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text("UPDATE batch_unit SET checkpoint = :text"), {"text": json.dumps(stored)})

    assert job.run().status == "COMPLETED"
    assert (keys[1], [items for _, items in keys[2:]]) == (("-3-2", [3, 4]), [[5], [6]])
