"""What else in a Django process uses the ORM: log handlers, the database cache, and the code that runs after a step."""

import logging
import threading

import pytest
from django.core.cache.backends.db import DatabaseCache
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import Model, signals

from batch_celery import Chunk, Tasklet
from batch_celery.django import ModelWriter, QuerySetReader
from tests.django.cases.items.item_jobs import one_database
from tests.django.cases.test_step_session import elsewhere, end_own_session, fetch, on_postgresql  # noqa: F401
from tests.django.cases.test_step_transaction import add, completes, fails, names, numbers
from tests.django.project.billing.models import Customer, Tag


class SavingHandler(logging.Handler):
    def emit(self, record):
        Tag.objects.create(name=record.levelname)


@pytest.fixture
def saved_logs(database_url, caplog):
    logger, handler = logging.getLogger("batch_celery"), SavingHandler()
    caplog.set_level(logging.DEBUG, logger.name)
    logger.addHandler(handler)
    yield lambda: list(Tag.objects.order_by("pk").values_list("name", flat=True))
    logger.removeHandler(handler)


def test_a_log_handler_saves_the_failure_of_a_step(batch, saved_logs):
    def write(items, ctx):
        add(items[0])
        ctx.log.critical("written")
        assert items[0] == 0, "second chunk"

    fails(batch, numbers(write), "second chunk")
    assert names() == ["0"]
    assert {"CRITICAL", "ERROR"} <= set(saved_logs())


@on_postgresql
def test_a_log_handler_saves_the_loss_of_a_connection(batch, saved_logs):
    completes(batch, Tasklet("step", lambda ctx: end_own_session() if ctx.attempt == 1 else None, transferable=True))
    assert "WARNING" in saved_logs()


@one_database
def test_logs_and_the_cache_may_be_in_another_database(elsewhere, saved_logs):  # noqa: F811
    call_command("createcachetable", "cached")
    cache = DatabaseCache("cached", {})

    def work(ctx):
        ctx.log.critical("from the step")
        thread = threading.Thread(target=lambda: (ctx.log.critical("from a thread"), connection.close()))
        thread.start()
        thread.join()
        cache.set("rate", 3)

    completes(elsewhere, Tasklet("step", work))
    assert (saved_logs().count("CRITICAL"), cache.get("rate")) == (2, 3)


@on_postgresql
def test_callbacks_get_a_new_connection_if_djangos_own_has_died(batch):
    ((own,),) = fetch("SELECT pg_backend_pid()")

    def write(items, ctx):
        if items[0] == 0:
            fetch("SELECT pg_terminate_backend(%s, 10000)", own)
        transaction.on_commit(lambda: add(items[0]))

    completes(batch, numbers(write))
    connection.close()
    assert names() == ["0", "3"]


@one_database
@pytest.mark.parametrize("divisor", [1, 0])
def test_a_step_leaves_the_process_as_it_was(batch, divisor):
    def state():
        receivers = [list(each.receivers) for each in (signals.pre_save, signals.post_save)]
        methods = [vars(Model)[name] for name in ("from_db", "refresh_from_db", "save_base")]
        wrapper = transaction.get_connection()
        return receivers, methods, threading.Thread.start, type(wrapper), list(wrapper.execute_wrappers)

    def process(customer):
        customer.name = str(1 // divisor)
        return customer

    add("first")
    before = state()
    step = Chunk("step", reader=QuerySetReader(Customer), processor=process, writer=ModelWriter(Customer))
    batch.job("job", step).run()
    assert (state(), names()) == (before, ["1" if divisor else "first"])
    assert not hasattr(Model.from_db, "__wrapped__")
