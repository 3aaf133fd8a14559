"""The JSON that the runtime stores. A change to any text here needs a new version, and a way to load the old one."""

import json
from dataclasses import fields
from datetime import date

import pytest
import sqlalchemy as sa

from batch_celery import REPEAT, Flow, JobStep, Tasklet
from batch_celery.engine.commits import Commit
from batch_celery.errors import SchemaMismatch
from batch_celery.model import codec
from batch_celery.model.params import CheckedParams
from batch_celery.model.partitions import PlannedPartition
from batch_celery.model.results import COMPLETED, Counts, SkippedItem
from batch_celery.runtime import checkpoint, stored_commits
from batch_celery.runtime.checkpoint import Checkpoint
from batch_celery.runtime.conclusions import End, OpenFlow, OpenJob, OpenPartitions
from batch_celery.runtime.stored_commits import StepCommit

FULL_CHECKPOINT = (
    '{"v":1,"state":{"day":{"$type":"date","value":"2026-01-02"}},"job_state":{"set":[1],"removed":[]},"sequence":2,'
    '"announced":3,"settings":[["SET x",null]],"extensions":{"e":1},"calls":4,"waited_with_key":true,'
    '"planned":true,"child_params":{},'
    '"reader":[5],"writer":0,"consumed":6,"size":7,"has_skipped":true,"has_written":true,"files":{"/in":"a/"},'
    '"outputs":{"/out":"b/"},"total":13,"waited":1.5,"longest_wait":2.5,'
    '"skipped_items":["c"],"skipped_in":8,"first_written":["d"],"first_length":9,'
    '"pinned":true,"open_calls":["w1"],"keyed":true,"singly":true,"checks_deferred":true,"alone_until":10,'
    '"conflicts":11,"repeat":{"until":12},"retried":{"7 write":1},"retried_in":14,"disjoint_keys":[["id"]]}'
)
WORK = Commit("{}", Counts(read=2, write_skips=1), [SkippedItem("s", None, "write", 2, "E", "bad", "7")], 0.5)
STORED_WORK = {
    "checkpoint": "{}",
    "counts": {"v": 1, "read": 2, "write_skips": 1},
    "skipped": [
        {"v": 1, "step": "s", "partition": None, "phase": "write", "position": 2, "error_type": "E", "error": "bad"}
        | {"item": "7"}
    ],
    "progress": 0.5,
}
PLAN = [PlannedPartition("p", "{}", True)]


def nothing(ctx):
    pass


def execute(url, statement, **values):
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        result = connection.execute(sa.text(statement), values)
        return result.scalars().all() if result.returns_rows else None


def failing_on_second_call(calls, **options):
    def count(ctx):
        calls.append(ctx.state.get("number", 0))
        ctx.state["number"] = calls[-1] + 1
        if len(calls) == 2:
            raise OSError
        return REPEAT if len(calls) == 1 else None

    return Tasklet("count", count, **options)


def test_every_field_of_a_checkpoint_has_its_key():
    loaded = Checkpoint.load(FULL_CHECKPOINT)

    assert loaded.dump() == FULL_CHECKPOINT
    assert all(getattr(loaded, each.name) != getattr(Checkpoint(), each.name) for each in fields(Checkpoint))
    assert (loaded.state, loaded.before_step_unit, loaded.item_by_item) == ({"day": date(2026, 1, 2)}, 3, True)


def test_a_checkpoint_loads_without_a_version_and_with_a_later_releases_key():
    assert Checkpoint.load('{"consumed":3,"keyed":true}') == Checkpoint(consumed=3, has_position_keys=True)
    assert Checkpoint.load('{"v":1,"calls":1,"new":[]}') == Checkpoint(calls=1)


@pytest.mark.parametrize(
    ("text", "problem"),
    [('{"v":2}', "format version 2"), ('{"state":{"x":{"$type":"money","value":1}}}', "the tag 'money'")],
)
def test_a_checkpoint_of_a_later_release_fails_the_step_and_is_kept(sqlite_batch, sqlite_url, text, problem):
    calls = []
    job = sqlite_batch.job("job", failing_on_second_call(calls))
    job.run()
    assert execute(sqlite_url, "SELECT checkpoint FROM batch_unit") == [
        '{"v":1,"state":{"number":1},"sequence":1,"calls":1}'
    ]
    execute(sqlite_url, "UPDATE batch_unit SET checkpoint = :text", text=text)

    error = job.run().error

    assert (error.type, calls) == ("SchemaMismatch", [0, 1])
    assert problem in error.message and "or a later one" in error.message
    assert execute(sqlite_url, "SELECT checkpoint FROM batch_unit") == [text, text]


