"""Saving changes through the ORM's less usual mappings."""

from dataclasses import asdict, dataclass

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk, Retry, Skip
from batch_celery.items import MultiWriter, OrmWriter, SqlReader
from tests.items.owners import execute, query


class Base(orm.DeclarativeBase):
    pass


@dataclass
class Limits:
    daily: int


class LimitsType(sa.TypeDecorator):
    impl, cache_ok = sa.JSON, True

    def process_bind_param(self, value, dialect):
        return asdict(value)

    def process_result_value(self, value, dialect):
        return Limits(**value)


class Account(Base):
    __tablename__ = "accounts"
    bank = orm.mapped_column(sa.String(3), primary_key=True)
    number = orm.mapped_column(sa.Integer, primary_key=True)
    kind = orm.mapped_column(sa.String(9))
    secret = orm.mapped_column(sa.String(20))
    limits = orm.mapped_column(LimitsType)
    version = orm.mapped_column(sa.Integer, nullable=False)
    notes = orm.relationship("Note", collection_class=orm.attribute_keyed_dict("topic"), cascade="all, delete-orphan")
    events = orm.relationship("Event", lazy="write_only", passive_deletes=True)
    __mapper_args__ = {"polymorphic_on": kind, "with_polymorphic": "*", "version_id_col": version}  # noqa: RUF012

    @orm.validates("secret")
    def hide(self, key, value):
        return f"#{value}"


def of_account():
    return (sa.ForeignKeyConstraint(["bank", "number"], ["accounts.bank", "accounts.number"], ondelete="CASCADE"),)


class Savings(Account):
    __tablename__, __table_args__ = "savings", of_account()
    bank = orm.mapped_column(sa.String(3), primary_key=True)
    number = orm.mapped_column(sa.Integer, primary_key=True)
    rate = orm.mapped_column(sa.Integer)
    __mapper_args__ = {"polymorphic_identity": "savings"}  # noqa: RUF012


class Note(Base):
    __tablename__, __table_args__ = "notes", of_account()
    id = orm.mapped_column(sa.Integer, primary_key=True)
    bank, number = orm.mapped_column(sa.String(3)), orm.mapped_column(sa.Integer)
    topic = orm.mapped_column(sa.String(9))


class Event(Base):
    __tablename__, __table_args__ = "events", of_account()
    id = orm.mapped_column(sa.Integer, primary_key=True)
    bank, number = orm.mapped_column(sa.String(3)), orm.mapped_column(sa.Integer)


ACCOUNTS = SqlReader(sa.select(Savings).options(orm.selectinload(Savings.notes)))


@pytest.fixture(autouse=True)
def accounts(db):
    Base.metadata.create_all(db)
    with orm.Session(db) as session, session.begin():
        for number in (1, 2, 3):
            session.add(Savings(bank="a", number=number, rate=1, limits=Limits(1), notes={"old": Note(topic="old")}))


def test_each_change_is_saved_once_across_a_conflict_a_retry_and_a_skip(batch, db):
    rivals, time_outs = ["UPDATE savings SET rate = 10", "UPDATE accounts SET version = 5"], [TimeoutError]

    def process(account):
        if account.number == 1 and rivals:
            execute(db, rivals.pop())
        account.rate += 1
        account.secret = "x"
        account.limits.daily += 1
        account.notes["new"] = Note(topic="new")
        del account.notes["old"]
        account.events.add(Event())
        return account

    def sabotage(items, ctx):
        if time_outs:
            raise time_outs.pop()
        if any(item.number == 2 for item in items):
            raise ValueError

    policies = {"retry": Retry(TimeoutError), "skip": Skip(ValueError, limit=1)}
    step = Chunk("change", ACCOUNTS, MultiWriter(OrmWriter(), sabotage), process, size=3, transferable=True, **policies)

    assert batch.job("job", step).run().error is None
    found = query(db, sa.select(Savings.rate, Savings.secret, Savings.limits, Savings.version).order_by(Savings.number))
    assert found == [(11, "#x", Limits(2), 6), (10, None, Limits(1), 5), (11, "#x", Limits(2), 6)]
    assert query(db, "SELECT number, topic FROM notes ORDER BY number") == [(1, "new"), (2, "old"), (3, "new")]
    assert query(db, "SELECT number FROM events ORDER BY number") == [(1,), (3,)]


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_writer_may_change_or_delete_what_it_has_merged(batch, db):
    time_outs = [TimeoutError]

    def write(items, ctx):
        for account in map(ctx.session.merge, items):
            ctx.session.flush()
            account.rate += 1
            account.limits.daily += 1
            if account.number == 2:
                ctx.session.delete(account)
        if time_outs:
            raise time_outs.pop()

    assert batch.job("job", Chunk("change", ACCOUNTS, write, size=3, retry=Retry(TimeoutError))).run().error is None
    found = query(db, sa.select(Savings.number, Savings.rate, Savings.limits).order_by(Savings.number))
    assert found == [(1, 2, Limits(2)), (3, 2, Limits(2))]
