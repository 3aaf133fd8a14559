"""Scenarios 39 to 45: operators and triggers."""

from functools import partial

import pytest

from batch_celery import InvalidAction
from batch_celery.pipelines import Member, Rerun, Submit


def test_39_a_cancellation_blocks_until_the_dependency_is_ignored(any_night):
    night = any_night
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a)).cancel("A")
    assert night.states(run) == {"A": "RUNNING", "B": "WAITING"}
    night.end(run, "A")
    assert night.states(run) == {"A": "CANCELLED", "B": "BLOCKED"}
    assert night.running(run.ignore("B", a)) == {"B"}


@pytest.mark.parametrize(("recursive", "expected"), [(False, {"A"}), (True, {"A", "Q/X"})])
def test_40_ignoring_frees_descendants_only_if_it_is_recursive(night, recursive, expected):
    a, x = night.jobs("AX")
    run = night.start(a, Member(night.pipeline("Q", x), after=a)).ignore("Q", "A", recursive=recursive)
    assert night.running(run) == expected
    night.end(run, "A")
    assert night.running(run) == {"Q/X"}


def test_41_a_suspended_job_settles_nothing_until_it_is_resumed(night):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a)).suspend("A")
    night.end(run, "A")
    assert night.states(run) == {"A": "FINISHED", "B": "WAITING"}
    assert night.states(run.resume("A")) == {"A": "SUCCESS", "B": "RUNNING"}


def test_42_a_state_that_was_set_to_a_final_one_is_final_for_good(night):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a))
    night.end(run, "A", "FAILURE")
    run = run.set_state("A", "SUCCESS")
    assert night.states(run) == {"A": "SUCCESS", "B": "RUNNING"}
    for action in (run.rerun, run.cancel, partial(run.set_state, state="WARNING")):
        with pytest.raises(InvalidAction, match="'A' is FINAL"):
            action("A")


def test_43_a_cancelled_child_does_not_count_and_its_parent_says_so(night):
    run = night.start(*night.jobs("AB"))
    night.end(run, "A")
    night.end(run, "B", "FAILURE")
    run = run.cancel("B")
    night.settle()
    assert (run.status, run.exit_code) == ("COMPLETED", "SUCCESS")
    assert (run.member().cancelled, run.member().note) == (1, "1 below it was cancelled.")


@pytest.mark.parametrize(("then", "expected"), [(None, ("FINISHED", "FAILURE")), ("WARNING", ("FINAL", "WARNING"))])
def test_44_a_rerun_trigger_stops_at_its_limit(night, then, expected):
    run = night.start(Member(night.job("A"), triggers=[Rerun(on="FAILURE", limit=2, then=then)]))
    for _ in range(3):
        night.end(run, "A", "FAILURE")
    assert (run.member("A").state, run.member("A").exit_state) == expected
    assert (night.ran, run.member("A").runs) == (["A"] * 3, 3)


def test_45_a_child_submitted_before_final_postpones_it(night):
    a, b, k = night.jobs("ABK")
    run = night.start(Member(a, triggers=[Submit(k, at="before_final", limit=1)]), Member(b, after=a))
    night.end(run, "A")
    assert night.states(run) == {"A": "FINISHED", "A/K": "RUNNING", "B": "WAITING"}
    night.end(run, "K")
    assert night.states(run) == {"A": "SUCCESS", "A/K": "SUCCESS", "B": "RUNNING"}
