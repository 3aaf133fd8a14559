"""Changing every row of a table through an ORM, with `job.run` in one process."""

import subprocess
import sys
from contextlib import closing
from datetime import date
from decimal import Decimal
from functools import partial

import psycopg
import sqlalchemy as sa
from celery import Celery
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from batch_celery import Batch, Chunk, Skip, Status
from batch_celery.items import OrmWriter, SqlReader
from benchmarks.data import TABLE, cents, expect
from benchmarks.races import race, show, timed
from benchmarks.rig import libpq_url

OBJECTS = 30_000
FEE = Decimal("0.25")

_FILL = """
INSERT INTO payments
SELECT n, 'ACC' || lpad((n %% 50000)::text, 6, '0'), n * 7919 %% 1000000 / 100.0, date '2020-01-01' + (n %% 1500)::int,
       'invoice ' || n || ', batch ' || n %% 97
FROM generate_series(1, %s::bigint) n
"""


class Base(DeclarativeBase):
    pass


class Payment(Base):
    __tablename__ = "payments"
    id: Mapped[int] = mapped_column(sa.BigInteger, primary_key=True)
    account: Mapped[str]
    amount: Mapped[Decimal] = mapped_column(sa.Numeric(12, 2))
    day: Mapped[date]
    memo: Mapped[str]


def add_fee(payment):
    payment.amount += FEE
    payment.memo = payment.memo.upper()
    return payment


def orm_objects(rig, rounds):
    """Updating SQLAlchemy's objects on PostgreSQL."""
    url = rig.postgres.create_database()
    app = Celery("bench", broker="batch://", set_as_current=False)
    app.conf.batch_database_url = url
    with closing(Batch(app)) as batch:
        batch.migrate()
        step = partial(Chunk, "fees", reader=SqlReader(sa.select(Payment)), processor=add_fee, writer=OrmWriter())
        plain, skipping = batch.job("plain", step()), batch.job("skipping", step(skip=Skip(ValueError, limit=10)))
        times = race(
            rounds,
            loop=lambda: checked(url, keyset_loop, url),
            plain=lambda: checked(url, run, plain),
            skipping=lambda: checked(url, run, skipping),
        )
    rig.postgres.drop_database(url)
    show(times, f"A SQLAlchemy keyset loop over {OBJECTS:,}", "loop")
    show(times, "Ours, SqlReader and OrmWriter", "plain", "loop", 1.2)
    show(times, "The same with skip=", "skipping", "loop")


def django_models(rig, rounds):
    """Updating Django's models on PostgreSQL, and the memory that reading them takes."""
    url = rig.postgres.create_database()
    # Django's settings are global, so it gets a process of its own.
    subprocess.run([sys.executable, "-m", "benchmarks.django_jobs", url, str(rounds)], check=True)
    rig.postgres.drop_database(url)


def keyset_loop(url):
    engine, last = sa.create_engine(url), 0
    with Session(engine) as session:
        while page := session.scalars(sa.select(Payment).where(Payment.id > last).order_by("id").limit(1000)).all():
            for payment in page:
                add_fee(payment)
            last = page[-1].id
            session.commit()
    engine.dispose()


def run(job):
    execution = job.run(new=True)
    expect((execution.status, execution.error), (Status.COMPLETED, None))


def fill_table(url, rows):
    with psycopg.connect(libpq_url(url), autocommit=True) as db:
        db.execute("DROP TABLE IF EXISTS payments")
        db.execute(f"{TABLE} WITH (autovacuum_enabled = off)")
        db.execute(_FILL, [rows])
        db.execute("VACUUM ANALYZE payments")
        db.execute("CHECKPOINT")


def checked(url, update, *arguments):
    """The seconds that an update of a fresh table takes."""
    fill_table(url, OBJECTS)
    seconds = timed(update, *arguments)
    with psycopg.connect(libpq_url(url)) as db:
        found = db.execute("SELECT amount FROM payments WHERE memo LIKE 'INVOICE %' ORDER BY id").fetchall()
    expect(found == [(Decimal(cents(n)).scaleb(-2) + FEE,) for n in range(1, OBJECTS + 1)], True)
    return seconds
