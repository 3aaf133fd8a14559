"""A pipeline as an execution: running in process, failing, restarting, stopping, abandoning and purging."""

import threading
from dataclasses import dataclass
from datetime import date
from typing import Annotated

import pytest
import sqlalchemy as sa

from batch_celery import AlreadyComplete, AlreadyRunning, JobStep, NotIdentifying, Tasklet
from batch_celery.pipelines import After, External, Member, Pipeline, PipelineExecution, Rerun
from tests.conftest import open_batch
from tests.support.waiting import wait_until


@dataclass
class Day:
    day: date
    note: Annotated[str, NotIdentifying] = ""


MONDAY, TUESDAY = {"day": "2026-03-02"}, {"day": "2026-03-03"}


def logging_job(batch, name, log, failures=0, **options):
    def work(ctx):
        log.append(name)
        if log.count(name) <= failures:
            raise RuntimeError("not yet")

    return batch.job(name, Tasklet("work", work), **options)


def test_run_goes_as_far_as_it_can_and_the_same_call_restarts_only_what_failed(batch):
    log = []
    a, b, c = logging_job(batch, "A", log, failures=1), logging_job(batch, "B", log), logging_job(batch, "C", log)
    pipeline = Pipeline(batch, "P", [a, b, Member(c, after=[a, b])])
    first = pipeline.run(MONDAY)
    assert (first.status, log, first.member().exit_state) == ("FAILED", ["A", "B"], "FAILED")
    assert first.error.message.startswith("A (execution 2) waits for a rerun, having ended FAILED.")
    assert first.error.root_cause == "A: RuntimeError: not yet"
    second = pipeline.run(MONDAY)
    assert (second.status, second.exit_code, log) == ("COMPLETED", "COMPLETED", ["A", "B", "A", "C"])
    with pytest.raises(AlreadyComplete):
        pipeline.run(MONDAY)
    assert pipeline.run(MONDAY, new=True).status == "COMPLETED"
    assert log[4:] == ["A", "B", "C"]


def test_with_no_profile_exit_codes_are_final_and_skipped_is_unreachable(night):
    a, b, c = night.jobs("ABC")
    run = night.start(a, Member(b, after=After(a, states="COMPLETED")), Member(c, after=a), profile=None)
    night.end(run, "A", "WARNING")
    night.end(run, "C", "COMPLETED")
    assert night.states(run) == {"A": "WARNING", "B": "SKIPPED", "C": "COMPLETED"}
    assert (run.status, run.exit_code) == ("COMPLETED", "WARNING")


def test_run_waits_for_the_delay_of_a_rerun_and_for_an_external_run(sqlite_batch, caplog):
    batch, log = sqlite_batch, []
    a, b, x = logging_job(batch, "A", log, failures=1), logging_job(batch, "B", log), logging_job(batch, "X", log)
    pipeline = Pipeline(
        batch, "P", [Member(a, triggers=[Rerun(limit=1, delay=0.3)]), Member(b, after=[a, External(x)])]
    )
    thread = threading.Thread(target=pipeline.run)
    thread.start()
    try:
        [run] = wait_until(lambda: batch.executions("P"))
        wait_until(lambda: run.obstacles == ["B waits for a run of X to finish; there is none yet."])
        wait_until(lambda: "Pipeline 'P' is waiting. B waits for a run of X to finish" in caplog.text)
    finally:
        x.run()
        thread.join()
    assert (run.status, log) == ("COMPLETED", ["A", "A", "X", "B"])
    second, first = batch.executions("A")
    assert (second.created_at - first.ended_at).total_seconds() >= 0.3


def test_a_pipeline_can_be_a_step_of_a_job(sqlite_batch):
    batch, log = sqlite_batch, []
    a, b = logging_job(batch, "A", log), logging_job(batch, "B", log, failures=1)
    outer = batch.job("outer", JobStep("inner", Pipeline(batch, "P", [a, Member(b, after=a)])))
    assert [outer.run().status, outer.run().status, log] == ["FAILED", "COMPLETED", ["A", "B", "B"]]


