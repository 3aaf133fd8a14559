"""Chunks with no `size`, retry pauses and idempotency keys, on a clock that the test moves."""

from itertools import pairwise

import pytest

from batch_celery import Chunk, Retry, Skip
from batch_celery.items import CsvWriter, Writer
from batch_celery.runtime.chunk import fault_policy, pacing
from tests.steps.ledger import numbers


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(pacing, "time", clock)
    monkeypatch.setattr(fault_policy, "time", clock)
    return clock


class Sizes(Writer):
    def __init__(self, *, sql_only, per_item=lambda: None):
        self.sql_only, self.per_item, self.seen = sql_only, per_item, []

    def write(self, items):
        self.seen.append(len(items))
        for _ in items:
            self.per_item()


@pytest.mark.parametrize(
    ("sql_only", "sizes"), [(True, [10_000, 10_000, 5_000]), (False, [1, 25, 625, 10_000, 10_000, 4_349])]
)
def test_fast_items_go_ten_thousand_at_a_time(sqlite_batch, clock, sql_only, sizes):
    writer = Sizes(sql_only=sql_only)

    sqlite_batch.job("job", numbers(25_000, writer)).run()

    assert writer.seen == sizes


def test_a_built_in_writer_goes_on_to_twenty_thousand_at_a_time(sqlite_batch, clock, tmp_path):
    writer = CsvWriter(tmp_path / "out.csv")
    step = Chunk("step", lambda ctx: ({"n": n} for n in range(61_000)), writer, resume="count")

    counts = sqlite_batch.job("job", step).run().steps["step"].counts

    assert (counts.written, counts.commits) == (61_000, len([1, 25, 625, 15_625, 20_000, 20_000, 4_724]))


@pytest.mark.parametrize("sql_only", [True, False])
def test_a_slow_processor_commits_about_once_a_second(sqlite_batch, clock, sql_only):
    writer = Sizes(sql_only=sql_only)

    sqlite_batch.job("job", numbers(80, writer, processor=lambda n: clock.sleep(1 / 8) or n)).run()

    assert (sum(writer.seen), set(writer.seen[1:-1]), max(writer.seen)) == (80, {8}, 8)


def test_a_slow_writer_gets_about_a_seconds_worth(sqlite_batch, clock):
    writer = Sizes(sql_only=False, per_item=lambda: clock.sleep(1 / 4))

    sqlite_batch.job("job", numbers(13, writer)).run()

    assert writer.seen == [1, 4, 4, 4]


def test_a_given_size_is_kept_however_slow_the_items(sqlite_batch, clock):
    writer = Sizes(sql_only=True)

    sqlite_batch.job("job", numbers(25, writer, processor=lambda n: clock.sleep(5) or n, size=10)).run()

    assert writer.seen == [10, 10, 5]


@pytest.mark.parametrize("failing_write", [1, 2, 3])
@pytest.mark.parametrize("filtered", [0, 30])
def test_a_repeated_chunk_has_the_same_key_and_items_at_any_speed(sqlite_batch, clock, failing_write, filtered):
    calls = []

    def process(number):
        clock.sleep(0.3 if len(calls) < failing_write and number > filtered else 0)
        return number if number > filtered else None

    def charge(items, ctx):
        calls.append((ctx.idempotency_key, items))
        if len(calls) == failing_write:
            raise OSError("The service did the work, but its answer was lost.")

    job = sqlite_batch.job("job", numbers(2_000, charge, processor=process))

    assert [job.run().status for _ in range(2)] == ["FAILED", "COMPLETED"]
    assert calls[failing_write - 1] == calls[failing_write]
    assert [item for items in dict(calls).values() for item in items] == list(range(filtered + 1, 2_001))


def test_a_retry_keeps_its_key_and_items_written_apart_get_their_own(sqlite_batch):
    calls = []

    def charge(items, ctx):
        calls.append(ctx.idempotency_key)
        if 2 in items:
            raise ValueError

    policies = {"retry": Retry(ValueError, limit=1), "skip": Skip(ValueError, limit=1)}
    sqlite_batch.job("job", numbers(3, charge, size=3, all_or_nothing=True, **policies)).run()

    assert [calls.index(key) for key in calls] == [0, 0, 2, 3, 4]


def test_the_pause_before_a_retry_doubles(sqlite_batch, clock):
    moments = []

    def write(items, ctx):
        moments.append(clock.now)
        raise OSError

    sqlite_batch.job("job", numbers(1, write, retry=Retry(OSError, limit=3, backoff=2))).run()

    pauses = [later - earlier for earlier, later in pairwise(moments)]
    assert all(least <= pause <= 1.25 * least for least, pause in zip([2, 4, 8], pauses, strict=True))


@pytest.mark.parametrize("made_by", ["reader", "processor"])
def test_a_chunk_of_large_items_ends_early(sqlite_batch, clock, made_by):
    def row(number):
        return {"id": number, "parts": [bytes(1 << 20 if number > 3_000 else 10)]}

    writer = Sizes(sql_only=True)
    source = (lambda ctx: map(row, range(3_400))) if made_by == "reader" else (lambda ctx: range(3_400))

    sqlite_batch.job(
        "job", Chunk("load", source, writer, row if made_by == "processor" else None, resume="count")
    ).run()

    assert sum(writer.seen) == 3_400
    assert writer.seen[0] <= 3_200
    assert max(writer.seen[1:]) <= 40
