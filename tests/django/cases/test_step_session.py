"""Which of Django's databases join a step, and what their statements find there."""

import asyncio
import contextlib
import datetime as dt
import decimal
import threading
from concurrent.futures import ThreadPoolExecutor
from zoneinfo import ZoneInfo

import pytest
import sqlalchemy as sa
from asgiref.sync import async_to_sync, sync_to_async
from django.db import DatabaseError, InterfaceError, connection, connections, transaction
from django.db.backends.signals import connection_created
from django.db.models import F, TimeField, Value
from django.db.models.functions import MD5, Cast, ExtractYear

from batch_celery import Retry, Skip, Tasklet
from batch_celery.django.databases import url_of
from tests.django.cases.test_step_transaction import add, completes, fails, names, nothing, numbers
from tests.django.project.billing.models import Customer, Invoice, Subscription

on_servers = pytest.mark.parametrize("database_url", ["postgresql", "mysql"], indirect=True)
on_postgresql = pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)


def fetch(sql, *values, using="default"):
    with connections[using].cursor() as cursor:
        cursor.execute(sql, values or None)
        return list(cursor.fetchall())


@contextlib.contextmanager
def receiving(receiver):
    connection.close()
    connection_created.connect(receiver)
    try:
        yield
    finally:
        connection_created.disconnect(receiver)


def test_values_are_those_of_djangos_own_connection_and_ours_stay_ours(batch):
    moment = dt.datetime(2026, 3, 1, 23, 30, tzinfo=dt.UTC)
    seen = {}

    def read():
        invoices = Invoice.objects.annotate(
            year=ExtractYear("created_at", tzinfo=dt.UTC),
            digest=MD5("status"),
            time=Cast(Value("10:30:00"), TimeField()),
            half=F("cents") * decimal.Decimal("0.5"),
        )
        raw = fetch("SELECT created_at, details, cents FROM billing_invoice WHERE status LIKE %s", "o%")
        return list(invoices.values()), list(invoices.values().iterator()), raw

    def through_ours(ctx):
        return ctx.connection.execute(sa.text("SELECT created_at, details FROM billing_invoice")).all()

    def work(ctx):
        Invoice.objects.create(subscription=Subscription.objects.create(), cents=3, details={"ü": [1]})
        Invoice.objects.update(created_at=moment)
        seen.update(django=read(), ours=through_ours(ctx))

    completes(batch, Tasklet("step", work))
    assert seen["django"] == read()
    assert seen["django"][0][0]["created_at"] == moment
    batch.job("plain", Tasklet("step", lambda ctx: seen.update(plain=through_ours(ctx)))).run()
    assert seen["ours"] == seen["plain"]


def test_what_the_app_sets_up_holds_only_for_djangos_statements(batch):
    change, query, djangos = {
        "sqlite": ("PRAGMA case_sensitive_like = 1", "SELECT 'a' LIKE 'A'", 0),
        "postgresql": ("SET work_mem = '7MB'", "SHOW work_mem", "7MB"),
        "mysql": ("SET time_zone = '+07:00'", "SELECT @@time_zone", "+07:00"),
    }[connection.vendor]

    def set_up(connection, **rest):
        connection.cursor().execute(change)
        if connection.vendor == "sqlite":
            connection.connection.create_function("twice", 1, lambda value: 2 * value)

    def work(ctx):
        for _ in range(2):
            assert fetch(query) == [(djangos,)]
            with pytest.raises(DatabaseError), transaction.atomic():
                fetch("SELECT * FROM missing")
            assert ctx.connection.exec_driver_sql(query).scalar() != djangos
        assert connection.vendor != "sqlite" or fetch("SELECT twice(2)") == [(4,)]

    with receiving(set_up):
        completes(batch, Tasklet("step", work))


@on_postgresql
def test_an_alias_keeps_its_time_zone(batch, database_url, add_alias):
    add_alias("tokyo", database_url, TIME_ZONE="Asia/Tokyo")
    query = "SELECT timestamptz '2026-01-01 20:00Z', timestamptz '2026-01-01 20:00Z'::date"

    def work(ctx):
        tokyo = dt.datetime(2026, 1, 2, 5, tzinfo=ZoneInfo("Asia/Tokyo"))
        assert fetch(query, using="tokyo") == [(tokyo, dt.date(2026, 1, 2))]
        assert fetch(query) == [(tokyo, dt.date(2026, 1, 1))]

    completes(batch, Tasklet("step", work))


def write_to_both_and_fail(ctx):
    with transaction.atomic():
        key = add("first").pk
        with transaction.atomic(using="twin"):
            assert Customer.objects.using("twin").filter(pk=key).update(name="second") == 1
    raise ValueError("both wrote")


def test_an_alias_joins_however_it_spells_the_database(batch, database_url, add_alias, tmp_path, request):
    url = sa.make_url(database_url)
    if connection.vendor == "sqlite":
        (tmp_path / "link").symlink_to(url.database)
        add_alias("twin", f"sqlite:///{tmp_path / 'link'}")
    elif connection.vendor == "postgresql":
        add_alias("twin", request.getfixturevalue("pgbouncer").start().url_for(database_url))
    else:
        add_alias("twin", database_url, HOST=fetch("SELECT @@socket")[0][0], PORT="")
    fails(batch, Tasklet("step", write_to_both_and_fail), "both wrote")
    assert names() == []


@on_postgresql
def test_the_step_may_be_behind_a_pooler(database_url, make_batch, pgbouncer):
    pooled = sa.make_url(pgbouncer.start().url_for(database_url))
    batch = make_batch(batch_database_url=url_of("default").set(port=pooled.port))

    def write(items, ctx):
        add(len(list(Customer.objects.iterator())))
        assert items[0] == 0, "second chunk"

    fails(batch, numbers(write), "second chunk")
    assert names() == ["0"]


