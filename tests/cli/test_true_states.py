"""`show`, `list` and `nodes` say what Flower's pages say."""

from dataclasses import dataclass

from batch_celery import Flow, Partitioned, Tasklet
from batch_celery.pipelines import Member, Pipeline
from tests.flower.app import explode, load, prepare
from tests.flower.test_pages import change, lose_an_attempt, plan


def test_a_restarted_failure_says_so_and_lists_its_skips_and_takeovers(cli, sqlite_batch):
    @dataclass
    class Params:
        table: str
        encoding: str = "utf-8"

    job = sqlite_batch.job("nightly", Flow(load, Partitioned(explode, plan("abc"))), params=Params)
    first, second = job.run({"table": "sales"}), job.run({"table": "sales"})
    change(sqlite_batch, lose_an_attempt(first.steps["explode"].partitions[2].id))
    shown = cli("show", first.id).out
    assert f"Restarted:  now execution {second.id}, FAILED" in shown and "To go on from here" not in shown
    assert "partition 'c', lost its owner at" in shown and "took over" in shown
    assert "The errors of all 3 failed partitions" in shown
    listed = cli("list").out
    assert "1 skipped" in listed and "restarted as" in listed and "table=sales" in listed and "utf-8" not in listed
    assert [each["restarted_as"] for each in cli("list", "--json").json] == [
        None,
        {"id": second.id, "status": "FAILED"},
    ]


def test_a_stop_says_what_it_waits_for_and_that_it_came_too_late(cli, sqlite_batch):
    def long(ctx):
        sqlite_batch.execution(1).stop(by="ops")
        seen.append(cli("show", 1).out)

    seen = []
    sqlite_batch.job("nightly", Tasklet("long", long)).run()
    assert "The stop waits for step 'long'" in seen[0]
    assert "came too late" in cli("show", 1).out


def test_a_member_names_its_pipeline(cli, sqlite_batch):
    night = Pipeline(sqlite_batch, "night", [Member(sqlite_batch.job("report", prepare))]).run()
    assert f"report of night, execution {night.id}" in cli("show", night.member("report").execution_id).out
