"""A job over mapped objects ends as a plain loop in one session would."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from itertools import count

import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm.attributes import flag_modified

from batch_celery import Chunk, Partitioned, Retry, Skip, current_step
from batch_celery.items import MultiWriter, OrmWriter, SqlReader
from tests.items.owners import execute, query
from tests.items.shop_orm import ORDERS, Customer, Line, Order, Payment, Tag, contents, fill

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
names = (f"job{n}" for n in count())


def merge(items, ctx):
    for item in items:
        ctx.session.merge(item)


either_writer = pytest.mark.parametrize("writer", [OrmWriter(), merge], ids=["OrmWriter", "merge"])


def bill(order):
    """Changes something of every kind."""
    customer = order.customer
    order.status = f"visit {customer.visits}"
    customer.visits += 1
    customer.balance += Decimal("1.25")
    customer.counters["n"] += 1
    customer.log.append(order.id)
    if orm.object_session(customer):
        flag_modified(customer, "log")
    order.lines[1].quantity += 10
    del order.lines[0]
    order.lines.append(Line(quantity=order.id))
    customer_pays(order)
    if order.id % 3 == 0:
        order.tags.clear()
    return order


def customer_pays(order):
    payment = Payment(customer=order.customer, note=f"for {order.id}")
    if session := orm.object_session(order):
        session.add(payment)


def plain_loop(db, processor, without=()):
    fill(db)
    with orm.Session(db) as session:
        for order in session.scalars(ORDERS.where(Order.id.not_in(without)).order_by(Order.id)).all():
            session.add(processor(order))
        session.commit()
    wanted = contents(db)
    fill(db)
    return wanted


def run(batch, processor, writer, reader=None, **options):
    step = Chunk("bill", reader=reader or SqlReader(ORDERS), processor=processor, writer=writer, **options)
    return batch.job(next(names), step).run()


def detached_orders(db):
    def read(ctx):
        with orm.Session(db) as session:
            return session.scalars(ORDERS.order_by(Order.id)).all()

    return read


@either_writer
def test_any_chunk_and_page_size_gives_the_result_of_a_plain_loop(batch, db, writer):
    wanted = plain_loop(db, bill)
    for size, page_size in [(None, 2000), (1, 5), (5, 2), (5, 2000)]:
        fill(db)
        execution = run(batch, bill, writer, SqlReader(ORDERS, page_size=page_size), size=size)
        assert (execution.error, contents(db)) == (None, wanted), (size, page_size)
    fill(db)
    assert run(batch, bill, writer, detached_orders(db), size=5, resume="count").error is None
    assert contents(db) == wanted


@either_writer
@pytest.mark.parametrize("source", ["SqlReader", "list"])
def test_retries_skips_and_restarts_leave_no_trace(batch, db, writer, source):
    wanted = plain_loop(db, bill, without=[3, 8, 11])
    troubles = {"process": [2, 9], "retry": [4, 10], "fail": [7]}

    def strikes(kind, number):
        return number in troubles[kind] and not troubles[kind].remove(number)

    def process(order):
        bill(order)
        if strikes("process", order.id):
            raise TimeoutError
        if order.id == 3:
            raise ValueError
        if order.id in (8, 11):
            order.status = "bad"
        return order

    def sabotage(orders, ctx):
        ctx.session.flush()
        if any(strikes("retry", order.id) for order in orders):
            raise TimeoutError
        if any(strikes("fail", order.id) for order in orders):
            raise RuntimeError

    reader = SqlReader(ORDERS, page_size=4) if source == "SqlReader" else detached_orders(db)
    options = {"skip": Skip(ValueError, sa.exc.IntegrityError, limit=3), "retry": Retry(TimeoutError), "size": 5}
    options |= {"resume": "count"} if source == "list" else {}
    job = batch.job("job", Chunk("bill", reader, MultiWriter(writer, sabotage), process, **options))

    assert [job.run().status for _ in range(2)] == ["FAILED", "COMPLETED"]
    assert contents(db) == wanted
    assert not any(troubles.values())


@on_sqlite
def test_a_list_in_memory_and_a_cached_parent_are_changed_once_when_a_chunk_is_read_again(batch, db):
    fill(db)
    orders = detached_orders(db)(None)
    with orm.Session(db) as session:
        cached = session.get(Customer, 3)

    def process(order):
        order.customer.visits += 1
        cached.visits += 1
        order.status = "bad" if order.id == 4 else "paid"
        return Payment(customer=cached)

    skip = Skip(sa.exc.IntegrityError, limit=1)
    assert run(batch, process, OrmWriter(), lambda ctx: orders, resume="count", size=5, skip=skip).error is None
    assert query(db, "SELECT visits FROM customers ORDER BY id") == [(5,), (6,), (11,)]
    assert query(db, "SELECT count(*) FROM payments") == [(11,)]


@on_sqlite
@either_writer
def test_what_others_change_meanwhile_is_kept(batch, db, writer):
    fill(db, 2)
    changes = [
        "UPDATE customers SET address = 'new'",
        "INSERT INTO lines (order_id, quantity) VALUES (1, 7)".replace(
            "lines", db.dialect.identifier_preparer.quote("lines")
        ),
        "UPDATE orders SET customer_id = 3 WHERE id = 2",
    ]
    calls = []

    def approve(order):
        execute(db, *changes[: 0 if calls else None])
        calls.append(order.id)
        order.status = "approved"
        return order

    assert run(batch, approve, writer, size=2).error is None
    found = contents(db)
    assert calls == [1, 2]
    assert found["orders"] == [(1, "approved", 2), (2, "approved", 3)]
    assert (1, 7) in found["lines"]
    assert {row[1] for row in found["customers"]} == {"new"}


@either_writer
def test_a_chunk_whose_rows_were_changed_meanwhile_is_processed_again(batch, db, writer):
    fill(db, 4)
    customers, lines = Customer.__table__, Line.__table__
    rivals = [
        customers.update().values(visits=customers.c.visits + 1),
        customers.update().values(counters={"n": 100}),
        customers.update().values(log=["theirs"]),
        lines.update().where(lines.c.order_id == 1, lines.c.quantity == 1).values(order_id=4, quantity=5),
    ]

    def process(order):
        if order.id == 1 and rivals:
            with db.begin() as connection:
                connection.execute(rivals.pop())
        order.customer.visits += 1
        order.customer.counters["n"] += 1
        order.customer.log.append(order.id)
        order.lines = [line for line in order.lines if line.quantity != 1]
        return order

    execution = run(batch, process, writer, size=2, skip=Skip(Exception, limit=9), transferable=True)

    assert (execution.error, execution.counts.written) == (None, 4)
    assert "Customer 1 was read with visits = 0, but now has 1" in str(execution.steps["bill"].attempts)
    found = query(db, sa.select(Customer.visits, Customer.counters, Customer.log).order_by(Customer.id).limit(2))
    assert found == [(3, {"n": 102}, ["theirs", 2, 4]), (3, {"n": 102}, ["theirs", 1, 3])]
    assert contents(db)["lines"] == [(1, 2), (2, 2), (3, 2), (4, 2), (4, 5)]


@on_sqlite
@pytest.mark.slow
def test_a_row_that_changes_every_time_fails_the_step_and_is_named(batch, db):
    fill(db, 1)

    def process(order):
        execute(db, "UPDATE customers SET visits = visits + 100")
        order.customer.visits += 1
        return order

    message = run(batch, process, OrmWriter(), transferable=True).error.message
    assert "Customer 2 was read with visits = 2900, but now has 3000" in message
    assert query(db, "SELECT DISTINCT visits FROM customers") == [(3000,)]


@pytest.mark.parametrize("way", ["relationship", "session"])
def test_steps_that_run_side_by_side_lose_no_increment(batch, db, way):
    fill(db, 90)
    together, firsts = threading.Barrier(3, timeout=60), [1, 31, 61]

    def visit(order):
        if order.id in firsts:
            firsts.remove(order.id)
            together.wait()
        customer = order.customer if way == "relationship" else current_step().session.get(Customer, order.customer_id)
        customer.visits += 1
        return order

    def job(first):
        reader = SqlReader(ORDERS.where(Order.id.between(first, first + 29)))
        return batch.job(f"from{first}", Chunk("visit", reader, OrmWriter(), visit, size=10))

    with ThreadPoolExecutor(3) as pool:
        errors = list(pool.map(lambda each: each.run().error, list(map(job, firsts))))

    assert errors == [None] * 3
    assert query(db, "SELECT visits FROM customers ORDER BY id") == [(45,), (45,), (0,)]


@on_sqlite
def test_rows_of_several_entities_and_items_that_are_not_returned_are_saved(batch, db):
    def in_pair(row):
        row["Order"].status = "seen"
        row["Customer"].visits += 1
        return row

    def pay(order):
        order.status = "paid"
        order.customer.visits += 1
        return Payment(note="paid")

    fill(db)
    pairs = SqlReader(sa.select(Order, Customer).join(Order.customer), page_size=5)
    step = Chunk("pairs", reader=pairs, processor=in_pair, writer=OrmWriter(), size=4)
    assert batch.job("pairs", Partitioned(step, grid_size=2)).run().error is None
    assert query(db, "SELECT DISTINCT status FROM orders") == [("seen",)]
    assert run(batch, pay, OrmWriter(), size=5).error is None
    assert query(db, "SELECT DISTINCT status FROM orders") == [("paid",)]
    assert query(db, "SELECT visits FROM customers ORDER BY id") == [(12,), (12,), (0,)]
    assert query(db, "SELECT count(*) FROM payments") == [(12,)]


@either_writer
def test_sql_expressions_and_rounded_values_add_up(batch, db, writer):
    def process(order):
        order.customer.visits = Customer.visits + 1
        order.customer.balance += Decimal("1.001")
        return order

    fill(db)
    assert run(batch, process, writer, size=5).error is None
    assert query(db, sa.select(Customer.visits, Customer.balance).where(Customer.id < 3)) == [(6, 6), (6, 6)]


@on_sqlite
@either_writer
def test_a_filtered_item_is_not_saved_and_may_not_change_its_parent(batch, db, writer):
    def own_changes(order):
        if order.id % 3:
            return None
        order.status = "seen"
        order.lines.clear()
        order.customer.visits += 1
        return order

    def count_all(order):
        order.customer.visits += 1
        return order if order.id == 12 else None

    fill(db)
    # Every order leads to its customer's other orders.
    reader = SqlReader(ORDERS.options(orm.joinedload(Order.customer).selectinload(Customer.orders)))
    assert run(batch, own_changes, writer, reader, size=7).error is None
    found = contents(db)
    assert {row[0] for row in found["orders"] if row[1] == "seen"} == {3, 6, 9, 12}
    assert {row[0] for row in found["lines"]} == {1, 2, 4, 5, 7, 8, 10, 11}
    assert "changed Customer.visits and then returned None" in run(batch, count_all, writer).error.message
    for field, change in {
        "Order.status": lambda order: setattr(order, "status", "lost"),
        "Order.lines": lambda order: order.lines.clear(),
        "Order.customer": lambda order: setattr(order, "customer", None),
        "Line.quantity": lambda order: setattr(order.lines[0], "quantity", 99),
        "Customer.log": lambda order: order.customer.log.append(1),
    }.items():
        error = run(batch, lambda order, change=change: order if order.id > 1 else change(order), writer).error
        assert f"changed {field} and then returned None" in error.message
    assert contents(db) == found


@on_sqlite
def test_a_writer_that_does_not_save_objects_leaves_their_rows_alone(batch, db):
    def mask(order):
        order.customer.email = "masked"
        return order if order.id > 2 else None

    fill(db)
    before = contents(db)
    assert run(batch, mask, lambda items, ctx: None).counts.written == 10
    assert contents(db) == before


@on_sqlite
@pytest.mark.filterwarnings("ignore:Object of type <Order> not in session")
def test_objects_of_the_steps_session_mix_with_those_of_the_reader(batch, db):
    def merged_first(order):
        order.status = "merged"
        order = current_step().session.merge(order)
        order.customer.visits += len(order.customer.payments) + 1
        return order

    def moved(order):
        order.customer.email = "left"
        order.customer = current_step().session.get(Customer, order.id % 3 + 1)
        return order

    fill(db)
    assert run(batch, merged_first, OrmWriter(), size=5).error is None
    assert query(db, "SELECT DISTINCT status FROM orders") == [("merged",)]
    assert query(db, "SELECT visits FROM customers ORDER BY id") == [(6,), (6,), (0,)]
    assert run(batch, moved, OrmWriter(), size=5).error is None
    assert query(db, "SELECT customer_id FROM orders ORDER BY id") == [(n % 3 + 1,) for n in range(1, 13)]
    assert query(db, "SELECT address FROM customers ORDER BY id") == [("left",), ("left",), ("old",)]


@on_sqlite
def test_a_writer_may_roll_back_and_merge_again(batch, db):
    wanted = plain_loop(db, bill)

    def write(items, ctx):
        merge(items, ctx)
        ctx.session.flush()
        ctx.session.rollback()
        for item in items:
            with ctx.session.begin_nested():
                ctx.session.merge(item)

    assert (run(batch, bill, write, size=5).error, contents(db)) == (None, wanted)


@pytest.mark.parametrize("writer", [OrmWriter(merge=True), merge], ids=["OrmWriter", "merge"])
def test_a_merged_new_object_replaces_its_row_and_reverts_no_loaded_one(batch, db, writer):
    def replace(customer):
        execute(db, "UPDATE customers SET address = 'new'")
        return Order(id=customer.id, status="again", customer=customer, lines=[Line(quantity=9)], tags=[Tag(id=1)])

    fill(db, 2)
    assert run(batch, replace, writer, SqlReader(sa.select(Customer)), size=3).error is None
    found = contents(db)
    assert found["orders"] == [(1, "again", 1), (2, "again", 2), (3, "again", 3)]
    assert found["lines"] == [(1, 9), (2, 9), (3, 9)]
    assert found["order_tags"] == [(1, 1), (2, 1), (3, 1)]
    assert {row[1] for row in found["customers"]} == {"new"}


@on_sqlite
def test_an_object_of_another_database_is_merged_once_it_is_transient(batch, db, tmp_path):
    other = sa.create_engine(f"sqlite:///{tmp_path}/other.db", poolclass=sa.NullPool)
    fill(other, 3)
    fill(db, 2)
    execute(other, "UPDATE orders SET status = 'theirs'")

    def read(ctx):
        with orm.Session(other) as session:
            return session.scalars(sa.select(Order)).all()

    def as_new(order):
        orm.make_transient(order)
        return order

    assert "make_transient" in run(batch, None, merge, lambda ctx: read(ctx)[2:], resume="count").error.message
    assert run(batch, as_new, merge, read, resume="count").error is None
    assert query(db, "SELECT status FROM orders") == [("theirs",)] * 3


@on_sqlite
def test_a_change_to_an_object_of_an_earlier_chunk_is_refused(batch, db):
    seen = []

    def chain(order):
        if seen:
            seen[-1].status = f"before {order.id}"
        seen.append(order)
        return order

    fill(db)
    assert "changed Order 5, which it has kept" in run(batch, chain, OrmWriter(), size=5).error.message


@on_sqlite
@pytest.mark.parametrize("way", ["processor", "writer"])
def test_loaded_objects_may_also_join_the_steps_session_by_add(batch, db, way):
    def pay(order):
        order.customer.visits += 1
        order.status = "paid"
        if way == "processor" and order.id % 4 < 2:
            current_step().session.add(Payment(customer=order.customer))
        if order.id == 5:
            raise ValueError
        return order

    fill(db)
    writer = OrmWriter() if way == "processor" else lambda items, ctx: ctx.session.add_all(items)
    execution = run(batch, pay, writer, SqlReader(ORDERS, page_size=3), size=5, skip=Skip(ValueError, limit=1))
    assert execution.error is None
    assert query(db, "SELECT visits FROM customers ORDER BY id") == [(6,), (5,), (0,)]
    assert query(db, "SELECT id FROM orders WHERE status <> 'paid'") == [(5,)]
    assert query(db, "SELECT count(*) FROM payments") == [(5 if way == "processor" else 0,)]