def test_stop_stops_the_running_members_without_a_worker_and_a_restart_goes_on(any_night):
    night = any_night
    a, b, c = night.jobs("ABC")
    run = night.start(a, Member(b, after=a, triggers=[Rerun(limit=3)]), Member(c, after=b))
    night.end(run, "A")
    with pytest.raises(AlreadyRunning):
        run.restart()
    assert run.stop().status == night.batch.execution(run.member("B").execution_id).status == "STOPPED"
    assert run.member("B").waiting_for == ["a rerun, having ended FAILURE"]
    run = run.restart()
    night.end(run, "B")
    night.end(run, "C")
    assert (run.status, night.ran) == ("COMPLETED", ["A", "B", "C"])


def test_a_stopping_pipeline_waits_for_its_running_job_and_starts_no_other(any_night):
    night = any_night
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a))
    seen = []
    night.end(run, "A", action=lambda ctx: seen.append(run.stop().status))
    assert (seen, run.status, night.states(run)) == (["STOPPING"], "STOPPED", {"A": "SUCCESS", "B": "WAITING"})
    assert night.running(run.restart()) == {"B"}


def test_a_member_that_is_restarted_by_hand_carries_its_failed_pipeline_on(any_night):
    night = any_night
    a, b, c = night.jobs("ABC")
    run = night.start(a, b, Member(c, after=a))
    night.end(run, "A", "FAILURE")
    night.end(run, "B", "FAILURE")
    assert run.status == "FAILED"
    by_hand = a.launch()
    latest = night.latest(run)
    assert (latest.status, latest.member("A").execution_id) == ("STARTED", by_hand.id)
    night.end(latest, "A")
    assert night.states(latest) == {"A": "SUCCESS", "B": "FINISHED", "C": "RUNNING"}


def test_an_external_run_does_not_wake_a_failed_pipeline(night):
    a, b, x = night.jobs("ABX")
    run = night.start(a, Member(b, after=[a, External(x)]))
    night.end(run, "A", "FAILURE")
    night.alone(x)
    assert (night.latest(run), run.status) == (run, "FAILED")


def test_a_stopped_pipeline_stays_stopped_when_a_member_is_restarted_by_hand(night):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a)).stop()
    night.alone(a, code="SUCCESS")
    assert (night.latest(run).status, night.states(run)) == ("STOPPED", {"A": "SUCCESS", "B": "WAITING"})
    assert (night.states(run.restart()), night.ran) == ({"A": "SUCCESS", "B": "RUNNING"}, ["A"])


@pytest.mark.parametrize("before", [None, "SUCCESS", "FAILURE"], ids=["running", "completed", "failed"])
def test_a_member_takes_over_the_instance_that_was_launched_by_hand(any_night, before):
    night = any_night
    a, b = night.job("A", params=Day), night.job("B")
    night.alone(a, MONDAY, before)
    run = night.start(a, Member(b, after=a), params=MONDAY)
    if before != "SUCCESS":
        night.end(run, "A")
    assert night.running(run) == {"B"}
    assert len({each.record.instance_id for each in night.batch.executions("A")}) == 1


def test_a_job_that_cannot_tell_two_nights_apart_is_an_error_and_never_passed_over(night):
    a = night.job("A", params=Day)
    plain, fresh, shared = (
        night.pipeline(name, Member(a, params={"day": day}, **option))
        for name, day, option in (
            ("P", "2026-01-01", {}),
            ("N", "2026-01-02", {"new": True}),
            ("S", "2026-01-03", {"shared": True}),
        )
    )
    for pipeline in (plain, fresh, shared):
        night.end(night.launch(pipeline, MONDAY), "A")
    second = [night.launch(pipeline, TUESDAY) for pipeline in (plain, fresh, shared)]
    assert [night.states(run)["A"] for run in second] == ["ERROR", "RUNNING", "SUCCESS"]
    assert "same identifying parameters" in second[0].member("A").error


