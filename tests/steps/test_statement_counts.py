"""What each further chunk, step and partition asks of PostgreSQL. On a real network, these are the cost."""

import struct
from collections import Counter
from contextlib import ExitStack

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Flow, Partitioned, Status, Tasklet
from batch_celery.items import TableWriter
from tests.conftest import open_batch
from tests.steps.slot import Slot
from tests.support.proxy import Proxy


def count_messages(sent):
    """Count in what a client has sent. A round trip that only prepares a statement comes once, and is left out."""
    counts, at, last = Counter(), 0, None
    while at < len(sent):
        kind, length = struct.unpack_from("!cI", sent, at)
        if kind == b"Q":
            counts.update(statements=sent.count(b";", at + 5, at + length) + 1, round_trips=1)
        counts.update(statements=kind == b"E", round_trips=kind == b"c" or (last, kind) == (b"E", b"S"))
        at, last = at + 1 + length, kind
    return counts


@pytest.fixture
def cost_of_one_more(postgres_url):
    """The difference between a job of twenty pieces and one of ten, on the wire."""
    with ExitStack() as stack:
        proxy = stack.enter_context(Proxy(postgres_url))
        db = stack.enter_context(sa.create_engine(postgres_url, poolclass=sa.NullPool).connect())
        db.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql("CREATE TABLE numbers (n INTEGER)")
        sent = bytearray()

        def run(batch, name, flow):
            execution = batch.job(name, flow).launch()
            sent.clear()
            Slot(batch).run_all()
            counts = count_messages(sent)
            assert execution.status is Status.COMPLETED
            return counts

        def measure(make, driver="psycopg"):
            batch = stack.enter_context(open_batch(proxy.url.replace("+psycopg", f"+{driver}")))
            run(batch, "warm", make(2))
            proxy.when(lambda link, data: sent.extend(data), "cut")  # It never matches.
            few = run(batch, "few", make(10))
            more = run(batch, "many", make(20)) - few
            return more["statements"] / 10, more["round_trips"] / 10

        yield measure


def nothing(ctx):
    pass


def insert(ctx):
    ctx.connection.exec_driver_sql("INSERT INTO numbers VALUES (1)")


def steps_of(function):
    return lambda count: Flow(*(Tasklet(f"step{n}", function) for n in range(count)))


def partitions_of(function):
    return lambda count: Partitioned(Tasklet("part", function), lambda ctx, _: {str(n): {} for n in range(count)})


def chunks(count):
    rows = [{"n": n} for n in range(count * 50)]
    return Chunk("load", reader=lambda ctx: rows, resume="count", writer=TableWriter("numbers"), size=50)


@pytest.mark.parametrize(
    ("make", "driver", "statements", "round_trips"),
    [
        # BEGIN. COPY. Its rows. The checkpoint and COMMIT.
        pytest.param(chunks, "psycopg", 4, 4, id="chunk"),
        # BEGIN with its two settings, the lock and the end. The position, the next step, its claim and COMMIT.
        pytest.param(steps_of(nothing), "psycopg", 9, 2, id="step"),
        pytest.param(steps_of(insert), "psycopg", 8, 4, id="step that writes"),
        pytest.param(steps_of(nothing), "psycopg2", 9, 7, id="step on psycopg2"),
        # One statement ends it and claims the next.
        pytest.param(partitions_of(nothing), "psycopg", 1, 1, id="partition"),
        # BEGIN. The write. The lock, a look for a later partition and the end. The next one's claim and COMMIT.
        pytest.param(partitions_of(insert), "psycopg", 7, 4, id="partition that writes"),
        pytest.param(partitions_of(nothing), "psycopg2", 1, 1, id="partition on psycopg2"),
    ],
)
def test_the_cost_of_one_more(cost_of_one_more, make, driver, statements, round_trips):
    assert cost_of_one_more(make, driver) == (statements, round_trips)
