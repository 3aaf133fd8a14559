"""`rerun(downstream=True)`, and what is said about an external name that nothing has."""

import pytest

from batch_celery import Chunk, InvalidAction
from batch_celery.items import CsvReader
from batch_celery.pipelines import After, AnyOf, External, Member, Milestone, Pipeline, Submit, submit
from tests.cli.conftest import cli  # noqa: F401


def finish(night, run, codes=None, actions=None):
    """End every job as it comes up. Returns the paths that ran, in waves."""
    waves = []
    while running := sorted(night.running(run)):
        waves.append(running)
        for path in running:
            night.end(run, path, (codes or {}).get(path, "SUCCESS"), (actions or {}).get(path))
    return waves


def test_a_completed_pipeline_goes_on_with_the_member_and_its_dependents_only(any_night):
    night = any_night
    a, b, c, d, e, f, g = night.jobs("ABCDEFG")
    inner = night.pipeline("Q", Member(c, after=b), d)
    done = Milestone("done", after=inner)
    members = (
        a,
        Member(b, after=a),
        inner,
        done,
        Member(e, after=done),
        Member(f, after=AnyOf(a, c)),
        Member(g, after=d),
    )
    run = night.start(*members, params={"day": "mon"})
    finish(night, run)
    before = {each.path: each.execution_id for each in run.members}

    again = run.rerun("B", downstream=True)

    with pytest.raises(InvalidAction, match="'B' has yet to run"):
        run.rerun("B", downstream=True)
    assert finish(night, again) == [["B"], ["Q/C"], ["E", "F"]]
    assert (again.status, again.exit_code, again.params) == ("COMPLETED", "SUCCESS", {"day": "mon"})
    assert {each.path for each in again.members if each.execution_id != before[each.path]} == {"", "B", "Q/C", "E", "F"}
    assert (run.status, {each.path: each.execution_id for each in run.members}) == ("COMPLETED", before)

    # The first id still leads to the latest state.
    third = run.rerun("G", downstream=True)
    assert finish(night, third) == [["G"]]
    assert third.member("B").execution_id == again.member("B").execution_id


def test_in_a_running_pipeline_it_waits_for_running_dependents_and_starts_failed_ones_afresh(night, cli):  # noqa: F811
    a, b, c, x = night.jobs("ABCX")
    run = night.start(a, Member(b, after=a), Member(c, after=b), x)
    night.end(run, "A")
    assert "'B' is running" in cli("rerun", run.id, "A", "--downstream").err
    assert "Name the member" in cli("rerun", run.id, "", "--downstream").err
    assert "add --downstream" in cli("rerun", run.id, "A").err
    night.end(run, "B", "FAILURE")
    failed = night.batch.execution(run.member("B").execution_id)

    assert cli("rerun", run.id, "A", "--downstream").code == 0

    failed.abandon()
    assert finish(night, run) == [["A", "X"], ["B"], ["C"]]
    assert run.status == "COMPLETED"
    assert night.batch.execution(run.member("B").execution_id).record.instance_id != failed.record.instance_id


def test_skips_are_decided_again_and_work_that_was_done_is_not_called_skipped(night):
    a, b, c = night.jobs("ABC")
    run = night.start(a, Member(b, after=After(a, states="SUCCESS")), Member(c, after=After(a, states="WARNING")))
    assert finish(night, run, {"A": "WARNING"}) == [["A"], ["C"]]

    again = run.rerun("A", downstream=True)

    assert finish(night, again) == [["A"], ["B"]]
    assert night.states(again) == {"A": "SUCCESS", "B": "SUCCESS", "C": "BLOCKED"}
    assert again.status == "FAILED"


def test_submitted_and_triggered_members_follow_the_new_run(night):
    scan, load, report, tell, sign, other = map(night.job, ("scan", "load", "report", "tell", "sign", "other"))
    members = (Member(scan, submits=[load], triggers=[Submit(tell, at="final")]), Member(report, after=scan), other)
    run = night.start(*members, triggers=[Submit(sign, at="before_final")], params={"day": "mon"})

    def finds(*tags):
        return {"scan": lambda ctx: [submit(load, {"file": tag}, tag=tag) for tag in tags]}

    finish(night, run, actions=finds("a", "b"))
    again = run.rerun("scan", downstream=True)

    waves = finish(night, again, actions=finds("b", "c"))
    assert waves == [["scan"], ["scan/load[b]", "scan/load[c]"], ["report", "tell"], ["sign"]]
    assert again.status == "COMPLETED" and "scan/load[a]" not in night.states(again)
    assert again.member("scan/load[b]").execution_id != run.member("scan/load[b]").execution_id
    assert finish(night, again.rerun("sign", downstream=True)) == [["sign"]]


def test_other_pipelines_wait_for_the_new_run(night):
    a, b = night.jobs("AB")
    run = night.start(a, params={"day": "mon"})
    finish(night, run)

    again = run.rerun("P", downstream=True)
    other = night.start(Member(b, after=External(a)), name="other", params={"day": "mon"})

    assert night.states(other) == {"B": "WAITING"}
    assert finish(night, again) == [["A"]]
    assert night.states(other) == {"B": "RUNNING"}


@pytest.mark.parametrize(("target", "waits"), [("A", False), ("B", True), ("C", True), ("P", True)])
@pytest.mark.parametrize("code", ["SUCCESS", "FAILURE"])
def test_an_external_means_the_copy_of_a_completed_pipeline(night, target, waits, code):
    a, b, c, d = night.jobs("ABCD")
    run = night.start(a, Member(b, after=a), Member(c, after=b), params={"day": "mon"})
    finish(night, run)
    again = run.rerun("B", downstream=True)

    other = night.start(Member(d, after=External(target)), name="other", params={"day": "mon"})

    assert night.running(other) == (set() if waits else {"D"})
    finish(night, again, {"B": code})
    assert night.running(other) == (set() if waits and code == "FAILURE" else {"D"})
    if code == "SUCCESS":
        newest = again.id if target == "P" else again.member(target).execution_id
        assert other.member("D").dependencies[0].execution_id == newest


def test_after_run_a_restart_goes_on_and_reads_the_corrected_file(sqlite_batch, tmp_path):
    path, seen = tmp_path / "rates.csv", []
    path.write_text("rate\n1\n")
    rates = sqlite_batch.job("rates", Chunk("load", CsvReader(path), lambda rows, ctx: seen.extend(rows)))
    run = Pipeline(sqlite_batch, "night", [rates]).run({"day": "mon"})
    path.write_text("rate\n22\n")

    again = run.rerun("rates", downstream=True)

    assert again.status == "STOPPED"
    assert again.restart(here=True).status == "COMPLETED"
    assert seen == [{"rate": "1"}, {"rate": "22"}]


def test_a_mistyped_external_name_is_pointed_out(night, caplog):
    a, b, _ = map(night.job, ("A", "B", "rates"))

    run = night.start(Member(a, after=External("ratse")), Member(b, after=External("rates")))

    hint = "No worker has a job named 'ratse', and none has ever run. Did you mean 'rates'?"
    assert run.waiting_for == [
        f"A waits for a run of ratse to finish. {hint}",
        "B waits for a run of rates to finish; there is none yet.",
    ]
    assert [each for each in caplog.messages if "mistyped" in each] == [
        f"Pipeline 'P' has a dependency that may be mistyped. {hint}"
    ]
