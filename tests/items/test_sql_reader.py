import uuid
from datetime import date
from decimal import Decimal

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery import Chunk, Partitioned
from batch_celery.errors import DefinitionError, InputError, StepError
from batch_celery.items import SqlReader, date_ranges, in_range, key_ranges
from batch_celery.model import codec
from batch_celery.model.item_protocols import Param
from tests.items.owners import Owner, execute, query


class Base(orm.DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customers"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    name = orm.mapped_column("full_name", sa.String(9))
    orders = orm.relationship("Order", order_by="Order.id")


class Order(Base):
    __tablename__ = "orders"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    customer_id = orm.mapped_column(sa.ForeignKey("customers.id"))
    amount = orm.mapped_column(sa.Numeric(8, 2))
    day = orm.mapped_column(sa.Date)
    note = orm.mapped_column(sa.String(9))


customers, orders = Customer.__table__, Order.__table__


@pytest.fixture
def shop(db):
    Base.metadata.create_all(db)
    rows = [
        {"id": n**3, "customer_id": n % 3 * 2 + 1, "amount": Decimal(n % 4) / 10, "day": date(2026, 1 + n % 3, n)}
        for n in range(1, 13)
    ]
    with db.begin() as connection:
        connection.execute(customers.insert(), [{"id": n, "full_name": "aAb"[n % 3]} for n in range(1, 7)])
        connection.execute(orders.insert(), rows)
    return db


def stored(value):
    return codec.loads(codec.dumps(value))


def read(owner, reader, size=100):
    """Read everything, with a restart after every `size` items."""
    items, checkpoint = [], None
    while True:
        opened, before = owner.open(reader, checkpoint), len(items)
        opened.read_into(items, size)
        checkpoint = stored(opened.checkpoint())
        if len(items) < before + size:
            return items


def read_parts(db, reader, plan):
    return [read(Owner(db, partition_name=name, partition=stored(values)), reader) for name, values in plan.items()]


def test_every_shape_of_select_gives_each_row_once_in_order(shop):
    o, c, other = orders.c, customers.c, orders.alias("other")
    total, double = sa.func.sum(o.id).label("total"), (o.amount * 2).label("twice")
    pair = sa.select(c.id, o.id.label("order_id"))
    union = sa.union(sa.select(o.id), sa.select(c.id))
    text = sa.text("SELECT id, customer_id FROM orders").columns(sa.column("id"), sa.column("customer_id"))
    cases = [  # the select, its key, and the order that the rows must come in
        (sa.select(orders), (), [o.id]),
        (sa.select(o.amount).where(o.id > 1), (), [o.id]),
        (sa.select(o.id), o.amount, [o.amount, o.id]),
        (sa.select(o.id, o.day), ["day"], [o.day, o.id]),
        (sa.select(o.id).order_by(o.amount.desc(), o.customer_id), (), [o.amount.desc(), o.customer_id, o.id]),
        (sa.select(o.id).order_by(o.id.desc()), (), [o.id.desc()]),
        (sa.select(o.id, double).order_by(sa.desc("twice")), (), [double.desc(), o.id]),
        (sa.select(Customer.id, Customer.name).order_by(Customer.name), (), [c.full_name, c.id]),
        (pair.join_from(customers, orders), (), [o.id]),
        (pair.join_from(customers, orders, isouter=True), (), [c.id, o.id]),
        (sa.select(Order.id, Customer.name).join_from(Order, Customer), (), [o.id]),
        (sa.select(o.id, other.c.id).join(other, o.amount == other.c.amount), (), [o.id, other.c.id]),
        (pair.where(c.id > 4, o.id < c.id * 5), (), [c.id, o.id]),
        (sa.select(o.customer_id, total).group_by(o.customer_id), (), [o.customer_id]),
        (sa.select(o.customer_id, total).group_by(o.customer_id).order_by(total.desc()), (), [total.desc()]),
        (sa.select(o.amount).distinct(), "amount", [o.amount]),
        (sa.select(o.id, sa.func.sum(o.id).over(order_by=o.id).label("so_far")), o.id, [o.id]),
        (union, "id", ["id"]),
    ]
    for number, (select, key, order) in enumerate(cases):
        with shop.connect() as connection:
            wanted = [dict(row) for row in connection.execute(select.order_by(None).order_by(*order)).mappings()]
        reader = SqlReader(select, key=key, page_size=2)
        assert read(Owner(shop), reader) == read(Owner(shop), reader, 1) == wanted, number
        parts = read_parts(shop, reader, reader.partitions(Owner(shop), 3))
        assert [item for part in parts for item in part] == wanted, number
        assert len(parts) > 1 and all(parts), number
        # Rows with equal values of a named key stay together, which makes those shares uneven.
        assert number in (2, 4, 6, 7) or max(map(len, parts)) - min(map(len, parts)) <= 1, number
    assert [item["id"] for item in read(Owner(shop), SqlReader(text, key="id"), 5)] == [n**3 for n in range(1, 13)]


def test_orm_objects_come_with_what_was_loaded_eagerly(shop):
    for load in (orm.joinedload, orm.selectinload):
        found = read(Owner(shop), SqlReader(sa.select(Customer).options(load(Customer.orders)), page_size=2), 3)
        assert [(each.id, len(each.orders)) for each in found] == [(1, 4), (2, 0), (3, 4), (4, 0), (5, 4), (6, 0)]
    pairs = read(Owner(shop), SqlReader(sa.select(Customer, Order).join(Customer.orders), page_size=5))
    assert [(pair["Order"].id, pair["Customer"].id) for pair in pairs] == [(n**3, n % 3 * 2 + 1) for n in range(1, 13)]


def test_a_job_may_change_delete_and_add_to_the_rows_that_it_reads(shop):
    reader = Owner(shop).open(SqlReader(sa.select(orders).where(orders.c.note.is_(None)), page_size=2))
    seen = []
    while item := reader.read():
        seen.append(item["id"])
        change = "DELETE FROM orders" if item["id"] % 2 else "UPDATE orders SET note = 'done'"
        execute(shop, f"{change} WHERE id = {item['id']}", f"INSERT INTO orders (id) VALUES ({item['id'] + 5000})")
    assert seen == [n**3 for n in range(1, 13)]


def test_keys_of_any_type_find_their_row_again(db):
    table = sa.Table(
        "t",
        sa.MetaData(),
        sa.Column("uid", sa.Uuid, primary_key=True),
        sa.Column("raw", sa.LargeBinary().with_variant(sa.VARBINARY(4), "mysql"), primary_key=True),
        sa.Column("flag", sa.Boolean),
        sa.Column("ratio", sa.Double),
        # SQLite spells this default without the microseconds that SQLAlchemy would add.
        sa.Column("at", sa.DateTime, server_default=sa.func.now()),
    )
    table.create(db)
    rows = [{"uid": uuid.UUID(int=n // 3), "raw": bytes([n]), "flag": n % 2, "ratio": n % 3 / 3} for n in range(7)]
    with db.begin() as connection:
        connection.execute(table.insert(), rows)
    for key in ((), "at", "flag", "ratio"):
        found = read(Owner(db), SqlReader(sa.select(table), key=key, page_size=2), 1)
        assert sorted(item["raw"] for item in found) == [row["raw"] for row in rows], key


def test_a_key_that_would_lose_rows_is_refused(shop):
    o = orders.c
    keyless = sa.table("orders", sa.column("amount"))
    claimed = sa.Table("orders", sa.MetaData(), sa.Column("customer_id", sa.Integer, primary_key=True))
    cases = [
        (SqlReader(sa.select(keyless)), DefinitionError, "key="),
        (SqlReader(sa.select(sa.func.count(o.id))), DefinitionError, "key="),
        (SqlReader(sa.select(keyless), key="amount"), InputError, "not unique"),
        (SqlReader(sa.select(claimed), page_size=2), InputError, "not unique"),
        (SqlReader(sa.select(claimed)), InputError, "not unique"),
        (SqlReader(sa.select(orders), key="note"), InputError, "NULL"),
        (SqlReader(sa.select(customers).outerjoin(orders), key=o.id), InputError, "NULL"),
        (SqlReader(sa.select(orders), key="nope"), DefinitionError, "'nope' is not among"),
        (SqlReader(sa.select(orders).limit(3)), DefinitionError, "LIMIT"),
        (SqlReader(sa.select(orders).order_by(sa.text("id"))), DefinitionError, "SQL text"),
        (SqlReader(sa.select(Order).distinct(), key=Order.id), DefinitionError, "DISTINCT"),
        (SqlReader("SELECT 1"), DefinitionError, "needs a SQLAlchemy select"),
    ]
    if shop.name != "sqlite":
        single = sa.Table("t", sa.MetaData(), sa.Column("a", sa.Float(24), primary_key=True))
        cases.append((SqlReader(sa.select(single)), DefinitionError, "cannot be a key"))
    for reader, error, message in cases:
        with pytest.raises(error, match=message):
            read(Owner(shop), reader)


def test_a_restart_with_another_key_is_refused(shop):
    reader = Owner(shop).open(SqlReader(sa.select(orders)))
    reader.read_into([], 2)
    assert reader.locate(1).source == "orders.id=8"
    with pytest.raises(InputError, match="its key is now"):
        Owner(shop).open(SqlReader(sa.select(orders), key="day"), reader.checkpoint())


def test_an_empty_table_has_one_empty_partition(shop):
    reader = SqlReader(sa.select(orders).where(orders.c.id < 0))
    assert read_parts(shop, reader, reader.partitions(Owner(shop), 4)) == [[]]
    assert read_parts(shop, reader, key_ranges(orders.c.id, where=orders.c.id < 0)(Owner(shop), 4)) == [[]]


def test_key_ranges_are_even_on_sparse_keys_and_cover_repeats_and_nulls(shop):
    reader = SqlReader(sa.select(Order.id))
    for grid_size, sizes in [(1, [12]), (4, [3] * 4), (5, [3, 2, 3, 2, 2]), (50, [1] * 12)]:
        assert list(map(len, read_parts(shop, reader, key_ranges(Order.id)(Owner(shop), grid_size)))) == sizes
    execute(shop, "INSERT INTO orders (id) VALUES (2)")
    plan = key_ranges(orders.c.amount)(Owner(shop), 9)
    assert list(map(len, read_parts(shop, reader, plan))) == [4, 3, 3, 3]


def test_a_select_that_ignores_its_partition_is_refused(shop):
    plan = key_ranges(customers.c.id)(Owner(shop), 2)
    for select in (sa.select(orders), lambda ctx: sa.select(orders).where(orders.c.id > len(ctx.params))):
        with pytest.raises(DefinitionError, match="would read all of the rows"):
            read_parts(shop, SqlReader(select), plan)
    reader = SqlReader(lambda ctx: sa.select(orders).where(in_range(orders.c.customer_id, ctx)))
    assert list(map(len, read_parts(shop, reader, plan))) == [8, 4]


def test_date_ranges_follow_the_calendar_or_the_grid(shop):
    owner = Owner(shop, params={"to": "2026-03-09"})
    plan = date_ranges(date(2026, 1, 6), Param("to"), every="month", column=Order.day)(owner, 1)
    assert list(plan) == ["2026-01-06", "2026-02-01", "2026-03-01"]
    parts = read_parts(shop, SqlReader(sa.select(orders)), plan)
    assert [[item["day"].day for item in part] for part in parts] == [[6, 9, 12], [1, 4, 7, 10], [2, 5, 8]]
    assert list(date_ranges("2026-01-01", "2026-01-13", every="week")(owner, 1))[1:] == ["2026-01-05", "2026-01-12"]
    assert date_ranges("2026-01-01", "2026-01-03")(owner, 5) == {
        "2026-01-01": {"start": date(2026, 1, 1), "end": date(2026, 1, 2)},
        "2026-01-02": {"start": date(2026, 1, 2), "end": date(2026, 1, 3)},
    }
    for start, end in [("2026-01-02", "2026-01-02"), ("01/02/2026", "2027-01-01")]:
        with pytest.raises(StepError, match="date_ranges"):
            date_ranges(start, end)(owner, 2)


@pytest.mark.parametrize("split", ["whole", "shares", "key_ranges"])
def test_a_job_that_changes_the_column_it_reads_by_never_gets_a_row_twice(batch, shop, split):
    def run(name, select):
        def move_on(items, ctx):
            mine = orders.c.id.in_([item["id"] for item in items])
            ctx.connection.execute(orders.update().where(mine).values(amount=orders.c.amount + 0.1, note="done"))

        step = Chunk("raise", reader=SqlReader(select, page_size=2), writer=move_on, size=2)
        partitioner = key_ranges(orders.c.amount) if split == "key_ranges" else None
        return batch.job(name, step if split == "whole" else Partitioned(step, partitioner, grid_size=2)).run()

    select = sa.select(orders) if split == "key_ranges" else sa.select(orders).order_by(orders.c.amount)
    assert "could then be read twice" in str(run("careless", select).error)
    assert run("careful", select.where(orders.c.note.is_(None))).status == "COMPLETED"
    amounts = query(shop, sa.select(orders.c.amount).order_by(orders.c.id))
    assert amounts == [(Decimal(n % 4 + 1) / 10,) for n in range(1, 13)]


def test_text_keys_follow_the_collation_and_are_refused_where_they_are_too_long_to_sort(db):
    collation = {"sqlite": "NOCASE", "mysql": "utf8mb4_general_ci"}.get(db.name)
    table = sa.Table(
        "t",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("short", sa.Text(collation=collation)),
        sa.Column("long", sa.Text),
    )
    table.create(db)
    texts = ["a", "A", "a ", "á", "B", "b", "ß", "ss", "", " a"]
    with db.begin() as connection:
        connection.execute(table.insert(), [{"short": text, "long": "x" * 1500 + text} for text in texts])
    for key in ("short", "long"):
        reader = SqlReader(sa.select(table), key=key, page_size=2)
        if (key, db.name) == ("long", "mysql"):
            with pytest.raises(InputError, match="max_sort_length"):
                read(Owner(db), reader)
            continue
        for plan in (reader.partitions(Owner(db), 4), key_ranges(table.c[key])(Owner(db), 4)):
            assert sorted(item["short"] for part in read_parts(db, reader, plan) for item in part) == sorted(texts)
