"""After a conflict, nothing outside the transaction is repeated unless the step allows it."""

import logging
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
import sqlalchemy as sa

from batch_celery import Chunk, Skip, current_step
from batch_celery.items import OrmWriter, SqlReader
from tests.items import visits_app
from tests.items.owners import execute, query
from tests.items.shop_orm import ORDERS, Customer, Payment, fill

on_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


def job_with_one_conflict(batch, db, effect=lambda order: None, writer=None, **options):
    """Both orders are in one chunk, and the first one's customer changes while that is processed."""
    fill(db, 2)
    rivals = ["UPDATE customers SET visits = 100 WHERE id = 2"]

    def visit(order):
        if rivals:
            execute(db, rivals.pop())
        effect(order)
        order.customer.visits += 1
        return order

    return batch.job("job", Chunk("visit", SqlReader(ORDERS), writer or OrmWriter(), visit, size=2, **options))


def visits(db):
    return query(db, "SELECT visits FROM customers WHERE id < 3 ORDER BY id")


@pytest.fixture
def service():
    """A connection that is already open, and a function that gives what has been sent since its last call."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.settimeout(10)
        yield ours, lambda: theirs.recv(100)


@on_sqlite
@pytest.mark.parametrize("way", ["socket", "caught", "file", "process", "thread"])
def test_a_call_is_not_repeated_until_the_restart(batch, db, service, tmp_path, way):
    (connection, received), path = service, tmp_path / "calls"

    def send(order):
        connection.sendall(b"%d" % order.id)

    def caught(order):
        with suppress(BaseException):
            send(order)

    with path.open("a", buffering=1) as file, ThreadPoolExecutor(1) as pool:
        effect = {
            "socket": send,
            "caught": caught,
            "file": lambda order: (file.write(str(order.id)), file.flush()),
            "process": lambda order: subprocess.run(["printf", str(order.id)], stdout=file, check=True),
            "thread": lambda order: pool.submit(send, order).result(),
        }[way]
        job = job_with_one_conflict(batch, db, effect, skip=Skip(Exception, limit=9))
        message = job.run().error.message
        assert "Customer 2 was read with visits = 0, but now has 100" in message
        assert "transferable=True" in message
        assert (path.read_text() or received().decode(), visits(db)) == ("12", [(0,), (100,)])
        assert job.run().error is None
    assert visits(db) == [(1,), (101,)]


def test_sql_on_another_connection_is_not_repeated(batch, db):
    job = job_with_one_conflict(batch, db, lambda order: execute(db, "INSERT INTO payments (note) VALUES ('x')"))
    assert "transferable=True" in job.run().error.message
    assert query(db, "SELECT count(*) FROM payments") == [(2,)]


@on_sqlite
def test_a_writers_call_is_not_repeated(batch, db, service):
    def write(orders, ctx):
        for order in orders:
            service[0].sendall(b"%d" % order.id)
            ctx.session.merge(order)

    assert "transferable=True" in job_with_one_conflict(batch, db, writer=write).run().error.message
    assert service[1]() == b"12"


@on_sqlite
def test_a_transferable_step_repeats_its_calls(batch, db, service):
    job = job_with_one_conflict(batch, db, lambda order: service[0].sendall(b"%d" % order.id), transferable=True)
    assert (job.run().error, service[1](), visits(db)) == (None, b"1212", [(1,), (101,)])


def test_logging_sql_through_ctx_and_a_listener_that_had_not_run_do_not_stop_a_repeat(batch, db, service, caplog):
    def harmless(order):
        ctx = current_step()
        logging.getLogger("shop").warning("order %s", order.id)
        print(order.id)
        with ctx.read_connection() as connection:
            connection.execute(sa.select(Customer.id)).all()
        ctx.session.add(Payment(note=ctx.session.get(Customer, 3).email))
        ctx.connection.execute(sa.insert(Payment).values(note="core"))

    class Progress:
        def after_chunk(self, ctx):
            service[0].sendall(b".")

    execution = job_with_one_conflict(batch, db, harmless, listeners=[Progress()]).run()
    assert (execution.error, visits(db)) == (None, [(1,), (101,)])
    assert query(db, "SELECT count(*) FROM payments") == [(4,)]
    assert service[1]().startswith(b".")


@on_sqlite
def test_sql_expressions_on_a_shared_parent_repeat_no_call(batch, db, service):
    def visit(order):
        service[0].sendall(b"%d" % order.id)
        order.customer.visits = Customer.visits + 1
        return order

    fill(db, 4)
    job = batch.job("job", Chunk("visit", SqlReader(ORDERS), OrmWriter(), visit, size=4))
    assert "SQL expressions" in job.run().error.message
    assert service[1]() == b"1234"
    assert (job.run().error, visits(db)) == (None, [(2,), (2,)])


def test_partitions_on_workers_all_add_to_shared_parents(workers, database_url, db):
    fill(db, 1200)
    workers.start_many(3, "tests.items.visits_app", env={"VISITS_URL": database_url}, forked=True)
    with closing(visits_app.build(database_url)) as batch:
        assert batch.jobs["visits"].launch().wait(timeout=120).error is None
    assert visits(db) == [(600,), (600,)]
    assert sorted(n for (log,) in query(db, sa.select(Customer.log)) for n in log) == list(range(1, 1201))
