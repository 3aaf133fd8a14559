"""The stored JSON is pinned here. If one of these fails, stored jobs are at risk: raise the format's version."""

import json

import pytest

from batch_celery import Tasklet
from batch_celery.engine.units import get_unit
from batch_celery.errors import SchemaMismatch
from batch_celery.model.results import Failure, Outcome
from batch_celery.model.status import Status
from batch_celery.repository.schema import executions, nodes, units

FAILURE = Failure("ValueError", "bad", None, "trace", "load", "eu", lost=True)
FAILURE_KEYS = (
    '"type":"ValueError","message":"bad","root_cause":null,"traceback":"trace","step":"load","partition":"eu",'
    '"lost":true'
)
# The column, a value, its text, and the text that 0.1.0 stored for it.
FORMATS = {
    "failure": (units.c.error, FAILURE, f'{{"v":1,{FAILURE_KEYS}}}', f"{{{FAILURE_KEYS}}}"),
    "outcome": (
        units.c.verdict,
        Outcome(Status.FAILED, "BAD", FAILURE),
        f'{{"v":1,"status":"FAILED","exit_code":"BAD","error":{{"v":1,{FAILURE_KEYS}}}}}',
        f'{{"status":"FAILED","exit_code":"BAD","error":{{{FAILURE_KEYS}}}}}',
    ),
    "writers": (executions.c.job_state_writers, {"v": ["load"]}, '{"v":2,"writers":{"v":["load"]}}', '{"v":["load"]}'),
    "jobs": (nodes.c.jobs, {"v": ["a chunk step"]}, '{"v":2,"jobs":{"v":["a chunk step"]}}', '{"v":["a chunk step"]}'),
    "no jobs": (nodes.c.jobs, {}, '{"v":2,"jobs":{}}', "[]"),
}


@pytest.mark.parametrize(("column", "value", "text", "earlier_text"), FORMATS.values(), ids=FORMATS)
def test_a_format_keeps_its_text_and_opens_the_earlier_one(column, value, text, earlier_text):
    assert column.type.process_bind_param(value, None) == text
    assert column.type.process_result_value(text, None) == value
    assert column.type.process_result_value(earlier_text, None) == value


@pytest.mark.parametrize(
    "column", [units.c.error, units.c.verdict, executions.c.job_state_writers, executions.c.position, nodes.c.jobs]
)
def test_a_later_version_is_refused(column):
    with pytest.raises(SchemaMismatch, match=r"format version 9.*Run the version of batch-celery that stored it"):
        column.type.process_result_value('{"v":9}', None)


def test_an_added_key_is_ignored():
    assert units.c.error.type.process_result_value(f'{{{FAILURE_KEYS},"hint":"later"}}', None) == FAILURE


@pytest.fixture
def ran(batch, db):
    """A job whose one step has failed, and its execution."""
    job = batch.job("nightly", Tasklet("load", lambda ctx: 1 / 0))
    return job, job.run()


def test_the_position_keeps_its_text(ran, db):
    with db.connect() as connection:
        position = json.loads(connection.exec_driver_sql("SELECT position FROM batch_execution").scalar_one())

    assert position == {
        "v": 1,
        "run": 1,
        "steps": {"load": '{"status":"FAILED","exit_code":"FAILED","order":1}'},
        "halted": {},
        "passed": [],
        "lanes": {},
        "lane_count": 1,
        "endings": {},
        "worked": True,
        "reached": 1,
        "questions": 0,
    }


def test_an_unknown_status_is_a_clear_error(ran, batch, db):
    job, execution = ran
    with db.begin() as connection:
        connection.exec_driver_sql("UPDATE batch_execution SET status = 'PAUSED'")

    for act in (job.run, lambda: batch.execution(execution.id).status):
        with pytest.raises(SchemaMismatch, match="stored status has the tag 'PAUSED'"):
            act()


def test_an_unknown_stage_is_a_clear_error(ran, db):
    with db.begin() as connection:
        connection.exec_driver_sql("UPDATE batch_unit SET stage = 'undo'")
        unit = get_unit(connection, 1)

    with pytest.raises(SchemaMismatch, match="stage has the tag 'undo'"):
        unit.check_stage()
