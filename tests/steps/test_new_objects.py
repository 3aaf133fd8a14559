"""New ORM objects that a failed attempt had already flushed."""

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Listener, Retry
from tests.steps.ledger import numbers

pytestmark = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Base(orm.DeclarativeBase):
    pass


links = sa.Table(
    "links",
    Base.metadata,
    sa.Column("order_id", sa.ForeignKey("orders.id")),
    sa.Column("tag", sa.ForeignKey("tags.id")),
)


class Order(Base):
    __tablename__ = "orders"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    tags = orm.relationship("Tag", secondary=links, backref="orders")


class Tag(Base):
    __tablename__ = "tags"
    id = orm.mapped_column(sa.Integer, primary_key=True)


def run_with_one_retry(batch, db, **options):
    Base.metadata.create_all(db)
    errors = [TimeoutError]

    def write(orders, ctx):
        ctx.session.add_all(orders)
        ctx.session.flush()
        if errors:
            raise errors.pop()

    step = numbers(2, write, processor=lambda n: Order(tags=[Tag()]), size=2, retry=Retry(TimeoutError), **options)
    return batch.job("job", step).run()


def test_their_many_to_many_rows_are_written_again(batch, db):
    run_with_one_retry(batch, db)

    with db.connect() as connection:
        assert sorted(connection.execute(sa.select(links))) == [(1, 1), (2, 2)]


def test_no_other_writer_takes_the_ids_that_sqlite_gave_them(batch, db):
    rival = sa.create_engine(db.url, connect_args={"timeout": 0}, poolclass=sa.NullPool)

    class Rival(Listener):
        def on_retry(self, ctx, error, retry):
            with pytest.raises(sa.exc.OperationalError, match="locked"), rival.begin() as connection:
                connection.execute(sa.insert(Order))

    execution = run_with_one_retry(batch, db, listeners=[Rival()])

    assert (execution.error, execution.counts.written) == (None, 2)
