"""Size limits, awkward error text, and passwords."""

import logging
import traceback

import pytest
import sqlalchemy as sa

from batch_celery import REPEAT, BatchError, Chunk, Partitioned, Skip, Tasklet
from batch_celery.model import limits
from tests.conftest import open_batch
from tests.support.servers import Port

AWKWARD = "\0 \ud800 💶 %s %(x)s {0} '; --"


def everything_stored(db):
    tables = sa.MetaData()
    with db.connect() as connection:
        tables.reflect(connection)
        return repr([connection.execute(table.select()).all() for table in tables.tables.values()])


def test_any_error_text_is_stored_and_keeps_its_root_cause(batch, caplog):
    failures = [AWKWARD + "é💶" * 1_000_000]

    def step(ctx):
        if failures:
            try:
                raise KeyError("the root")
            except KeyError as error:
                raise ValueError(failures.pop()) from error

    job = batch.job("job", Tasklet("step", step))
    error = batch.execution(job.run().id).error

    assert (error.type, error.root_cause) == ("ValueError", "KeyError: 'the root'")
    assert error.message.startswith(r"\x00 \ud800 💶 %s %(x)s {0} '; --") and "characters cut" in error.message
    assert "the root" in error.traceback and len(error.traceback) < 2 * limits.TRACEBACK_CHARACTERS
    assert len(caplog.text.encode()) < 2 * limits.TRACEBACK_CHARACTERS
    assert job.run().status == "COMPLETED"


def test_awkward_text_survives_in_skips_state_and_parameters(batch):
    def process(item):
        raise ValueError(item)

    def write(items, ctx):
        pass

    def read(ctx):
        ctx.state["text"] = ctx.job_state["text"] = ctx.params["text"]
        return [AWKWARD * 100_000]

    step = Chunk("step", reader=read, processor=process, writer=write, resume="count", skip=Skip(ValueError, limit=1))
    execution = batch.job("job", step).run({"text": AWKWARD})

    assert execution.status == "COMPLETED", execution.error
    assert execution.params["text"] == execution.job_state["text"] == execution.steps["step"].state["text"] == AWKWARD
    assert next(execution.skips()).error.startswith(r"\x00 \ud800 💶")


def test_an_error_that_cannot_be_printed_is_stored_too(sqlite_batch):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    def step(ctx):
        raise Unprintable

    assert sqlite_batch.job("job", Tasklet("step", step)).run().error.type == "Unprintable"


def test_parameters_are_accepted_up_to_their_limit_and_refused_past_it(batch):
    job = batch.job("job", Tasklet("step", lambda ctx: None))

    with pytest.raises(BatchError, match=r"limit is 1,000,000.*'blob'"):
        job.launch({"day": 1, "blob": "x" * limits.PARAMS_BYTES})
    assert batch.executions() == []
    assert job.run({"blob": "x" * (limits.PARAMS_BYTES - 100)}).status == "COMPLETED"


@pytest.mark.parametrize("which", ["state", "job_state"])
def test_growing_state_fails_at_the_limit_by_name_and_the_last_checkpoint_stays_usable(batch, which):
    mended = []

    def step(ctx):
        values = getattr(ctx, which)
        if mended:
            mended.append(len(values.pop("seen")))
            return None
        values["seen"] = values.get("seen", "") + "x" * 1_300_000
        return REPEAT

    job = batch.job("job", Tasklet("step", step))
    error = job.run().error

    assert error.type == "NotStorable" and "limit is 4,000,000" in error.message and "'seen'" in error.message
    mended.append(True)
    assert job.run().status == "COMPLETED"
    assert mended == [True, 3_900_000]


@pytest.mark.parametrize(
    ("plan", "complaint"),
    [
        (lambda: {"small": {}, "big": {"ids": "x" * limits.PARTITION_BYTES}}, "partition 'big' takes"),
        (lambda: dict.fromkeys(range(limits.PLAN_PARTITIONS + 1)), "limit is 1,000,000"),
        (lambda: dict.fromkeys(map(str, range(120)), {"ids": "x" * 900_000}), "more than 100,000,000 bytes"),  # noqa: RUF024
    ],
)
def test_a_plan_past_a_limit_is_refused_whole_and_made_again_on_restart(sqlite_batch, plan, complaint):
    plans, ran = [{"only": {}}, plan()], []
    step = Partitioned(Tasklet("step", lambda ctx: ran.append(ctx.partition_name)), lambda ctx, size: plans.pop())
    job = sqlite_batch.job("job", step)

    failed = job.run()

    assert complaint in failed.error.message
    assert (failed.steps["step"].partitions, ran) == ([], [])
    assert (job.run().status, ran) == ("COMPLETED", ["only"])


@pytest.mark.parametrize(
    "url",
    [
        "postgresql+psycopg://shop:hunter2@127.0.0.1:{port}/shop",
        "postgresql://shop@127.0.0.1:{port}/shop?password=hunter2",
        "postgresql://shop:p@hunter2@127.0.0.1:{port}/shop",
        "postgresql://shop:p%40ss%20hunter2@127.0.0.1:{port}/shop",
        "postgresql://shop:p/hunter2#?@127.0.0.1:{port}/shop",
        "postgresql://shop:hunter2@127.0.0.1:port/shop",
        "postgresql://shop:hunter2@127.0.0.1:{port}/shop?nonsense=1",
        "postgres://shop:hunter2@127.0.0.1:{port}/shop",
        "mysql+pymysql://shop:hunter2@127.0.0.1:{port}/shop",
        "mysql+pymysql://shop:hunter2@127.0.0.1:{port}/shop?nonsense=1",
        "host=127.0.0.1 port={port} password=hunter2",
    ],
)
def test_a_url_that_does_not_work_gives_a_clear_error_without_its_password(sqlite_batch, caplog, url):
    caplog.set_level(logging.DEBUG)
    with Port() as port, open_batch(url.format(port=port)) as batch:
        with pytest.raises(BatchError, match="batch_database_url") as caught:
            batch.job("job", Tasklet("step", print)).launch()
        error = sqlite_batch.job("job", Tasklet("step", print, database=url.format(port=port))).run().error

    assert "database= of step 'step'" in error.message
    assert "hunter2" not in "".join([*traceback.format_exception(caught.value), repr(error), caplog.text])


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_no_password_is_stored(db, database_url, postgres):
    def step(ctx):
        raise ConnectionError("could not reach amqp://guest:hunter2@broker/")

    other = postgres.create_database().replace("postgres@", "postgres:hunter2@")
    with open_batch(database_url.replace("postgres@", "postgres:hunter2@")) as batch:
        execution = batch.job("job", Tasklet("step", step, database=other)).run()

        assert "amqp://guest:***@broker/" in execution.error.message
        assert "hunter2" not in everything_stored(db) + repr(batch.settings)
