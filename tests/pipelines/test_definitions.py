"""What is refused when a pipeline is defined."""

import pytest

from batch_celery import DefinitionError
from batch_celery.pipelines import After, AnyOf, External, Member, Milestone, Profile, Rerun, State, Submit

MISTAKES = {
    "'A' waits for 'B' waits for 'A'|'B' waits for 'A' waits for 'B'": lambda n, a, b: [
        Member(a, after=b),
        Member(b, after=a),
    ],
    "has a cycle": lambda n, a, b: [Member(n.pipeline("Q", a), after=b), Member(b, after=a)],
    "cycle: .*'A/B'": lambda n, a, b: [Member(a, submits=[Member(b, after=a)])],
    "itself or inside it": lambda n, a, b: [Member(a, children=[b], after=b)],
    "'A' is there twice": lambda n, a, b: [a, a],
    "two dependencies named 'A'": lambda n, a, b: [a, Member(b, after=[a, a])],
    "put one in a Milestone": lambda n, a, b: [Milestone("M", after=[a, AnyOf(a, b)])],
    "only apply outside": lambda n, a, b: [Member(b, after=After(a, same="day"))],
    "unresolved='wait'": lambda n, a, b: [Member(b, after=External(a, unresolved="wait"))],
    "FAILED, which is not a final state": lambda n, a, b: [Member(b, after=External(a, states="FAILED"))],
    "ordinary function": lambda n, a, b: [Member(b, after=After(a, when="day > 1"))],
    "final state 'SUCCESS' to 'FAILURE'": lambda n, a, b: [Member(a, translate={"SUCCESS": "FAILURE"})],
    "only for a job that ends in a restartable": lambda n, a, b: [Member(a, triggers=[Rerun(on="SUCCESS", limit=1)])],
    "from 1 to 100": lambda n, a, b: [Member(a, triggers=[Submit(b, limit=101)])],
    "needs a final state": lambda n, a, b: [Member(a, profile=Profile(State("BAD", "restartable")))],
    "to end 'completed', but its profile has": lambda n, a, b: [Member(b, after=External(a, states="completed"))],
    "state or parameter must be printable text": lambda n, a, b: [Member(b, after=External(a, same=5))],
    "takes a Profile": lambda n, a, b: [Member(a, profile="strict")],
    "shared=True and submits=": lambda n, a, b: [Member(a, shared=True, submits=[b])],
    "within= .* over a thousand years": lambda n, a, b: [Member(b, after=External(a, within=1e15))],
    "delay of a Rerun .* over a thousand": lambda n, a, b: [Member(a, triggers=[Rerun(limit=1, delay=1e15)])],
    "pattern in codes= of 'X'": lambda n, a, b: [Member(a, profile=Profile(State("X", codes=1)))],
    "pattern in codes= of 'Y'": lambda n, a, b: [Member(a, profile=Profile(State("Y", codes=["A", None])))],
    "A member is a job or a pipeline": lambda n, a, b: ["A"],
}


def test_each_mistake_is_named(night):
    a, b = night.jobs("AB")
    for message, members in MISTAKES.items():
        with pytest.raises(DefinitionError, match=message):
            night.pipeline("P", *members(night, a, b))
    assert "P" not in night.batch.jobs


def test_what_only_looks_like_a_cycle_runs(night):
    a, b, k, x = night.jobs("ABKX")
    run = night.start(
        Member(a, children=[Member(k, after=After(a, wait="job_final"))]),
        Member(night.pipeline("Q", Member(x, ignore="B")), after=b),
        Member(b, after=x),
    )
    for member in "AKXB":
        night.end(run, member)
    assert run.status == "COMPLETED"
