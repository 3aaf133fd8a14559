"""Scenarios 1 to 21: combining dependencies, exit states and merging."""

import pytest

from batch_celery import DefinitionError, InvalidAction
from batch_celery.pipelines import After, AnyOf, Member, Milestone, Profile, State
from tests.pipelines.night import PLAIN, UNFINISHED, USUAL


def test_01_a_member_waits_for_all_of_its_dependencies(night):
    a, b, c = night.jobs("ABC")
    run = night.start(a, b, Member(c, after=[a, b]))
    night.end(run, "A")
    assert night.running(run) == {"B"}
    night.end(run, "B")
    assert night.running(run) == {"C"}
    night.end(run, "C")
    assert (run.status, run.exit_code) == ("COMPLETED", "SUCCESS")


def test_02_one_of_any_of_is_enough(night):
    a, b, c = night.jobs("ABC")
    run = night.start(a, b, Member(c, after=AnyOf(a, b)))
    assert night.running(run) == {"A", "B"}
    night.end(run, "A")
    assert night.running(run) == {"B", "C"}


def test_03_milestones_mix_all_and_any(night):
    a, b, c, d, j = night.jobs("ABCDJ")
    x, y = Milestone("X", after=AnyOf(a, b)), Milestone("Y", after=AnyOf(c, d))
    run = night.start(a, b, c, d, x, y, Member(j, after=[x, y]))
    night.end(run, "A")
    assert night.running(run) == {"B", "C", "D"}
    night.end(run, "D")
    assert night.running(run) == {"B", "C", "J"}


def test_04_a_dependent_waits_through_a_failure_and_its_rerun(any_night):
    night = any_night
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a))
    night.end(run, "A", "FAILURE")
    assert night.states(run) == {"A": "FINISHED", "B": "WAITING"}
    run = run.rerun("A")
    night.end(run, "A")
    assert night.running(run) == {"B"}
    assert run.member("A").runs == 2


def test_05_a_pending_state_waits_to_be_set_and_cannot_be_rerun(night):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a))
    night.end(run, "A", "PENDING")
    assert (run.status, night.running(run)) == ("STARTED", set())
    with pytest.raises(InvalidAction, match="FINISHED as PENDING"):
        run.rerun("A")
    run.set_state("A", "SUCCESS")
    assert night.running(run) == {"B"}


def test_06_a_state_that_is_not_required_skips_the_dependent(night):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=After(a, states="SUCCESS")))
    night.end(run, "A", "WARNING")
    assert night.states(run) == {"A": "WARNING", "B": "SKIPPED"}
    assert (run.member("B").skipped, run.member("B").execution_id) == (True, None)
    assert run.member("B").note == "It was skipped. It requires A: it ended WARNING."


def test_07_a_skip_cascades_and_the_pipeline_becomes_final(night):
    a, b, c = night.jobs("ABC")
    run = night.start(a, Member(b, after=After(a, states="SUCCESS")), Member(c, after=b))
    night.end(run, "A", "WARNING")
    assert night.states(run) == {"A": "WARNING", "B": "SKIPPED", "C": "SKIPPED"}
    assert (run.status, run.exit_code, run.member().state) == ("COMPLETED", "WARNING", "FINAL")


def test_08_without_an_unreachable_state_a_member_is_blocked_and_nothing_cascades(night):
    a, b, c = night.jobs("ABC")
    run = night.start(a, Member(b, after=After(a, states="SUCCESS"), profile=PLAIN), Member(c, after=b))
    night.end(run, "A", "WARNING")
    assert night.states(run) == {"A": "WARNING", "B": "BLOCKED", "C": "WAITING"}
    assert (run.status, run.member().state) == ("FAILED", "FINISHED")
    assert "B waits for A to end SUCCESS, but it ended WARNING" in run.error.message


@pytest.mark.parametrize(("code", "expected"), [("WARNING", "RUNNING"), ("SUCCESS", "SKIPPED")])
def test_09_unreachable_selects_only_a_skipped_member(night, code, expected):
    a, b, c = night.jobs("ABC")
    run = night.start(a, Member(b, after=After(a, states="SUCCESS")), Member(c, after=After(b, select="unreachable")))
    night.end(run, "A", code)
    if code == "SUCCESS":
        night.end(run, "B")
    assert night.states(run)["C"] == expected


def test_10_final_with_no_states_accepts_a_skipped_member(night):
    a, b, c = night.jobs("ABC")
    run = night.start(a, Member(b, after=After(a, states="SUCCESS")), Member(c, after=After(b, select="final")))
    night.end(run, "A", "WARNING")
    assert night.states(run) == {"A": "WARNING", "B": "SKIPPED", "C": "RUNNING"}