def test_a_job_without_parameters_runs_every_night(night):
    @dataclass
    class Nothing:
        pass

    pipeline = night.pipeline("P", night.job("A", params=Nothing))
    for day in (MONDAY, TUESDAY):
        night.end(night.launch(pipeline, day), "A")
    assert night.ran == ["A", "A"]


def test_a_restart_passes_changed_parameters_down(night):
    a, seen = night.job("A", params=Day), []
    run = night.launch(Pipeline(night.batch, "P", [a], params=Day), MONDAY)
    night.end(run, "A", "FAILURE")
    night.end(run.restart({"note": "second try"}), "A", action=lambda ctx: seen.append(dict(ctx.params)))
    assert seen == [{"day": date(2026, 3, 2), "note": "second try"}]


def test_a_day_that_was_typed_matches_one_that_is_a_date(night):
    a, b = night.job("A", params=Day), night.job("B")
    night.alone(a, MONDAY)
    assert night.running(night.start(Member(b, after=External(a, same="day")), params=MONDAY)) == {"B"}


def test_a_restart_uses_a_mended_condition(sqlite_url):
    def attempt(condition):
        with open_batch(sqlite_url) as batch:
            a, b = (logging_job(batch, name, []) for name in "AB")
            return Pipeline(batch, "P", [a, Member(b, after=After(a, when=condition))]).run().status

    assert attempt(lambda run, params: run.job_state["typo"]) == "FAILED"
    assert attempt(lambda run, params: None) == "FAILED"
    assert attempt(lambda run, params: True) == "COMPLETED"


def test_a_process_without_the_code_reads_the_members(night, sqlite_url):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a))
    with open_batch(sqlite_url) as other:
        assert PipelineExecution.of(other.execution(run.id)).members == run.members
        assert PipelineExecution.of(other.execution(run.member("A").execution_id)) is None


def test_abandoning_a_member_cancels_it_and_abandoning_a_pipeline_frees_those_that_wait_for_it(night):
    a, b, c, x = night.jobs("ABCX")
    night.alone(b, {"n": 0})
    run = night.start(a, Member(b, after=a), c, params={"n": 1})
    waiting = night.start(Member(x, after=External(b)), name="W")
    night.end(run, "A", "FAILURE")
    night.batch.execution(run.member("A").execution_id).abandon()
    night.end(run, "C")
    assert (night.states(run), night.running(waiting)) == ({"A": "CANCELLED", "B": "BLOCKED", "C": "SUCCESS"}, set())
    run.abandon()
    assert night.running(waiting) == {"X"}


def test_purge_keeps_whatever_a_pipeline_depends_on_until_it_is_over(any_night, db):
    night = any_night
    a, b, x = night.jobs("ABX")
    unwanted, wanted = night.alone(x, TUESDAY), night.alone(x, MONDAY)
    run = night.start(a, Member(b, after=[a, External(x, same="day")]), params=MONDAY)
    assert night.batch.purge(0) == 1
    night.end(run, "A")
    assert night.batch.purge(0) == 0
    kept = night.batch.executions()
    assert wanted in kept
    assert unwanted not in kept
    night.end(run, "B")
    wait_until(lambda: night.batch.purge(0) is not None and not night.batch.executions())
    with db.connect() as connection:
        for table in ("member", "dependency", "watch", "notice", "unit"):
            assert connection.scalar(sa.text(f"SELECT count(*) FROM batch_{table}")) == 0, table


def test_an_external_dependency_can_be_on_a_whole_pipeline(night):
    a, b = night.jobs("AB")
    inner = night.pipeline("Inner", a)
    run = night.start(b, after=External(inner, same="day"), params=MONDAY)
    night.end(night.launch(inner, TUESDAY), "A")
    assert night.running(run) == set()
    night.end(night.start(inner, name="Outer", params=MONDAY), "A")
    assert night.running(run) == {"B"}
