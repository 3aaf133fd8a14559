"""Work that version 0.1.0 left half done is migrated, and a worker of this version finishes it.

Each database is loaded once. The tests share it, and each has jobs of its own.
"""

from contextlib import closing
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy as sa

from batch_celery import AlreadyComplete, AlreadyRunning, Batch, SchemaMismatch
from batch_celery.engine import last_runs
from tests.cluster.intervals import EARLY_REMOVAL
from tests.flows.sites import empty_database
from tests.support.cluster import QUICK
from tests.support.waiting import wait_until
from tests.support.workers import Workers
from tests.upgrade import jobs
from tests.upgrade.databases import engines_of, restore

pytestmark = pytest.mark.slow

EVERY_ITEM = list(range(jobs.ITEMS))
GOOD_ITEMS = [number for number in EVERY_ITEM if number not in jobs.BAD_ITEMS]


@dataclass
class Upgraded:
    batch: Batch
    folder: Path
    db: sa.Engine
    step_db: sa.Engine

    def stored(self, job, day=None):
        """The execution that version 0.1.0 launched."""
        return next(each for each in reversed(self.batch.executions(job)) if each.params.get("day") == day)

    def written(self, label, db=None):
        with (db or self.db).connect() as connection:
            return sorted(connection.scalars(sa.select(jobs.written.c.n).filter_by(label=label)))


def ends(execution, status="COMPLETED"):
    __tracebackhide__ = True
    error = execution.wait(30).error
    assert execution.status == status, f"{execution!r}\n{error}\n{error and error.traceback}"
    return execution


