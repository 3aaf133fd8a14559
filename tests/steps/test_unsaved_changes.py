"""A write never saves only half of what was done to loaded objects."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, joinedload, mapped_column, relationship

from batch_celery import Chunk
from batch_celery.items import SqlReader, TableWriter


class Base(DeclarativeBase):
    pass


class Payer(Base):
    __tablename__ = "unsaved_payers"
    id: Mapped[int] = mapped_column(primary_key=True)
    balance: Mapped[int] = mapped_column(default=0)


class Payment(Base):
    __tablename__ = "unsaved_payments"
    id: Mapped[int] = mapped_column(primary_key=True)
    done: Mapped[int] = mapped_column(default=0)
    payer_id: Mapped[int] = mapped_column(sa.ForeignKey(Payer.id))
    payer: Mapped[Payer] = relationship()


class Entry(Base):
    __tablename__ = "unsaved_entries"
    id: Mapped[int] = mapped_column(primary_key=True)
    done: Mapped[int]


def mark(payment):
    payment.done = 1
    return payment


def book(payment):
    payment.payer.balance += 1
    return mark(payment)


def as_row(payment):
    return {"id": book(payment).id, "done": 1}


def add_entries(payments, ctx):
    ctx.session.add_all(Entry(id=each.id, done=each.done) for each in payments)


def book_and_add(payments, ctx):
    add_entries(list(map(book, payments)), ctx)


def book_add_and_merge(payments, ctx):
    book_and_add(payments, ctx)
    for payment in payments:
        ctx.session.merge(payment)


def mark_by_sql(payments, ctx):
    add_entries(list(map(mark, payments)), ctx)
    ctx.session.execute(sa.update(Payment).where(Payment.id.in_([each.id for each in payments])).values(done=1))


def bulk(payments, ctx):
    ctx.session.bulk_save_objects(payments)


@pytest.mark.parametrize(
    ("processor", "writer", "sums"),
    [
        (None, book_and_add, None),
        (book, bulk, None),
        (book, TableWriter(Payment, upsert=True), None),
        (None, book_add_and_merge, [6, 6, 6]),
        (None, mark_by_sql, [0, 6, 6]),
        (mark, bulk, [0, 6, 0]),
        (mark, TableWriter(Payment, upsert=True), [0, 6, 0]),
        (as_row, TableWriter(Entry, upsert=True), [0, 0, 6]),
        (book, add_entries, [0, 0, 6]),
    ],
)
def test_changes_are_saved_whole_or_only_copied_or_refused(batch, processor, writer, sums):
    engine = sa.create_engine(batch.app.conf.batch_database_url, poolclass=sa.NullPool)
    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        payer = Payer()
        session.add_all(Payment(payer=payer) for _ in range(6))
    reader = SqlReader(sa.select(Payment).options(joinedload(Payment.payer)))
    execution = batch.job("book", Chunk("book", reader=reader, processor=processor, writer=writer, size=4)).run()
    with engine.connect() as connection:
        stored = [sum(connection.scalars(sa.select(each))) for each in (Payer.balance, Payment.done, Entry.done)]
    Base.metadata.drop_all(engine)
    if sums is None:
        assert "ctx.session.merge(item)" in execution.error.message
    else:
        assert execution.error is None
    assert stored == (sums or [0, 0, 0])
