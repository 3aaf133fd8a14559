"""`batch.executions()` and `celery batch list`."""

import tracemalloc
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa

from batch_celery import InvalidParameters, NotIdentifying, Tasklet
from batch_celery.repository.schema import executions
from tests.cli.conftest import cli  # noqa: F401

WORK = Tasklet("work", lambda ctx: None)
MONDAY = date(2026, 3, 2)
TOKYO = ZoneInfo("Asia/Tokyo")


@dataclass
class Settle:
    day: date
    rate: Decimal = Decimal(1)
    dry: bool = False
    note: Annotated[str, NotIdentifying] = ""


def test_parameters_match_as_the_job_types_them(sqlite_batch):
    settle, untyped = sqlite_batch.job("settle", WORK, params=Settle), sqlite_batch.job("untyped", WORK)
    first = settle.launch({"day": MONDAY, "rate": "1.50", "note": "x"})
    second = settle.launch({"day": "2026-03-03", "dry": True})
    third = untyped.launch({"day": "2026-03-02"})

    def find(job=None, **params):
        return sqlite_batch.executions(job, params=params)

    assert find("settle", day=MONDAY) == find("settle", day="2026-03-02") == [first]
    assert find(day=MONDAY) == [third, first]
    assert find(rate="1.500") == find(rate=1.5) == find(note="x") == [first]
    assert find(dry="yes") == [second]
    assert find(day=MONDAY, dry=True) == find(day="monday") == find(other=None) == []
    assert sqlite_batch.executions(params={"day": MONDAY}, before=third.id, limit=1) == [first]
    with pytest.raises(InvalidParameters, match="no parameter 'dya'"):
        find("settle", dya=MONDAY)
    with pytest.raises(InvalidParameters, match="day='monday'"):
        find("settle", day="monday")
    with pytest.raises(InvalidParameters, match="No execution can have that value of 'day'"):
        find(day=object())


def test_any_text_matches_only_itself(batch):
    job = batch.job("job", WORK)
    texts = ["%", "_", "a", "A", "a ", "it's", '"', "\\", "\0", "é", ":name"]
    launched = [job.launch({"text": text}) for text in texts]

    assert [batch.executions(params={"text": text}) for text in texts] == [[each] for each in launched]
    assert batch.executions("jo%") == batch.executions("job\0") == []


def test_since_and_until_bound_the_launch_and_a_date_is_a_whole_day(batch, db):
    batch.app.conf.timezone = "Asia/Tokyo"
    batch.launcher.dispatcher.reset()
    job = batch.job("job", WORK)
    times = [datetime(2026, 3, 1, 23, 59, 59), datetime(2026, 3, 2), datetime(2026, 3, 2, 23, 59), datetime(2026, 3, 3)]
    a, b, c, d, now = (job.launch(new=True) for _ in range(5))
    with db.begin() as connection:
        for each, time in zip((a, b, c, d), times, strict=True):
            connection.execute(executions.update().filter_by(id=each.id).values(created_at=time.replace(tzinfo=TOKYO)))

    assert batch.executions(since=MONDAY, until=MONDAY) == [c, b]
    assert batch.executions(since="2026-03-02", until="2026-03-02T23:59") == [b]
    assert batch.executions(until=times[1].replace(tzinfo=TOKYO)) == [a]
    assert batch.executions(since=now.created_at.astimezone().replace(tzinfo=None)) == [now]
    assert now in batch.executions(since=now.created_at)
    assert now not in batch.executions(since=now.created_at + timedelta(microseconds=1))
    assert len(batch.executions(since=date.min, until=date.max)) == 5
    with pytest.raises(InvalidParameters, match="since='monday' is not a day or a time"):
        batch.executions(since="monday")


def test_a_long_history_comes_whole_and_its_records_do_not_stay_in_memory(sqlite_batch, sqlite_url):
    count, first = 4_100, sqlite_batch.job("job", WORK).run({"text": "x" * 5_000})
    engine = sa.create_engine(sqlite_url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        row = connection.execute(sa.select(executions)).one()._asdict()
        connection.execute(executions.insert(), [row | {"id": n, "number": n} for n in range(2, count + 1)])

    tracemalloc.start()
    try:
        found = sqlite_batch.executions("job")
        seen = [(each.record.number, each.status) for each in found]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert seen == [(number, "COMPLETED") for number in range(count, 0, -1)]
    assert held < count * 5_000 / 2
    assert found[-1] == first
    assert sqlite_batch.executions(limit=2_001, before=count) == found[1:2_002]
    assert sqlite_batch.executions(limit=0) == []


def test_the_command_has_the_same_filters_and_says_when_it_has_cut(sqlite_batch, cli):  # noqa: F811
    settle = sqlite_batch.job("settle", WORK, params=Settle)
    ids = [settle.launch({"day": MONDAY + timedelta(n)}).id for n in range(3)]

    def listed(*words):
        return [each["id"] for each in cli("list", "--json", *words).json]

    assert listed("settle", "--param", "day=2026-03-03", "--param", "dry:=false") == [ids[1]]
    assert (listed("--since", "2000-01-01"), listed("--until", "2000-01-01")) == (ids[::-1], [])
    assert f"go on with --before {ids[1]}" in cli("list", "--limit", 2).out
    assert f"go on with --before {ids[1]}" in cli("list", "--limit", 2, "--json").err
    assert "--before" not in cli("list", "--limit", 3).out
    assert [cli("list", "settle", *words).code for words in (["--param", "dya=1"], ["--since", "soon"])] == [2, 2]
