"""A write never saves only half of what was done to loaded objects."""

import pytest
import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, joinedload, mapped_column, relationship

from batch_celery import Chunk, Skip, current_step
from batch_celery.items import CsvWriter, OrmWriter, SqlReader, TableWriter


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
    payer_id: Mapped[int | None]


def mark(payment):
    payment.done = 1
    return payment


def book(payment):
    payment.payer.balance += 1
    return mark(payment)


def move(payment):
    payment.payer = Payer()
    return payment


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
        (as_row, TableWriter(Entry, upsert=True), None),
        (as_row, TableWriter(Entry), None),
        (mark, TableWriter(Entry), [0, 0, 6]),
        (book, TableWriter(Entry), None),
        (book, add_entries, None),
        (move, add_entries, None),
        (lambda payment: {"id": payment.id, "done": 1}, TableWriter(Entry), [0, 0, 6]),
    ],
)
def test_changes_are_saved_whole_or_refused(batch, processor, writer, sums):
    error, stored = run(batch, processor, writer)
    if sums is None:
        assert "ctx.session.merge(item)" in error.message
    else:
        assert error is None
    assert stored == (sums or [0, 0, 0])


def run(batch, processor, writer, **options):
    engine = sa.create_engine(batch.app.conf.batch_database_url, poolclass=sa.NullPool)
    Base.metadata.drop_all(engine)
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        payer = Payer()
        session.add_all(Payment(payer=payer) for _ in range(6))
    reader = SqlReader(sa.select(Payment).options(joinedload(Payment.payer)))
    step = Chunk("book", reader=reader, processor=processor, writer=writer, size=4, **options)
    execution = batch.job("book", step).run()
    with engine.connect() as connection:
        stored = [sum(connection.scalars(sa.select(each))) for each in (Payer.balance, Payment.done, Entry.done)]
    Base.metadata.drop_all(engine)
    return execution.error, stored


on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def forget(payment):
    payment.done = 1


def forget_one(payment):
    payment.done = 1
    return payment if payment.id > 1 else None


def merge(payments, ctx):
    for payment in payments:
        ctx.session.merge(payment)


@on_sqlite
@pytest.mark.parametrize("processor", [forget, forget_one])
@pytest.mark.parametrize("writer", [OrmWriter(), merge, TableWriter(Payment, upsert=True)])
def test_a_forgotten_return_is_refused_and_never_skipped(batch, processor, writer):
    error, stored = run(batch, processor, writer, skip=Skip(Exception, limit=10))
    assert "changed Payment.done and then returned None" in error.message
    assert stored == [0, 0, 0]


@on_sqlite
def test_a_writer_that_gets_one_item_a_call_may_save_a_shared_parent_bit_by_bit(batch):
    def write(payments, ctx):
        assert ctx.idempotency_key
        mark_by_sql(payments, ctx)
        ctx.session.execute(sa.update(Payer).values(balance=Payer.balance + len(payments)))

    assert run(batch, book, write) == (None, [6, 6, 6])


def merge_itself(payment):
    current_step().session.merge(mark(payment))


def update_itself(payment):
    current_step().connection.execute(sa.update(Payment).where(Payment.id == mark(payment).id).values(done=1))


@on_sqlite
@pytest.mark.parametrize("processor", [merge_itself, update_itself])
def test_a_processor_may_save_its_item_and_return_none(batch, processor):
    assert run(batch, processor, OrmWriter()) == (None, [0, 6, 0])


@on_sqlite
@pytest.mark.parametrize("by_function", [False, True])
def test_an_export_may_change_objects_and_filter_them(batch, tmp_path, by_function):
    def export(rows, ctx):
        ctx.connection.execute(sa.select(sa.select(Payer.id).cte()))
        path.write_text("id,done\n" + "".join(f"{row['id']},{row['done']}\n" for row in rows))

    def late_ones(payment):
        row = as_row(payment)
        return row if payment.id > 4 else None

    path = tmp_path / "out.csv"
    assert run(batch, late_ones, export if by_function else CsvWriter(path)) == (None, [0, 0, 0])
    assert path.read_text() == "id,done\n5,1\n6,1\n"
