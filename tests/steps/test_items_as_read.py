"""What the chunk loop remembers of an item: its name, its size, what it shares, and that it was skipped."""

import queue
import uuid
from dataclasses import dataclass

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Retry, Skip, current_step
from batch_celery.items import CsvReader


class Card:
    def __init__(self, number):
        self.number = number


@dataclass
class Invoice:
    card: Card
    stamp: object = None


def stamp(item):
    if isinstance(item, dict):
        item["id"] = str(uuid.uuid4())
    else:
        item.stamp = uuid.uuid4()
    return item


def charge_after_a_failure(batch, reader, **options):
    charged, errors = set(), [OSError()]

    def charge(items, ctx):
        charged.add(ctx.idempotency_key)
        if errors:
            raise errors.pop()

    job = batch.job("job", Chunk("charge", reader, charge, stamp, size=1, **options))
    assert [job.run().status, job.run().status] == ["FAILED", "COMPLETED"]
    return charged


@pytest.mark.parametrize("make", [lambda n: {"invoice": n}, Card, lambda n: Invoice(Card(n))])
def test_what_a_processor_adds_to_an_item_does_not_change_its_key(sqlite_batch, make):
    kept = []

    def unpaid(ctx):
        kept.append([make(1), make(2)])  # So that the second reading has other addresses.
        return kept[-1]

    assert len(charge_after_a_failure(sqlite_batch, unpaid, resume="start")) == 2


def test_an_id_that_a_processor_gives_to_a_row_does_not_change_its_key(sqlite_batch, tmp_path):
    (path := tmp_path / "in.csv").write_text("invoice,cents\n1,5\n2,5\n")

    assert len(charge_after_a_failure(sqlite_batch, CsvReader(path))) == 2


def test_an_item_that_is_read_again_is_skipped_once(sqlite_batch):
    def check(number):
        if number in (1, 2):
            raise ValueError(number)
        current_step().connection.execute(sa.text("CREATE TABLE IF NOT EXISTS done (n INTEGER)"))
        current_step().connection.execute(sa.text("INSERT INTO done VALUES (:n)"), {"n": number})
        return number

    left, heard = [1, 2, 3, 4, 5], []

    def write(items, ctx):
        if 4 in items:
            raise ValueError(4)
        left[:] = [each for each in left if each not in items]

    class Hears:
        def on_skip(self, ctx, skipped, item, error):
            heard.append(item)

    skip = Skip(ValueError, limit=3)
    step = Chunk("load", lambda ctx: left.copy(), write, check, resume="start", size=2, skip=skip, listeners=[Hears()])
    execution = sqlite_batch.job("job", step).run()

    assert (execution.status, left, heard) == ("COMPLETED", [1, 2, 4], [1, 2, 4])
    assert [each.item for each in execution.skips()] == ["1", "2", "4"]
    assert (execution.counts.read, execution.counts.written, execution.counts.skipped) == (5, 2, 3)


def test_a_skipped_item_leaves_a_shared_object_as_it_was_although_the_first_item_shares_nothing(sqlite_batch):
    account = {"balance": 0}

    def book(item):
        if item["account"]:
            item["account"]["balance"] += item["cents"]
        return item | {"share": 1 / item["parts"]}

    items = [{"account": n % 2 and account, "cents": 5, "parts": n != 5} for n in range(8)]
    step = Chunk(
        "load", lambda ctx: items, lambda *_: None, book, resume="count", size=8, skip=Skip(Exception, limit=1)
    )

    assert sqlite_batch.job("job", step).run().status == "COMPLETED"
    assert account == {"balance": 15}


class Rate:
    looks = 0

    def __getattribute__(self, name):
        Rate.looks += name == "__dict__"
        return object.__getattribute__(self, name)


def test_a_large_table_that_items_share_is_not_searched_for_each(sqlite_batch):
    rates, log, written, failed = {n: Rate() for n in range(1000)}, list(range(200)), [], set()
    items = [{"n": n, "rates": rates, "log": log, "own": [[0] for _ in range(101)]} for n in range(300)]

    def process(item):
        item["log"].append(item["n"])
        item["own"][-1][0] += 1
        if item["n"] % 100 == 50 and item["n"] not in failed:
            failed.add(item["n"])
            raise TimeoutError
        return item

    def write(items, ctx):
        written.extend(item["own"][-1][0] for item in items)

    Rate.looks = 0
    # Each chunk searches the table a few times. Without a size, a busy machine would make more chunks.
    step = Chunk("load", lambda ctx: items, write, process, resume="count", retry=Retry(TimeoutError), size=100)

    assert sqlite_batch.job("job", step).run().status == "COMPLETED"
    assert (written, log[200:]) == ([1] * 300, list(range(300)))
    assert Rate.looks < len(rates) * len(items) / 2


@pytest.mark.parametrize(("changes_from", "status", "total"), [(0, "COMPLETED", 50), (30, "FAILED", None)])
def test_a_change_to_a_large_shared_table_is_never_made_twice(sqlite_batch, changes_from, status, total):
    accounts, errors = {n: {"balance": 0} for n in range(500)}, [TimeoutError()]

    def book(item):
        if item["n"] >= changes_from:
            item["accounts"][item["n"]]["balance"] += 1
        if item["n"] == 40 and errors:
            raise errors.pop()
        return item

    items = [{"n": n, "accounts": accounts} for n in range(50)]
    step = Chunk("book", lambda ctx: items, lambda *_: None, book, resume="count", size=50, retry=Retry(TimeoutError))
    execution = sqlite_batch.job("job", step).run()

    assert execution.status == status
    if total is None:
        assert "share a dict of 500 entries" in execution.error.message
    else:
        assert sum(each["balance"] for each in accounts.values()) == total


def test_a_retry_does_not_rewind_a_queue_that_an_item_holds(sqlite_batch):
    tokens = queue.Queue()
    tokens.put("expired")
    tokens.put("fresh")

    def call(item):
        if item["tokens"].get_nowait() == "expired":
            raise TimeoutError
        return item

    step = Chunk("call", lambda ctx: [{"tokens": tokens}], lambda *_: None, call, resume="count", retry=Retry(OSError))

    assert sqlite_batch.job("job", step).run().status == "COMPLETED"


def test_a_chunk_is_bounded_although_only_some_items_are_large(sqlite_batch):
    large, weights = "x" * 1_000_000, []

    def read(ctx):
        return ({"body": large if n % 25 == 7 else ""} for n in range(12_000))

    def write(items, ctx):
        weights.append(sum(len(item["body"]) for item in items))

    assert sqlite_batch.job("job", Chunk("load", read, write, resume="count")).run().status == "COMPLETED"
    assert max(weights) < 150_000_000
