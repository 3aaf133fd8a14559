import logging
import subprocess
import sys
import traceback
from dataclasses import dataclass

import pytest
import sqlalchemy as sa
from sqlalchemy.exc import OperationalError

from batch_celery import Partitioned, Tasklet
from batch_celery.model.results import causes
from tests.monitoring.journal import PASSWORD

URL = f"postgresql://app:{PASSWORD}@db/one"


def test_the_records_of_ctx_log_name_the_execution_and_keep_their_own_extras(sqlite_batch, caplog):
    step = Tasklet("part", lambda ctx: ctx.log.warning("%d rows", 3, extra={"table": "orders"}))

    execution = sqlite_batch.job("job", Partitioned(step, lambda ctx, _: {URL: {}})).run()

    (record,) = caplog.records
    names = (record.batch_job_name, record.batch_step_name, record.batch_partition_name)
    assert names == ("job", "part", "postgresql://app:***@db/one")
    assert (record.batch_execution_id, record.table, record.filename) == (execution.id, "orders", "test_logs.py")


@dataclass(frozen=True)
class Frozen(Exception):
    url: str


class Final(Exception):
    def __init_subclass__(cls):
        raise TypeError("final")


def noted():
    error = ValueError("bad")
    error.add_note(URL)
    return error


@pytest.mark.parametrize(
    ("error", "name"),
    [
        (FileNotFoundError(2, "No such file", URL), "FileNotFoundError"),
        (UnicodeEncodeError("ascii", URL, 0, 1, "bad"), "UnicodeEncodeError"),
        (OperationalError("SELECT 1", {}, OSError(URL)), "OperationalError"),
        (ExceptionGroup("several", [ValueError("fine"), KeyError(URL)]), "ExceptionGroup"),
        (noted(), "ValueError"),
        (Frozen(URL), "Frozen"),
        (Final(URL), "StepFailed"),
    ],
)
def test_the_exception_that_is_logged_keeps_its_class_and_loses_its_password(sqlite_batch, caplog, error, name):
    def work(ctx):
        raise error

    assert sqlite_batch.job("job", Tasklet("work", work)).run().error.type == type(error).__name__

    (record,) = caplog.records
    logged = record.exc_info[1]
    assert (record.levelname, type(logged).__name__) == ("ERROR", name)
    assert isinstance(logged, type(error)) or name == "StepFailed"
    text = "".join([repr(logged), *traceback.format_exception(logged), caplog.text])
    assert "in work" in text and PASSWORD not in text


def test_an_app_that_does_not_trace_imports_nothing_of_opentelemetry_or_sentry(tmp_path):
    program = """
import sys, celery, batch_celery
batch = batch_celery.Batch(celery.Celery(broker="batch://"))
assert batch.job("job", batch_celery.Tasklet("work", lambda ctx: None)).run().status == "COMPLETED"
assert not [name for name in sys.modules if name.startswith(("opentelemetry", "sentry_sdk"))]
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_the_frames_of_a_driver_lose_their_variables(sqlite_batch, caplog, postgres_url):
    """Sentry sends them, and those of a failed connection hold the password."""
    url = sa.make_url(postgres_url).set(password=PASSWORD, database="missing")

    def work(ctx):
        rows = 3  # noqa: F841
        sa.create_engine(url).connect()

    assert sqlite_batch.job("job", Tasklet("work", work)).run().error.type == "OperationalError"

    links = causes(caplog.records[0].exc_info[1])
    variables = [frame.f_locals for link in links for frame, _ in traceback.walk_tb(link.__traceback__)]
    assert PASSWORD not in repr(variables)
    assert 3 in [each.get("rows") for each in variables]


def test_any_exception_that_the_library_logs_loses_its_password(caplog):
    logging.getLogger("batch_celery").error("It failed.", exc_info=OSError(URL))

    assert str(caplog.records[0].exc_info[1]) == "postgresql://app:***@db/one"
