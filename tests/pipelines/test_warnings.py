"""A step's warning as its member's state, and the states that a definition may name."""

import pytest

from batch_celery import (
    Chunk,
    DefinitionError,
    Flow,
    FlowStep,
    JobStep,
    Partitioned,
    Skip,
    Split,
    Tasklet,
    end,
    fail,
)
from batch_celery.pipelines import After, External, Member, Milestone, Pipeline, Profile, Rerun, State, Submit
from tests.conftest import open_batch
from tests.pipelines.test_lifecycle import MONDAY, logging_job

SKIPS = "COMPLETED WITH SKIPS"
STRICT = Profile(State("FAILED", "restartable"), "COMPLETED", State("SKIPPED", unreachable=True))


def chunk(items=lambda ctx: ["1", "x"]):
    skip = Skip(ValueError, limit=5, exit_code=SKIPS)
    return Chunk("read", reader=items, resume="count", processor=int, writer=lambda items, ctx: None, skip=skip)


def quiet(name="quiet", code=None, **options):
    return Tasklet(name, lambda ctx: code, **options)


def routed(table):
    step = chunk()
    return Flow(step).on(step, table | {"FAILED": fail()})


def branches(batch, load, log, **options):
    pay, repair, report = (logging_job(batch, name, log) for name in ("pay", "repair", "report"))
    return Pipeline(
        batch,
        "P",
        [
            load,
            Member(pay, after=After(load, states="COMPLETED")),
            Member(repair, after=After(load, states=SKIPS)),
            Member(report, after=load),
        ],
        **options,
    )