def test_a_users_dict_may_have_the_key_that_tags_values():
    text = '{"$type":"dict","value":[["$type","money"]]}'

    assert (codec.dumps({"$type": "money"}), codec.loads(text)) == (text, {"$type": "money"})


def test_a_job_step_stores_the_parameters_of_its_child(sqlite_batch, sqlite_url):
    child = sqlite_batch.job("child", Tasklet("inner", nothing))
    sqlite_batch.job("job", Flow(JobStep("outer", child, {"n": 1}))).run()

    (text,) = execute(sqlite_url, "SELECT checkpoint FROM batch_unit WHERE step_name = 'outer'")

    assert json.loads(text)["child_params"] == {"v": 1, "values": {"n": 1}, "identifying": {"n": 1}}
    assert checkpoint.load_child_params({"values": {"n": 1}, "identifying": {}}) == CheckedParams({"n": 1}, {}, [])


@pytest.mark.parametrize(
    ("conclusion", "then"),
    [
        (None, None),
        (
            End(COMPLETED),
            ["End", {"outcome": {"v": 1, "status": "COMPLETED", "exit_code": "COMPLETED", "error": None}}],
        ),
        (
            OpenPartitions("chunk", PLAN, [], ordered=True),
            ["OpenPartitions", {"kind": "chunk", "plan": [["p", "{}", True, None, None]], "ordered": True}],
        ),
        (OpenFlow(), ["OpenFlow", {}]),
        (OpenJob("{}"), ["OpenJob", {"params": "{}"}]),
    ],
)
def test_the_commit_in_a_step_database(conclusion, then):
    stored = {"v": 1, "work": STORED_WORK, "then": then}

    assert json.loads(json.dumps(stored_commits.dump(StepCommit(WORK, conclusion)))) == stored
    assert stored_commits.load(stored) == (WORK, conclusion)


@pytest.mark.parametrize(
    ("then", "conclusion"),
    [
        (
            ["End", {"outcome": {"status": "COMPLETED", "exit_code": "COMPLETED", "error": None}, "began": True}],
            End(COMPLETED),
        ),
        (
            ["OpenPartitions", {"kind": "chunk", "plan": [["p", "{}", True, None, None]], "node_ids": ["gone"]}],
            OpenPartitions("chunk", PLAN, []),
        ),
    ],
)
def test_a_commit_that_the_first_release_stored_loads(then, conclusion):
    work = json.loads(
        '{"checkpoint":"{}","counts":{"read":2,"written":0,"filtered":0,"read_skips":0,"process_skips":0,'
        '"write_skips":1,"retries":0,"commits":0},"skipped":[{"step":"s","partition":null,"phase":"write","position":2,'
        '"error_type":"E","error":"bad","item":"7","source":null,"line":null,"record":null,"header":null}],'
        '"progress":0.5,"total_skip_limit":5}'
    )

    assert stored_commits.load({"work": work, "then": then}) == (WORK, conclusion)


def test_a_commit_of_a_later_version_is_refused():
    with pytest.raises(SchemaMismatch, match="commit in batch_checkpoint has the format version 2"):
        stored_commits.load({"v": 2})


def test_an_unknown_conclusion_fails_the_step_and_is_kept(sqlite_batch, tmp_path):
    calls, data = [], f"sqlite:///{tmp_path}/data"
    job = sqlite_batch.job("job", failing_on_second_call(calls, database=data))
    job.run()
    text = json.dumps({"v": 1, "work": STORED_WORK | {"checkpoint": '{"sequence":2}'}, "then": ["Wait", {}]})
    execute(data, "UPDATE batch_checkpoint SET last_commit = :text", text=text)

    error = job.run().error

    assert (error.type, calls) == ("SchemaMismatch", [0, 1])
    assert "the tag 'Wait'" in error.message and "End, OpenPartitions, OpenFlow, OpenJob" in error.message
    assert execute(data, "SELECT last_commit FROM batch_checkpoint") == [text]
