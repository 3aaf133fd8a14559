"""What stays together when SqlReader's rows are cut into partitions."""

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from batch_celery.items import SqlReader, date_ranges, in_range, key_ranges
from tests.items.owners import Owner
from tests.items.test_sql_reader import Customer, Order, customers, orders, read_parts, shop  # noqa: F401

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def test_equal_values_of_a_named_key_stay_in_one_partition(db):
    collation = {"sqlite": "NOCASE", "mysql": "utf8mb4_general_ci"}.get(db.name)
    table = sa.Table(
        "t",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("a", sa.Integer),
        sa.Column("b", sa.Integer),
        sa.Column("name", sa.String(9, collation=collation)),
    )
    table.create(db)
    with db.begin() as connection:
        connection.execute(table.insert(), [{"a": n % 5, "b": n % 2, "name": "aAbBcC"[n % 6]} for n in range(41)])
    rows, c = sa.select(table), table.c
    cases = [
        (SqlReader(rows, key="a", page_size=3), lambda row: row["a"]),
        (SqlReader(rows.order_by(c.a.desc())), lambda row: row["a"]),
        (SqlReader(rows, key=["a", "b"]), lambda row: (row["a"], row["b"])),
        (SqlReader(rows.order_by(c.b, c.a.desc())), lambda row: (row["a"], row["b"])),
        (SqlReader(rows, key="name"), lambda row: row["name"].lower() if collation else row["name"]),
    ]
    for reader, group in cases:
        for grid_size in (4, 30):
            parts = read_parts(db, reader, reader.partitions(Owner(db), grid_size))
            groups = [each for part in parts for each in set(map(group, part))]
            assert len(groups) == len(set(groups))
            assert len(parts) > 2 and all(parts)
            assert sorted(row["id"] for part in parts for row in part) == list(range(1, 42))


@on_sqlite
@pytest.mark.usefixtures("shop")
def test_the_reader_names_the_fields_that_no_two_partitions_share(db):
    o, other, owner = orders.c, orm.aliased(Order), Owner(db)
    months = date_ranges("2026-01-01", "2026-04-01", every="month")
    cases = [
        (sa.select(orders), None, [["id"]]),
        (sa.select(o.amount), None, []),
        (sa.select(o.id.label("number"), o.amount).order_by(o.amount.desc()), None, [["amount"], ["number"]]),
        (sa.select(Customer).order_by(Customer.name), None, [["name"], ["id"]]),
        (sa.select(Customer.name).order_by(Customer.name), None, [["name"]]),
        (sa.select(other), None, [["id"]]),
        (sa.select(other.id, Order.day).join(other, other.amount == Order.amount), None, []),
        (sa.select(customers.c.id, o.amount).join_from(customers, orders), None, []),
        (sa.select(o.customer_id, sa.func.sum(o.id)).group_by(o.customer_id), None, [["customer_id"]]),
        (sa.select(Order), key_ranges(Order.customer_id), [["customer_id"], ["id"]]),
        (lambda ctx: sa.select(orders).where(in_range(o.day, ctx)), months, [["day"], ["id"]]),
        (lambda ctx: sa.select(orders).where(in_range(o.day, ctx) | (o.id == 1)), months, []),
        (lambda ctx: sa.select(orders).where(o.id > ctx.partition.n), lambda ctx, size: {"a": {"n": 1}}, []),
    ]
    for number, (select, partitioner, wanted) in enumerate(cases):
        reader = SqlReader(select)
        for partition in (partitioner or reader.partitions)(owner, 2).values():
            assert reader.partition_keys(owner, partition) == wanted, number


@on_sqlite
@pytest.mark.usefixtures("shop")
def test_a_plan_of_version_0_1_0_is_read_whole_and_may_cut_through_a_key(db):
    whole = {"key": ["orders.customer_id", "orders.id"], "last": [5, 1331]}
    plan = {"1": {**whole, "after": None, "through": [3, 64]}, "2": {**whole, "after": [3, 64], "through": [5, 1331]}}
    reader = SqlReader(sa.select(orders), key="customer_id")
    assert list(map(len, read_parts(db, reader, plan))) == [6, 6]
    assert reader.partition_keys(Owner(db), plan["1"]) == [["customer_id", "id"], ["id"]]
