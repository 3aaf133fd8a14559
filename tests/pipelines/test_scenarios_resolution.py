"""Scenarios 22 to 38: finding the required member, inside the pipeline and outside it."""

from datetime import UTC, datetime, timedelta

import pytest

from batch_celery.pipelines import After, AnyOf, External, Member, UnresolvedDependency, submit


def test_22_a_dependency_is_bound_to_the_nearest_member(night):
    a, b = night.jobs("AB")
    run = night.start(night.pipeline("Q", a, Member(b, after=a)), night.pipeline("R", a))
    assert [each.required for each in run.member("B").dependencies] == ["Q/A"]
    night.end(run, "R/A")
    assert night.running(run) == {"Q/A"}
    night.end(run, "Q/A")
    assert night.running(run) == {"Q/B"}


def test_23_two_equally_near_members_refuse_the_launch(night):
    a, b = night.jobs("AB")
    with pytest.raises(UnresolvedDependency, match="ambiguous: 'Q/A' and 'R/A'"):
        night.start(Member(b, after=a), night.pipeline("Q", a), night.pipeline("R", a))
    assert night.batch.executions() == []


def test_24_a_sibling_does_not_win_over_a_deeper_member(night):
    a, b = night.jobs("AB")
    with pytest.raises(UnresolvedDependency, match="ambiguous: 'A' and 'Q/A'"):
        night.start(Member(b, after=a), a, night.pipeline("Q", a))


def test_25_a_child_can_ignore_an_inherited_dependency_by_name(night):
    a, x, y = night.jobs("AXY")
    run = night.start(a, night.pipeline("Q", x, Member(y, ignore="gate"), after=After(a, name="gate")))
    assert night.running(run) == {"A", "Q/Y"}
    assert run.member("X").waiting_for == ["A to finish (through Q)"]
    night.end(run, "A")
    assert night.running(run) == {"Q/X", "Q/Y"}


def test_26_an_inherited_group_keeps_its_own_operator(night):
    a, b, c, x = night.jobs("ABCX")
    run = night.start(a, b, c, Member(night.pipeline("Q", Member(x, after=c)), after=AnyOf(a, b)))
    assert run.member("X").waiting_for == ["A to finish, or B to finish (through Q)", "C to finish"]
    night.end(run, "A")
    assert night.running(run) == {"B", "C"}
    night.end(run, "C")
    assert night.running(run) == {"B", "Q/X"}


def test_27_a_missing_member_refuses_the_launch_or_is_ignored_or_suspends(night):
    a, b = night.jobs("AB")
    with pytest.raises(UnresolvedDependency, match="'B' requires 'A', which is not in the pipeline"):
        night.start(Member(b, after=a))
    ignoring = night.start(Member(b, after=After(a, unresolved="ignore")), name="I", params={"n": 1})
    assert night.running(ignoring) == {"B"}
    suspending = night.start(Member(b, after=After(a, unresolved="suspend")), name="S", params={"n": 2})
    assert (night.running(suspending), suspending.member("B").waiting_for) == (set(), ["a resume"])
    assert night.running(suspending.resume("B")) == {"B"}


def test_28_a_dropped_dependency_is_not_a_yes(night):
    a, b, c = night.jobs("ABC")
    run = night.start(b, Member(c, after=AnyOf(After(a, unresolved="ignore"), b)))
    assert night.running(run) == {"B"}
    night.end(run, "B")
    assert night.running(run) == {"C"}


def deferring(night, *more, unresolved="defer"):
    a, b, g = night.jobs("ABG")
    return a, night.start(Member(g, submits=[a]), Member(b, after=[After(a, unresolved=unresolved), *more]))


def test_29_a_deferred_dependency_is_bound_by_a_dynamic_submit(any_night):
    night = any_night
    a, run = deferring(night)
    assert run.member("B").waiting_for == ["A to finish; it has not been submitted yet"]
    night.end(run, "G", action=lambda ctx: submit(a))
    assert night.states(run) == {"G": "FINISHED", "G/A": "RUNNING", "B": "WAITING"}
    night.end(run, "A")
    assert night.states(run) == {"G": "SUCCESS", "G/A": "SUCCESS", "B": "RUNNING"}


