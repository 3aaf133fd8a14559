"""Dynamic submits, triggers and operators, beyond the scenarios."""

from datetime import UTC, datetime, timedelta

import pytest

from batch_celery import InvalidAction, InvalidParameters, NotFound
from batch_celery.pipelines import After, Member, Profile, Rerun, State, Submit, submit
from tests.support.waiting import wait_until


def test_a_submission_commits_with_its_step_and_a_repeat_adds_nothing(any_night):
    night = any_night
    g, k, b = night.jobs("GKB")
    run = night.start(Member(g, submits=[k]), Member(b, after=g), params={"day": 1})

    def fan_out(ctx):
        for part in (1, 2, 1):
            submit(k, {"part": part})

    night.end(run, "G", "FAILURE", fan_out)
    assert night.states(run) == {"G": "FINISHED", "B": "WAITING"}
    run = run.restart()
    night.end(run, "G", action=fan_out)
    assert night.running(run) == {"G/K[part=1]", "G/K[part=2]"}
    assert run.member("G/K[part=2]").params == {"day": 1, "part": 2}
    with pytest.raises(NotFound, match="2 members are named 'K'"):
        run.member("K")
    night.end(run, "G/K[part=1]")
    night.end(run, "G/K[part=2]")
    assert night.running(run) == {"B"}


def test_only_a_declared_child_can_be_submitted_and_only_in_a_pipeline(night):
    g, k, other = night.jobs("GKO")
    run = night.start(Member(g, submits=[k]), params={"n": 1})
    night.end(run, "G", action=lambda ctx: submit(other))
    assert "may submit 'O'" in night.batch.execution(run.member("G").execution_id).error.message
    alone = g.launch({"n": 2})
    night.work(alone.id, action=lambda ctx: submit(k))
    assert alone.error.type == "InvalidAction"


def test_a_submission_that_cannot_be_carried_out_later_puts_its_parent_in_error(night):
    g, k = night.jobs("GK")
    run = night.start(Member(g, submits=[k]))
    night.end(run, "G", action=lambda ctx: [submit(k, {"part": part}, tag="one") for part in (1, 2)])
    assert night.states(run) == {"G": "ERROR", "G/K[one]": "RUNNING"}
    assert "already submitted, with other parameters" in run.member("G").error
    assert night.states(run.rerun("G"))["G"] == "ERROR"
    assert night.states(run.set_state("G", "SUCCESS"))["G"] == "FINISHED"
    assert night.ran == ["G"]


def test_a_trigger_submits_on_a_failure_and_another_adds_a_sibling_at_final(night):
    a, alert, sibling = night.job("A"), night.job("alert"), night.job("sibling")
    run = night.start(Member(a, triggers=[Submit(alert, on="FAILURE", limit=2), Submit(sibling, at="final")]))
    for _ in range(3):
        night.end(run, "A", "FAILURE")
        run.rerun("A")
    assert night.running(run) == {"A", "A/alert", "A/alert[2]"}
    for member in ("A", "A/alert", "A/alert[2]"):
        night.end(run, member)
    assert (night.states(run)["A"], night.running(run), run.status) == ("SUCCESS", {"sibling"}, "STARTED")


def test_a_pipeline_has_triggers_on_its_merged_state(night):
    a, b, alert = night.job("A"), night.job("B"), night.job("alert")
    run = night.start(a, b, triggers=[Submit(alert, on="FAILURE", limit=5)])
    night.end(run, "A")
    assert night.running(run) == {"B"}
    night.end(run, "B", "FAILURE")
    night.end(run, "alert")
    assert (run.status, night.ran) == ("FAILED", ["A", "B", "alert"])


def test_a_trigger_whose_condition_raises_is_an_error_and_its_rerun_does_not_repeat_the_job(night):
    a, k = night.jobs("AK")
    answers = []
    run = night.start(Member(a, triggers=[Submit(k, when=lambda upstream, params: answers[0])]))
    night.end(run, "A")
    assert "IndexError" in run.member("A").error
    answers.append(True)
    assert (night.running(run.restart()), night.ran) == ({"A/K"}, ["A"])


def test_a_completed_job_in_a_restartable_state_is_rerun_as_a_new_instance(night):
    profile = Profile(State("RETRY", "restartable", codes="WARN*"), "SUCCESS")
    run = night.start(Member(night.job("A"), triggers=[Rerun(limit=1)]), profile=profile)
    night.end(run, "A", "WARNING")
    night.end(run, "A")
    assert (run.exit_code, night.ran) == ("SUCCESS", ["A", "A"])


def test_an_exit_code_that_the_profile_lacks_is_an_error(night):
    run = night.start(night.job("A"))
    night.end(run, "A", "SPECIAL")
    assert "'SPECIAL', for which its profile has no state" in run.member("A").error


@pytest.mark.parametrize("order", ["AB", "BA"])
def test_a_failed_and_a_cancelled_dependency_skip_in_either_order(night, order):
    a, b, c = night.jobs("ABC")
    run = night.start(a, b, night.job("D"), Member(c, after=[After(a, states="SUCCESS"), b])).cancel("B")
    for name in order:
        night.end(run, name, "WARNING")
    assert night.states(run)["C"] == "SKIPPED"


def test_a_suspended_pipeline_starts_nothing_until_the_time_of_its_resume(night):
    a, b = night.jobs("AB")
    run = night.pipeline("P", a, Member(b, after=a)).launch().suspend()
    assert (night.running(run), run.member("A").waiting_for) == (set(), ["a resume of P"])
    with pytest.raises(InvalidAction, match="Resume 'P'"):
        run.resume("A")
    run.set_state("A", "SUCCESS")
    at = datetime.now(UTC) + timedelta(seconds=0.3)
    run.resume(at=at)
    wait_until(lambda: night.running(run) == {"B"})
    assert night.batch.execution(run.member("B").execution_id).created_at >= at - timedelta(milliseconds=1)


def test_cancelling_the_whole_pipeline_abandons_it_when_its_jobs_have_ended(night):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a)).cancel()
    night.end(run, "A")
    assert (run.status, set(night.states(run).values())) == ("ABANDONED", {"CANCELLED"})
    assert night.batch.purge(0) == 2


def test_a_function_that_makes_parameters_is_tried_at_the_launch(night):
    pipeline = night.pipeline("P", Member(night.job("A"), params=lambda params: {"path": f"{params.day}.csv"}))
    with pytest.raises(InvalidParameters, match="There is no parameter 'day'"):
        pipeline.launch()
    assert night.launch(pipeline, {"day": 1}).member("A").params == {"day": 1, "path": "1.csv"}


def test_a_job_that_somebody_stopped_is_not_rerun_as_a_failure(night):
    run = night.start(Member(night.job("A"), triggers=[Rerun(on="FAILURE", limit=3)]))
    night.batch.execution(run.member("A").execution_id).stop()
    assert (night.states(run), run.member("A").runs, run.status) == ({"A": "FINISHED"}, 1, "FAILED")
