"""A table for steps to write to."""

import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk


class Base(orm.DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "entries"
    id = orm.mapped_column(sa.Integer, primary_key=True, autoincrement=False)
    note = orm.mapped_column(sa.String(20))


def insert(ids, ctx):
    ctx.connection.execute(sa.insert(Entry), [{"id": each} for each in ids])


def add(ids, ctx):
    ctx.session.add_all(Entry(id=each) for each in ids)


def numbers(count, writer=insert, **options):
    """A step named "load" that reads 1 to `count`."""
    return Chunk("load", reader=lambda ctx: range(1, count + 1), resume="count", writer=writer, **options)