@pytest.mark.parametrize(("code", "expected"), [("SUCCESS", "RUNNING"), ("WARNING", "SKIPPED")])
def test_11_default_selects_the_flagged_states(night, code, expected):
    a, b = night.jobs("AB")
    flagged = Profile(*UNFINISHED, State("SUCCESS", dependency_default=True), "WARNING")
    run = night.start(Member(a, profile=flagged), Member(b, after=After(a, select="default")))
    night.end(run, "A", code)
    assert night.states(run)["B"] == expected


def test_12_with_nothing_flagged_default_selects_the_last_reachable_state(night):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=After(a, select="default")))
    night.end(run, "A")
    assert night.running(run) == {"B"}


@pytest.mark.parametrize(("rejects", "expected"), [(3, "RUNNING"), (50, "SKIPPED")])
def test_13_a_required_state_has_its_own_condition(night, rejects, expected):
    a, b = night.jobs("AB")
    states = {"SUCCESS": None, "WARNING": lambda upstream, params: upstream.job_state["rejects"] < 10}
    run = night.start(a, Member(b, after=After(a, states=states)))
    night.end(run, "A", "WARNING", lambda ctx: ctx.job_state.update(rejects=rejects))
    assert night.states(run)["B"] == expected


@pytest.mark.parametrize(
    ("condition", "expected"), [(lambda *_: False, "SKIPPED"), (lambda *_: 1 / 0, "ERROR")], ids=["false", "raises"]
)
def test_14_a_false_condition_skips_and_one_that_raises_is_an_error(night, condition, expected):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=After(a, when=condition)))
    night.end(run, "A")
    assert night.states(run)["B"] == expected
    if expected == "ERROR":
        assert "ZeroDivisionError" in run.member("B").error
        assert run.status == "FAILED"
        assert "ZeroDivisionError" in run.error.message


def test_15_any_of_is_lost_only_when_all_are(night):
    a, b, c = night.jobs("ABC")
    run = night.start(a, b, Member(c, after=AnyOf(After(a, states="SUCCESS"), After(b, states="SUCCESS"))))
    night.end(run, "A", "WARNING")
    assert night.states(run)["C"] == "WAITING"
    night.end(run, "B", "WARNING")
    assert night.states(run)["C"] == "SKIPPED"


def test_16_job_final_does_not_wait_for_children(night):
    a, b, c, k = night.jobs("ABCK")
    run = night.start(Member(a, children=[k]), Member(b, after=a), Member(c, after=After(a, wait="job_final")))
    assert night.running(run) == {"A", "A/K"}
    night.end(run, "A")
    assert night.running(run) == {"A/K", "C"}
    night.end(run, "K")
    assert night.running(run) == {"B", "C"}


def test_17_job_final_judges_the_own_state_and_all_final_the_merged_one(night):
    a, b, c, k = night.jobs("ABCK")
    run = night.start(
        Member(a, children=[k]),
        Member(b, after=After(a, states="SUCCESS")),
        Member(c, after=After(a, states="SUCCESS", wait="job_final")),
    )
    night.end(run, "A")
    night.end(run, "K", "WARNING")
    assert night.states(run) == {"A": "WARNING", "A/K": "WARNING", "B": "SKIPPED", "C": "RUNNING"}


def test_18_job_final_of_a_pipeline_and_a_restartable_required_state_are_refused(night):
    a, b = night.jobs("AB")
    q = night.pipeline("Q", a)
    for required in (q, "Q"):
        with pytest.raises(DefinitionError, match="'Q', which is not a job"):
            night.pipeline("P", q, Member(b, after=After(required, wait="job_final")))
    with pytest.raises(DefinitionError, match="FAILURE, which is not a final state"):
        night.pipeline("P", a, Member(b, after=After(a, states="FAILURE")))


def test_19_a_merged_state_is_live_and_improves_after_a_rerun(night):
    run = night.start(*night.jobs("AB"))
    night.end(run, "A", "WARNING")
    night.end(run, "B", "FAILURE")
    assert (run.member().state, run.member().exit_state) == ("FINISHED", "FAILURE")
    run = run.rerun("B")
    night.end(run, "B")
    assert (run.member().state, run.exit_code) == ("FINAL", "WARNING")


@pytest.mark.parametrize(
    ("profile", "expected"), [(Profile(State("WARNING", batch_default=True), "SUCCESS"), "WARNING"), (USUAL, "SUCCESS")]
)
def test_20_an_empty_pipeline_is_final_at_once_with_its_default(night, profile, expected):
    run = night.start(profile=profile)
    assert (run.status, run.exit_code) == ("COMPLETED", expected)


@pytest.mark.parametrize(("translate", "expected"), [({}, "SUCCESS"), ({"SPECIAL": "WARNING"}, "WARNING")])
def test_21_a_state_that_the_parent_lacks_is_ignored_unless_translated(night, translate, expected):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, profile=Profile("SPECIAL", "SUCCESS"), translate=translate))
    night.end(run, "A")
    night.end(run, "B", "SPECIAL")
    assert (run.status, run.exit_code) == ("COMPLETED", expected)