PLACES = {
    "last": lambda batch: chunk(),
    "first": lambda batch: Flow(chunk(), quiet()),
    "partition": lambda batch: Partitioned(
        chunk(lambda ctx: [ctx.partition["item"]]), partitioner=lambda ctx, size: {n: {"item": n} for n in "x1"}
    ),
    "split": lambda batch: Flow(Split(chunk(), quiet()), quiet("after")),
    "flow step": lambda batch: FlowStep("inner", Flow(chunk(), quiet())),
    "flow step's ending": lambda batch: FlowStep("inner", routed({SKIPS: end(SKIPS), "COMPLETED": end()})),
    "grandchild": lambda batch: JobStep("run", batch.job("child", JobStep("run", batch.job("grandchild", chunk())))),
    "catch-all route": lambda batch: routed({"*": quiet()}),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_warning_is_the_members_state_wherever_its_step_is(sqlite_batch, place):
    batch, log = sqlite_batch, []
    run = branches(batch, batch.job("load", PLACES[place](batch)), log).run()
    assert (run.member("load").exit_state, run.exit_code, log) == (SKIPS, SKIPS, ["repair", "report"])
    assert batch.executions("load")[0].exit_code == "COMPLETED"


@pytest.mark.parametrize(("again", "expected"), [(False, "repair"), (True, "pay")])
def test_a_warning_outlasts_a_restart_unless_its_step_is_done_afresh(batch, again, expected):
    log, codes, failures = [], [None, SKIPS], [RuntimeError()]

    def post(ctx):
        if failures:
            raise failures.pop()

    check = Tasklet("check", lambda ctx: codes.pop(), allow_start_if_complete=again)
    load = batch.job("load", Flow(check, chunk(lambda ctx: []), Tasklet("post", post)))
    pipeline = branches(batch, load, log)
    assert (pipeline.run().status, pipeline.run().status, log) == ("FAILED", "COMPLETED", [expected, "report"])


def test_a_warning_that_the_flow_routes_on_is_no_state(sqlite_batch):
    batch, log = sqlite_batch, []
    load = batch.job("load", routed({SKIPS: quiet("mend"), "COMPLETED": end()}))
    with pytest.raises(DefinitionError, match="does not declare it"):
        Pipeline(batch, "Q", [load, Milestone("M", after=After(load, states=SKIPS))])
    pay = Member(logging_job(batch, "pay", log), after=After(load, states="COMPLETED"))
    assert (Pipeline(batch, "P", [load, pay]).run().exit_code, log) == ("COMPLETED", ["pay"])


@pytest.mark.parametrize("code", ["SKIPPED", "STOPPED", "NOOP"])
def test_a_job_that_completed_is_neither_skipped_nor_run_again_for_what_a_step_returned(sqlite_batch, code):
    batch, log = sqlite_batch, []
    load = batch.job("load", quiet(code=code))
    run = Pipeline(batch, "P", [load, Member(logging_job(batch, "pay", log), after=load)]).run()
    assert (run.exit_code, log) == ("COMPLETED", ["pay"])


def test_a_warning_that_a_profile_lacks_still_counts_and_reaches_the_parents(sqlite_batch):
    batch, log = sqlite_batch, []
    inner = Pipeline(batch, "inner", [batch.job("load", chunk()), batch.job("other", quiet())])
    run = branches(batch, inner, log, profile=STRICT).run()
    assert (run.status, run.exit_code, log) == ("COMPLETED", SKIPS, ["repair", "report"])


def test_a_profile_maps_a_warning_and_a_warning_does_not_get_past_a_review(sqlite_batch):
    batch = sqlite_batch
    load = batch.job("load", chunk())
    mapping = Profile(State("WARNING", codes="* WITH *"), "COMPLETED")
    assert Pipeline(batch, "P", [load], profile=mapping).run().exit_code == "WARNING"
    review = Profile(State("REVIEW", "restartable", codes="COMPLETED"), "APPROVED")
    assert Pipeline(batch, "Q", [load], profile=review).run().member("load").exit_state == "REVIEW"


def test_an_external_run_has_its_warning_as_its_state(sqlite_batch):
    batch, log = sqlite_batch, []
    load = batch.job("load", chunk())
    load.run(MONDAY)
    members = [
        Member(logging_job(batch, name, log), after=External(load, states=state))
        for name, state in (("pay", "COMPLETED"), ("repair", SKIPS))
    ]
    assert (Pipeline(batch, "P", members).run(MONDAY).status, log) == ("COMPLETED", ["repair"])


def test_a_state_that_nothing_declares_is_refused(sqlite_batch):
    batch, typo = sqlite_batch, "COMPLETED WITH SKIP"
    load, other = batch.job("load", chunk()), batch.job("other", quiet())
    inner = Pipeline(batch, "inner", [load])
    for members in (
        [load, Member(other, after=After(load, states=typo))],
        [load, Member(other, after=After("load", states={"COMPLETED": None, typo: None}))],
        [inner, Member(other, after=After(inner, states=typo))],
        [Member(other, after=External(load, states=typo))],
        [Member(other, after=External("inner", states=typo))],
        [Member(load, triggers=[Submit(other, on=typo)])],
        [Member(load, triggers=[Rerun(limit=1, then=typo)])],
        [Member(load, translate={typo: "COMPLETED"})],
    ):
        with pytest.raises(DefinitionError, match=f"'{typo}', .* Did you mean '{SKIPS}'"):
            Pipeline(batch, "P", members)


def test_an_ending_a_profile_and_a_rerun_each_declare_a_state(sqlite_batch):
    batch, log = sqlite_batch, []
    ending = batch.job("ending", routed({SKIPS: end("DIRTY"), "COMPLETED": end()}))
    returning, failing = batch.job("returning", quiet(code="NO INPUT")), logging_job(batch, "failing", [], failures=2)
    wanted = [After(ending, states="DIRTY"), After(returning, states="NO INPUT"), After(failing, states="GIVEN UP")]
    members = [
        ending,
        Member(returning, profile=Profile("NO INPUT", "COMPLETED")),
        Member(failing, triggers=[Rerun(limit=1, then="GIVEN UP")]),
        Member(logging_job(batch, "last", log), after=wanted),
    ]
    assert (Pipeline(batch, "P", members).run().status, log) == ("COMPLETED", ["last"])


@pytest.mark.parametrize(("state", "expected"), [(SKIPS, "FINAL"), ("COMPLETED WITH SKIP", "ERROR")])
def test_the_state_of_another_apps_job_is_checked_against_its_stored_definition(
    sqlite_batch, sqlite_url, state, expected
):
    with open_batch(sqlite_url) as other:
        other.job("load", chunk(lambda ctx: ["1"])).run()
    repair = Member(sqlite_batch.job("repair", quiet()), after=External("load", states=state))
    assert Pipeline(sqlite_batch, "P", [repair]).run().member("repair").state == expected


def late():
    return quiet("late", "LATE")


SEVERAL = {
    "steps": lambda batch: batch.job("load", Flow(chunk(), late())),
    "members": lambda batch: Pipeline(batch, "load", [batch.job("one", chunk()), batch.job("two", late())]),
    "nested": lambda batch: Pipeline(
        batch, "load", [Pipeline(batch, "inner", [batch.job("one", Flow(late(), chunk()))])]
    ),
}


@pytest.mark.parametrize("place", SEVERAL)
def test_each_of_several_warnings_counts(sqlite_batch, place):
    batch, log = sqlite_batch, []
    load = SEVERAL[place](batch)
    wanted = {
        "repair": SKIPS,
        "chase": "LATE",
        "refused": {SKIPS: lambda upstream, params: False},
        "clean": "COMPLETED",
        "not late": ["COMPLETED", SKIPS],
        "no skips": ["COMPLETED", "LATE"],
        "tolerant": ["COMPLETED", "LATE", SKIPS],
    }
    profile = Profile("LATE", "COMPLETED", State("SKIPPED", unreachable=True))
    members = [Member(logging_job(batch, name, log), after=After(load, states=each)) for name, each in wanted.items()]
    page = Submit(logging_job(batch, "page", log), on=SKIPS)
    run = Pipeline(batch, "P", [Member(load, triggers=[page]), *members], profile=profile).run()
    assert (run.exit_code, sorted(log)) == ("LATE", ["chase", "page", "repair", "tolerant"])


def test_a_warning_does_not_hide_the_ending_that_the_flow_chose(sqlite_batch):
    batch, log, last = sqlite_batch, [], quiet()
    load = batch.job("load", Flow(quiet("check", "UNUSUAL"), last).on(last, {"*": end("EMPTY"), "FAILED": fail()}))
    tell = Member(logging_job(batch, "tell", log), after=After(load, states="EMPTY"))
    assert (Pipeline(batch, "P", [load, tell]).run().status, log) == ("COMPLETED", ["tell"])
