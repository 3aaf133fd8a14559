"""A pipeline's own code runs while no lock is held, so however slow it is, others can launch and act."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from batch_celery.pipelines import After, External, Member, Rerun
from tests.pipelines.test_lifecycle import MONDAY


@pytest.fixture
def others():
    """Runs a function in another thread and waits for it, as slow code would while somebody else goes on."""
    with ThreadPoolExecutor(4) as pool:
        yield lambda work: pool.submit(work).result(20)


def test_no_code_of_a_pipeline_keeps_others_from_launching(any_night, others):
    night, asked, runs = any_night, set(), []
    unrelated = night.job("unrelated")

    def slow(role, result=True):
        def function(*arguments):
            if runs:
                others(lambda: unrelated.launch(new=True))
                asked.add(role)
            return result

        return function

    @dataclass
    class Checked:
        day: str

        __post_init__ = slow("validator", None)

    a, b, x = night.job("A"), night.job("B", params=Checked), night.job("X")
    night.alone(x)
    after = [After(a, when=slow("when"), states={"SUCCESS": slow("state")}), External(x, where=slow("where"))]
    members = [
        Member(a, triggers=[Rerun(limit=1, when=slow("trigger"))]),
        Member(b, after=after, params=slow("params", {})),
    ]
    runs.append(run := night.pipeline("P", *members).launch(MONDAY))
    for member, code in (("A", "FAILURE"), ("A", "SUCCESS"), ("B", "SUCCESS")):
        night.end(run, member, code)
    assert (run.status, asked) == ("COMPLETED", {"when", "state", "where", "trigger", "params", "validator"})


def test_an_operator_can_act_and_jobs_can_end_while_a_condition_is_being_asked(any_night, others):
    night, asked = any_night, []
    a, b, c, d = night.jobs("ABCD")

    def condition(upstream, params):
        asked.append(upstream.name)
        if asked == ["A"]:
            others(lambda: run.suspend("D"))
            others(lambda: night.work(run.member("B").execution_id))
        elif upstream.name == "B":
            others(lambda: a.launch(new=True))
        return True

    run = night.start(a, b, Member(c, after=[After(a, when=condition), After(b, when=condition)]), Member(d, after=a))
    night.end(run, "A")
    assert (night.running(run) - {"D"}, run.member("D").suspended, "B" in asked) == ({"C"}, True, True)