@pytest.fixture(scope="module", params=["sqlite", "postgresql", "mysql"])
def upgraded(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("upgrade")
    with (
        empty_database(request, kind, folder) as url,
        empty_database(request, kind, tmp_path_factory.mktemp("step")) as step_url,
        Workers(folder) as workers,
    ):
        restore(kind, url, step_url, folder)
        settings = {"UPGRADE_REPOSITORY": url, "UPGRADE_STEP_DATABASE": step_url}
        with closing(jobs.build(settings, upgraded=True)) as batch, batch.app:
            for use in (batch.executions, batch.jobs["ready"].launch, batch.jobs["skipping"].run):
                with pytest.raises(SchemaMismatch, match=r"revision 0001.*batch migrate"):
                    use()
            assert batch.migrate() == "0001"
            intervals = {name.upper(): value for name, value in (QUICK | EARLY_REMOVAL).items()}
            workers.start("tests.upgrade.jobs", env=settings | intervals, concurrency=2, forked=True)
            yield Upgraded(batch, folder, engines_of(url)["main"], engines_of(step_url)["main"])


def test_a_failed_step_keeps_its_skips_and_goes_on_from_its_last_commit(upgraded):
    failed = upgraded.stored("skipping")
    assert (failed.status, failed.error.type, failed.error.step) == ("FAILED", "ValueError", "load")
    assert failed.error.message == "broken\nWhile handling the item at position 18."
    assert (failed.counts.written, failed.counts.process_skips) == (13, 2)

    execution = ends(upgraded.batch.jobs["skipping"].launch())

    assert upgraded.written("skipping") == GOOD_ITEMS
    assert [(skip.position, skip.item) for skip in execution.skips()] == [(n + 1, str(n)) for n in jobs.BAD_ITEMS]
    step = execution.steps["load"]
    assert (step.counts.read, step.totals.read, step.totals.written) == (15, 30, 27)
    assert step.state == {"sum": Decimal(sum(GOOD_ITEMS))}


def test_a_step_with_an_ended_a_running_and_a_ready_partition_is_finished(upgraded):
    execution = ends(upgraded.stored("partitioned"))

    assert upgraded.written("partitioned") == EVERY_ITEM
    assert execution.job_state == {"sum": sum(EVERY_ITEM)}


def test_a_restart_runs_only_the_rest_of_the_partition_that_failed(upgraded):
    execution = ends(upgraded.stored("failed_partition").restart())

    assert upgraded.written("failed_partition") == EVERY_ITEM
    assert (execution.counts.written, execution.job_state) == (5, {"sum": sum(EVERY_ITEM)})


@pytest.mark.parametrize(("job", "attempt"), [("ready", 1), ("transferable", 2), ("repeating", 2), ("sql", 2)])
def test_a_step_that_was_ready_or_whose_worker_is_gone_writes_each_item_once(upgraded, job, attempt):
    (step,) = ends(upgraded.stored(job)).steps

    assert upgraded.written(job) == EVERY_ITEM
    assert (step.attempt, step.state["sum"]) == (attempt, sum(EVERY_ITEM))


@pytest.mark.parametrize(("job", "status"), [("fixed", "FAILED"), ("stopping", "STOPPED")])
def test_a_step_that_may_not_go_on_ends_at_its_last_commit_and_is_restarted(upgraded, job, status):
    execution = ends(upgraded.stored(job), status)
    assert upgraded.written(job) == EVERY_ITEM[:15]

    ends(execution.restart())

    assert upgraded.written(job) == EVERY_ITEM


def test_a_split_and_its_child_job_are_finished(upgraded):
    execution = ends(upgraded.stored("split"))

    assert upgraded.written("split") == [-3, -2, -1, *EVERY_ITEM]
    assert upgraded.written("child") == EVERY_ITEM
    assert execution.job_state == {"first": -1, "quick": -2, "last": -3}
    assert [child.status for child in upgraded.batch.executions("child")] == ["COMPLETED"]


def test_a_commit_that_only_the_step_database_has_is_counted_and_not_repeated(upgraded):
    execution = ends(upgraded.stored("ahead"))

    assert upgraded.written("ahead", upgraded.step_db) == EVERY_ITEM
    assert (execution.counts.written, execution.steps["load"].state["sum"]) == (jobs.ITEMS, sum(EVERY_ITEM))


def test_a_conclusion_that_only_the_step_database_has_routes_the_flow(upgraded):
    execution = ends(upgraded.stored("concluded"))

    assert (upgraded.written("concluded", upgraded.step_db), upgraded.written("concluded")) == ([0], [1])
    assert execution.steps["post"].exit_code == "POSTED"
    assert execution.job_state == {"posted": date(2020, 3, 2), "after": 1}


def test_a_half_read_file_is_read_on_and_its_unfinished_output_is_published_whole(upgraded):
    execution = ends(upgraded.stored("csv"))

    assert (upgraded.folder / "output.csv").read_text("utf-8") == (upgraded.folder / "input.csv").read_text("utf-8")
    assert (execution.counts.read, list(upgraded.folder.glob(".*.part"))) == (jobs.ITEMS, [])


def test_a_completed_instance_stays_refused(upgraded):
    invoice = upgraded.batch.jobs["invoice"]
    for params in (jobs.INVOICE, jobs.INVOICE | {"comment": "again", "rate": 0.5}):
        with pytest.raises(AlreadyComplete):
            invoice.launch(params)
    with pytest.raises(AlreadyComplete):
        upgraded.batch.jobs["rates"].launch({"day": "other"})

    later = ends(invoice.launch(jobs.INVOICE | {"amount": "19.91"}))

    old = upgraded.batch.executions("invoice")[-1]
    last_run = last_runs.of_instance(upgraded.batch.repository, "invoice", later.record.instance_id)
    assert (last_run.params, last_run.job_state, old.history) == (old.params, old.job_state, [])


def test_a_waiting_pipeline_takes_the_run_that_it_would_have_taken(upgraded):
    run = upgraded.stored("waiting", "waiting")
    assert run.member("report").waiting_for == ["a run of audit to finish; there is none yet"]
    with pytest.raises(AlreadyRunning):
        upgraded.batch.jobs["waiting"].launch({"day": "waiting"})

    upgraded.batch.jobs["audit"].launch({"day": "other"})

    ends(run)
    assert (upgraded.written("audit other"), upgraded.written("report waiting")) == ([0], [0])


@pytest.mark.parametrize(
    ("pipeline", "labels"),
    [
        ("notified", ["prices other"]),
        ("evaluating", ["stock other"]),
        ("timer", ["flaky timer"]),
        ("unopened", ["post unopened"]),
        ("opening", ["post opening"]),
        ("submitting", ["piece submitting 1", "piece submitting 2"]),
    ],
)
def test_a_pipeline_that_had_work_to_do_runs_each_member_once(upgraded, pipeline, labels):
    run = ends(upgraded.stored(pipeline, pipeline))

    labels = [*labels, f"report {pipeline}"]
    assert {label: upgraded.written(label) for label in labels} == {label: [0] for label in labels}
    assert {member.state for member in run.members} == {"FINAL"}
    assert [step.name for step in run.steps] == ["pipeline"]


def test_a_timer_that_is_not_due_goes_on_waiting(upgraded):
    ends(upgraded.stored("timer", "timer"))
    run = upgraded.stored("later_timer", "later_timer")
    assert (run.status, run.member("flaky").runs, upgraded.written("flaky later_timer")) == ("STARTED", 1, [])

    run.stop()

    ends(run, "STOPPED")


@pytest.mark.parametrize(
    ("pipeline", "day", "carry_on"),
    [
        ("failed", "restarted", lambda run: run.restart()),
        ("failed", "rerun", lambda run: run.rerun("post")),
        ("grown", "grown", lambda run: run.restart()),
    ],
    ids=["restart", "rerun", "restart with a new member"],
)
def test_a_failed_pipeline_goes_on_with_the_external_run_that_it_had(upgraded, pipeline, day, carry_on):
    failed = upgraded.stored(pipeline, day)
    assert failed.status == "FAILED"

    run = ends(carry_on(failed))

    expected = {"intake": GOOD_ITEMS, "post": [0], "report": [0], "mail": [0] if pipeline == "grown" else []}
    assert {job: upgraded.written(f"{job} {day}") for job in expected} == expected
    assert run.member("post").dependencies[1].execution_id == upgraded.stored("rates", "other").id


def test_the_worker_that_is_gone_is_removed(upgraded):
    wait_until(lambda: len(upgraded.batch.nodes()) == 1, what="the old node to be removed")