@pytest.fixture
def elsewhere(database_url, make_batch, tmp_path):
    """A Batch whose repository is none of Django's databases."""
    return make_batch(batch_database_url=f"sqlite:///{tmp_path / 'repository.sqlite3'}")


def test_a_write_to_another_database_is_refused_until_the_step_names_it(elsewhere):
    def work(ctx):
        assert not names()
        with contextlib.suppress(Exception):
            add("first")

    fails(elsewhere, Tasklet("step", work), "database='default'")
    assert names() == []
    assert elsewhere.job("named", Tasklet("step", work, database=url_of("default"))).run().status == "COMPLETED"
    assert names() == ["first"]


def test_callbacks_and_job_listeners_may_write_to_another_database(elsewhere):
    class Audit:
        def after_job(self, ctx, outcome):
            add("audit")

    def process(item):
        transaction.on_commit(lambda: add(item))
        return 1 / item

    step = numbers(nothing, count=3, processor=process, skip=Skip(ZeroDivisionError, limit=1))
    completes(elsewhere, step, listeners=[Audit()])
    assert names() == ["1", "2", "audit"]


@on_servers
def test_another_database_of_the_same_server_does_not_join(batch, add_alias, request):
    server = request.getfixturevalue("postgres" if connection.vendor == "postgresql" else "mariadb")
    add_alias("other", server.create_database())
    fails(batch, Tasklet("step", lambda ctx: fetch("CREATE TABLE t (n int)", using="other")), "database='other'")


@on_postgresql
def test_a_stricter_isolation_level_is_not_lowered_in_silence(batch, database_url, add_alias):
    from django.db.backends.postgresql.psycopg_any import IsolationLevel

    add_alias("strict", database_url, OPTIONS={"isolation_level": int(IsolationLevel.SERIALIZABLE)})
    fails(batch, Tasklet("step", lambda ctx: Customer.objects.using("strict").create()), "SERIALIZABLE")


def end_own_session():
    fetch(
        "SELECT pg_terminate_backend(pg_backend_pid())" if connection.vendor == "postgresql" else "KILL CONNECTION_ID()"
    )


def dropping_once(item, dropped):
    if item == 4 and not dropped:
        dropped.append(item)
        end_own_session()
    return len(names()) + 1


@on_servers
def test_a_lost_connection_is_not_skipped_and_the_chunk_is_repeated(batch):
    dropped = []

    def write(items, ctx):
        for item in items:
            with transaction.atomic():
                add(item)
                dropping_once(item, dropped)

    execution = completes(batch, numbers(write, skip=Skip(Exception, limit=100), transferable=True))
    assert (names(), dropped, execution.counts.write_skips) == (list("012345"), [4], 0)


@on_servers
def test_a_lost_connection_to_another_database_is_not_skipped_and_can_be_retried(elsewhere):
    dropped = []
    options = {"processor": lambda item: dropping_once(item, dropped), "skip": Skip(Exception, limit=100)}
    execution = elsewhere.job("skips", numbers(nothing, **options)).run()
    assert (execution.status, execution.counts.process_skips) == ("FAILED", 0)
    dropped.clear()
    execution = completes(elsewhere, numbers(nothing, retry=Retry(DatabaseError, InterfaceError), **options))
    assert (execution.counts.written, execution.counts.retries) == (6, 1)


@on_servers
def test_the_victim_of_a_deadlock_is_repeated(batch):
    keys, both_hold_one = [Subscription.objects.create().pk for _ in range(2)], threading.Barrier(2, timeout=30)

    def bill(order):
        def work(ctx):
            for key in order:
                with transaction.atomic():
                    Subscription.objects.filter(pk=key).update(times_billed=F("times_billed") + 1)
                if ctx.attempt == 1 and key == order[0]:
                    both_hold_one.wait()

        return batch.job(f"from {order[0]}", Tasklet("step", work, transferable=True))

    with ThreadPoolExecutor(2) as pool:
        executions = list(pool.map(lambda job: job.run(), [bill(keys), bill(keys[::-1])]))
    assert [each.status for each in executions] == ["COMPLETED"] * 2
    assert list(Subscription.objects.values_list("times_billed", flat=True)) == [2, 2]


def in_a_pool():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (names(), add("first")))
        pool.submit(connections.close_all)


def in_a_loop():
    async def write():
        try:
            await Customer.objects.acreate(name="first")
        finally:
            await sync_to_async(connections.close_all)()

    asyncio.run(write())


@pytest.mark.parametrize("write", [in_a_pool, in_a_loop])
def test_a_write_from_another_thread_is_refused(batch, write):
    fails(batch, Tasklet("step", lambda ctx: write()), "from another thread")
    assert names() == []


def test_async_code_joins_through_async_to_sync(batch):
    async def work():
        await Customer.objects.acreate(name="first")
        raise ValueError("written")

    fails(batch, Tasklet("step", lambda ctx: async_to_sync(work)()), "written")
    assert names() == []


def test_a_launch_in_a_step_commits_with_it(batch):
    child, launched = batch.job("child", Tasklet("step", lambda ctx: None)), []

    def write(items, ctx):
        launched.append(child.launch({"first": items[0]}).id)
        assert items[0] == 0, "second chunk"

    fails(batch, numbers(write), "second chunk")
    assert [each.id for each in batch.executions(job="child")] == launched[:1]


def test_a_job_that_a_step_runs_has_a_transaction_of_its_own(batch):
    inner = batch.job("inner", Tasklet("step", lambda ctx: add("inner") and None))

    def work(ctx):
        assert not names()
        inner.run()
        add("outer")
        raise ValueError("late")

    fails(batch, Tasklet("step", work), "late")
    assert names() == ["inner"]