def test_30_a_deferred_dependency_that_is_never_submitted_blocks(night):
    _, run = deferring(night)
    night.end(run, "G")
    assert night.states(run)["B"] == "BLOCKED"
    assert "it was never submitted" in run.error.message


@pytest.mark.parametrize(("submits", "expected"), [(False, {"B"}), (True, {"G/A"})])
def test_31_defer_ignore_waits_only_for_what_was_submitted_in_time(night, submits, expected):
    a, run = deferring(night, After("G", wait="job_final"), unresolved="defer_ignore")
    night.end(run, "G", action=lambda ctx: submit(a) if submits else None)
    assert night.running(run) == expected


def test_32_defer_ignore_alone_holds_nothing_back(night):
    _, run = deferring(night, unresolved="defer_ignore")
    assert night.running(run) == {"B", "G"}


def test_33_a_second_submit_that_makes_a_dependency_ambiguous_fails(night):
    a, run = deferring(night)

    def twice(ctx):
        submit(a, {"part": 1})
        with pytest.raises(UnresolvedDependency, match="ambiguous"):
            submit(a, {"part": 2})

    night.end(run, "G", action=twice)
    assert night.states(run) == {"G": "FINISHED", "G/A[part=1]": "RUNNING", "B": "WAITING"}


@pytest.mark.parametrize(("search", "expected"), [("external", {"A", "B"}), ("both", {"A"})])
def test_34_external_looks_at_other_pipelines_and_both_looks_inside_first(any_night, search, expected):
    night = any_night
    a, b = night.jobs("AB")
    other = night.start(a, name="Other", params={"n": 1})
    run = night.start(a, Member(b, after=After(a, search=search)), params={"n": 2})
    [bound] = run.member("B").dependencies
    assert (bound.required, bound.execution_id) == (
        (None, other.member("A").execution_id) if search == "external" else ("A", None)
    )
    night.end(other, "A")
    assert night.running(run) == expected


def test_35_a_newer_failed_run_hides_an_older_success_until_it_is_cancelled(any_night):
    night = any_night
    a, b = night.jobs("AB")
    other = night.pipeline("Other", a)
    older, newer = night.launch(other, {"n": 1}), night.launch(other, {"n": 2})
    night.end(older, "A")
    night.end(newer, "A", "FAILURE")
    run = night.start(Member(b, after=After(a, search="external")))
    assert night.states(run) == {"B": "WAITING"}
    assert run.member("B").dependencies[0].execution_id == newer.member("A").execution_id
    newer.cancel("A")
    assert night.running(run) == {"B"}
    assert run.member("B").dependencies[0].execution_id == older.member("A").execution_id


@pytest.mark.parametrize(("minutes", "expected"), [(10, "RUNNING"), (70, "WAITING")])
def test_36_expiry_counts_from_when_the_required_run_became_final(any_night, minutes, expected):
    night = any_night
    a, b = night.jobs("AB")
    now = datetime.now(UTC)
    night.backdate(night.alone(a), created_at=now - timedelta(hours=3), ended_at=now - timedelta(minutes=minutes))
    run = night.start(Member(b, after=External(a, within=timedelta(hours=1))))
    assert night.states(run) == {"B": expected}


@pytest.mark.parametrize(
    "selection",
    [{"same": "day"}, {"where": lambda upstream, params: upstream.params.day == params.day}],
    ids=["same", "where"],
)
def test_37_a_select_condition_picks_the_run_of_the_same_day(night, selection):
    a, b = night.jobs("AB")
    first, _ = night.alone(a, {"day": 1}), night.alone(a, {"day": 2})
    run = night.start(Member(b, after=External(a, **selection)), params={"day": 1})
    assert night.running(run) == {"B"}
    assert run.member("B").dependencies[0].execution_id == first.id


@pytest.mark.parametrize(
    ("unresolved", "before", "after"), [("defer", "WAITING", "RUNNING"), ("error", "ERROR", "ERROR")]
)
def test_38_with_no_external_run_defer_waits_and_error_fails_at_once(night, unresolved, before, after):
    a, b = night.jobs("AB")
    run = night.start(Member(b, after=External(a, unresolved=unresolved)))
    assert night.states(run) == {"B": before}
    night.alone(a)
    assert night.states(run) == {"B": after}
    if unresolved == "error":
        assert night.latest(run) == run
        assert night.running(run.restart()) == {"B"}
