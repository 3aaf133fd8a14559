"""Models such as real applications have end as they would after a plain loop in one session."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.associationproxy import association_proxy
from sqlalchemy.ext.orderinglist import ordering_list

from batch_celery import Chunk, Retry, Skip, current_step
from batch_celery.items import OrmWriter, SqlReader
from tests.items import shop_orm
from tests.items.owners import execute, query

names = (f"job{n}" for n in count())
on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


class Base(orm.DeclarativeBase):
    pass


@dataclass
class Point:
    x: int
    y: int


class Club(Base):
    __tablename__ = "clubs"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    score = orm.mapped_column(sa.Float, default=0.1)
    seen = orm.mapped_column(sa.DateTime, default=datetime(2026, 1, 1))
    code = orm.mapped_column(sa.CHAR(8), default="a")
    facts = orm.mapped_column(sa.JSON, default={})
    touched = orm.mapped_column(sa.Integer, default=0, onupdate=sa.literal(1) + 0)
    version = orm.mapped_column(sa.Integer, nullable=False)
    __mapper_args__ = {"version_id_col": version}  # noqa: RUF012


class Badge(orm.MappedAsDataclass, Base):
    __tablename__ = "badges"
    member_id: orm.Mapped[int] = orm.mapped_column(sa.ForeignKey("members.id"), primary_key=True, init=False)
    name: orm.Mapped[str] = orm.mapped_column(sa.String(9), primary_key=True)
    place: orm.Mapped[int | None] = orm.mapped_column(default=None)


class Member(Base):
    __tablename__ = "members"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    kind = orm.mapped_column(sa.String(9))
    name = orm.mapped_column(sa.String(20), default="new")
    story = orm.mapped_column(sa.Text, deferred=True)
    loud = orm.column_property(sa.func.upper(name))
    home = orm.composite(Point, orm.mapped_column("x", sa.Integer), orm.mapped_column("y", sa.Integer))
    club_id = orm.mapped_column(sa.ForeignKey("clubs.id"))
    club = orm.relationship(Club, lazy="joined")
    badges = orm.relationship(
        Badge, lazy="selectin", cascade="all, delete-orphan", collection_class=ordering_list("place")
    )
    badge_names = association_proxy("badges", "name")
    __mapper_args__ = {"polymorphic_on": kind, "polymorphic_identity": "member"}  # noqa: RUF012


class Coach(Member):
    __mapper_args__ = {"polymorphic_identity": "coach"}  # noqa: RUF012


class Letter(Base):
    __tablename__ = "letters"
    text = orm.mapped_column(sa.String(20), primary_key=True)


@sa.event.listens_for(Member, "before_update", propagate=True)
def sign(mapper, connection, member):
    if sa.inspect(member).attrs.name.history.has_changes():
        member.story = f"was {sa.inspect(member).attrs.name.history.deleted}"


def fill(db):
    Base.metadata.drop_all(db)
    Base.metadata.create_all(db)
    with orm.Session(db) as session, session.begin():
        clubs = [Club(id=1), Club(id=2)]
        for n in range(1, 8):
            kind = Coach if n % 3 else Member
            session.add(kind(id=n, club=clubs[n % 2], home=Point(n, n), badges=[Badge("old")]))


def contents(db):
    with db.connect() as connection:
        return {
            name: connection.execute(
                sa.select(*(c for c in table.c if c.name != "version")).order_by(*table.primary_key)
            ).all()
            for name, table in Base.metadata.tables.items()
        }


def rounded(member):
    club = member.club
    club.score, club.code = member.id / 3, f"c{member.id} "
    club.seen = datetime(2026, 1, 1) + timedelta(seconds=member.id * 1.1234)
    club.facts = {**club.facts, f"k{member.id}": (1.0, 1e20, {3: None})}
    return member


def proxied(member):
    member.badge_names.insert(0, "first")
    member.badge_names.remove("old")
    member.badge_names.append(member.loud)
    member.name, member.home = "named", Point(member.home.x + 1, 0)
    return member


def renamed_key(member):
    member.badges[0].name = "renamed"
    member.story = "told"
    return member


def nested(member):
    member.name = "told"
    return {"member": member, "letters": [Letter(text=f"{member.id}{n}") for n in "ab"]}


def sometimes_none(member):
    return [Letter(text=f"{member.id}-{n}") for n in range(member.id % 3)]


def flat(result):
    if isinstance(result, dict | list):
        return [each for part in (result.values() if isinstance(result, dict) else result) for each in flat(part)]
    return [result]


def check(batch, db, processor, writer):
    fill(db)
    with orm.Session(db) as session, session.begin():
        for member in session.scalars(sa.select(Member).order_by(Member.id)).all():
            session.add_all(flat(processor(member)))
    wanted = contents(db)
    fill(db)
    execution = batch.job(next(names), Chunk("step", SqlReader(sa.select(Member)), writer, processor, size=3)).run()
    assert execution.error is None
    assert contents(db) == wanted
    assert "read again" not in str(execution.steps["step"].attempts)


def test_values_that_the_database_rounds_or_respells_cause_no_conflict(batch, db):
    check(batch, db, rounded, OrmWriter())


@on_sqlite
@pytest.mark.parametrize("processor", [proxied, renamed_key, nested, sometimes_none])
def test_orm_writer_saves_as_a_plain_loop_does(batch, db, processor):
    check(batch, db, processor, OrmWriter())


@on_sqlite
@pytest.mark.parametrize("processor", [proxied, lambda member: member])
def test_merge_saves_as_a_plain_loop_does(batch, db, processor):
    check(batch, db, processor, lambda items, ctx: [ctx.session.merge(item) for item in items])


@on_sqlite
def test_a_change_to_what_a_query_of_the_steps_session_finds_is_not_lost(batch, db):
    def write(items, ctx):
        for item in items:
            member = ctx.session.merge(item)
            ctx.session.get(Club, member.club_id).score += 1
            member.club.score += 1

    fill(db)
    assert batch.job("job", Chunk("step", SqlReader(sa.select(Member)), write, size=3)).run().error is None
    assert [round(row.score) for row in contents(db)["clubs"]] == [6, 8]


@on_sqlite
@pytest.mark.parametrize("trouble", [TimeoutError, ValueError, None])
def test_a_failed_attempt_leaves_no_change_on_another_child_of_the_parent(batch, db, trouble):
    troubles = [trouble]

    def process(order):
        order.customer.payments[0].note += "+"
        if order.id == (3 if trouble else 1) and troubles:
            if (error := troubles.pop()) is None:
                return None
            raise error
        return order

    shop_orm.fill(db, 5)
    execute(db, "INSERT INTO payments (note, customer_id) VALUES ('', 1), ('', 2)")
    eager = orm.joinedload(shop_orm.Order.customer).selectinload(shop_orm.Customer.payments)
    policies = {"retry": Retry(TimeoutError), "skip": Skip(ValueError, limit=1)}
    step = Chunk("step", SqlReader(sa.select(shop_orm.Order).options(eager)), OrmWriter(), process, size=5, **policies)
    error = batch.job("job", step).run().error
    notes = query(db, "SELECT note FROM payments ORDER BY id")
    if trouble is None:
        assert "changed Payment.note and then returned None" in error.message
    else:
        assert (error, notes) == (None, [("++",), ("+++" if trouble is TimeoutError else "++",)])


@on_sqlite
@pytest.mark.parametrize("rest", [{"text": "a"}, Point(Letter(text="a"), 0), iter([Letter(text="a")])])
def test_a_part_of_an_item_that_cannot_be_saved_is_refused(batch, db, rest):
    fill(db)
    step = Chunk("step", SqlReader(sa.select(Member)), OrmWriter(), lambda member: [member, rest])
    assert f"not a {type(rest).__name__}" in batch.job("job", step).run().error.message


@on_sqlite
@pytest.mark.parametrize("way", ["writer", "processor"])
def test_deleting_an_item_saves_the_change_to_its_parent(batch, db, way):
    def process(order):
        order.customer.visits += 1
        if way == "processor":
            return current_step().session.delete(order)
        return order

    def delete(orders, ctx):
        for order in orders:
            ctx.session.delete(order)

    shop_orm.fill(db)
    assert batch.job("job", Chunk("step", SqlReader(shop_orm.ORDERS), delete, process, size=5)).run().error is None
    assert query(db, "SELECT visits FROM customers ORDER BY id") == [(6,), (6,), (0,)]
    assert shop_orm.contents(db)["orders"] == shop_orm.contents(db)["lines"] == []
