"""A mapped shop whose orders share their customers."""

from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext.mutable import MutableDict


class Base(orm.DeclarativeBase):
    pass


order_tags = sa.Table(
    "order_tags",
    Base.metadata,
    sa.Column("order_id", sa.ForeignKey("orders.id"), primary_key=True),
    sa.Column("tag_id", sa.ForeignKey("tags.id"), primary_key=True),
)


class Customer(Base):
    __tablename__ = "customers"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    email = orm.mapped_column("address", sa.String(20), default="old")
    visits = orm.mapped_column(sa.Integer, default=0)
    balance = orm.mapped_column(sa.Numeric(12, 2), default=Decimal(0))
    counters = orm.mapped_column(MutableDict.as_mutable(sa.JSON), default={"n": 0})
    log = orm.mapped_column(sa.JSON, default=[])
    changed_at = orm.mapped_column(sa.DateTime, onupdate=sa.func.now())
    orders = orm.relationship("Order", back_populates="customer")
    payments = orm.relationship("Payment", back_populates="customer")


class Order(Base):
    __tablename__ = "orders"
    __table_args__ = (sa.CheckConstraint("status <> 'bad'"),)
    id = orm.mapped_column(sa.Integer, primary_key=True)
    status = orm.mapped_column(sa.String(20), default="new")
    customer_id = orm.mapped_column(sa.ForeignKey("customers.id"))
    customer = orm.relationship(Customer, back_populates="orders")
    lines = orm.relationship("Line", cascade="all, delete-orphan", order_by="Line.id")
    tags = orm.relationship("Tag", secondary=order_tags, backref="orders")


class Line(Base):
    __tablename__ = "lines"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    order_id = orm.mapped_column(sa.ForeignKey("orders.id"), nullable=False)
    quantity = orm.mapped_column(sa.Integer)


class Tag(Base):
    __tablename__ = "tags"
    id = orm.mapped_column(sa.Integer, primary_key=True)


class Payment(Base):
    __tablename__ = "payments"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    note = orm.mapped_column(sa.String(20))
    customer_id = orm.mapped_column(sa.ForeignKey("customers.id"))
    customer = orm.relationship(Customer, back_populates="payments")


ORDERS = sa.select(Order).options(
    orm.joinedload(Order.customer), orm.selectinload(Order.lines), orm.selectinload(Order.tags)
)


def fill(db, orders=12):
    """Start afresh. Odd orders are customer 2's, and even ones customer 1's."""
    Base.metadata.create_all(db)
    numbers = range(1, orders + 1)
    with db.begin() as connection:
        for table in reversed(Base.metadata.sorted_tables):
            connection.execute(table.delete())
        connection.execute(sa.insert(Customer), [{"id": 1}, {"id": 2}, {"id": 3}])
        connection.execute(sa.insert(Order), [{"id": n, "customer_id": n % 2 + 1} for n in numbers])
        lines = [{"id": 10**6 + 2 * n + q, "order_id": n, "quantity": q} for n in numbers for q in (1, 2)]
        connection.execute(sa.insert(Line), lines)
        connection.execute(sa.insert(Tag), [{"id": 1}])
        connection.execute(order_tags.insert(), [{"order_id": n, "tag_id": 1} for n in numbers])


def contents(db):
    """Every table, without generated values."""
    with db.connect() as connection:
        found = {}
        for table in Base.metadata.sorted_tables:
            generated = ("changed_at", "id" if table.name in ("lines", "payments") else "")
            rows = connection.execute(sa.select(*(each for each in table.c if each.name not in generated)))
            found[table.name] = sorted(map(tuple, rows), key=repr)
        return found
