"""Ways in which a job could run for the wrong day, too early or not at all, or a pipeline could wait for ever."""

from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated

import pytest

from batch_celery import Chunk, InvalidAction, InvalidParameters, NotIdentifying, Param, Retry, Skip, Tasklet
from batch_celery.items import CsvReader
from batch_celery.pipelines import After, AnyOf, External, Member, Milestone, Pipeline, UnresolvedDependency, submit
from batch_celery.pipelines.store import outside_runs
from tests.pipelines.test_lifecycle import MONDAY, TUESDAY, Day, logging_job


@dataclass
class DefaultDay:
    day: date = date(2026, 3, 2)


def test_a_rerun_keeps_the_day_that_its_instance_was_made_for(night):
    today, seen = [date(2026, 3, 2)], []
    a = night.job("A", params=make_dataclass("Today", [("day", date, field(default_factory=lambda: today[0]))]))
    run = night.start(a)
    night.end(run, "A", "FAILURE")
    today[0] = date(2026, 3, 3)
    night.end(run.restart(), "A", action=lambda ctx: seen.append(ctx.params.day))
    assert seen == [date(2026, 3, 2)]


def test_a_restart_cannot_change_what_identifies_a_job_that_has_begun(night):
    a = night.job("A", params=make_dataclass("Noted", [("note", str)]))
    model = make_dataclass("Loose", [("note", Annotated[str, NotIdentifying])])
    run = night.launch(night.pipeline("P", a, params=model), {"note": "one"})
    night.end(run, "A", "FAILURE")
    run = run.restart({"note": "two"})
    assert night.states(run) == {"A": "ERROR"}
    assert "began with note='one'" in run.member("A").error
    assert night.running(run.restart({"note": "one"})) == {"A"}


def test_a_misspelt_parameter_does_not_leave_a_job_with_another_day(night):
    a = night.job("A", params=DefaultDay)
    with pytest.raises(InvalidParameters, match=r"no parameter 'dya'\. Did you mean 'day'"):
        night.start(Member(a, params=lambda params: {**params, "dya": "2026-03-01"}), params=TUESDAY | {"n": 1})
    with pytest.raises(InvalidParameters, match=r"no job declares the parameter 'dya'\. Did you mean 'day'"):
        night.start(a, name="Q", params={"dya": "2026-03-03"})
    assert night.running(night.start(Member(a, params=dict), name="R", params=TUESDAY | {"n": 1})) == {"A"}


def test_conditions_and_same_see_parameters_as_the_jobs_get_them(night):
    a, b, c = (night.job(name, params=DefaultDay) for name in "ABC")
    night.end(night.start(a, name="Other"), "A")
    monday = date(2026, 3, 2)
    outside = External(a, same="day", when=lambda upstream, params: upstream.params.day == params.day == monday)
    inside = After(b, when=lambda upstream, params: upstream.params.day == monday)
    run = night.start(Member(b, after=outside), Member(c, after=inside), params=MONDAY)
    night.end(run, "B")
    assert night.running(run) == {"C"}


def test_same_reads_text_as_the_type_of_the_other_side(night):
    b = night.job("B")
    cases = [(datetime(2026, 3, 2, 6, tzinfo=UTC), "2026-03-02T07:00+01:00"), (Decimal("1.5"), "1.50"), (True, "true")]
    for number, (value, text) in enumerate(cases):
        a = night.job(f"A{number}", params=make_dataclass("Typed", [("key", type(value))]))
        night.alone(a, {"key": value})
        pipeline = night.pipeline(f"P{number}", Member(b, after=External(a, same="key"), new=True))
        assert night.running(night.launch(pipeline, {"key": text})) == {"B"}
        assert night.running(night.launch(pipeline, {"key": "0"})) == set()


def test_a_search_for_one_day_loads_no_run_of_another(any_night, monkeypatch):
    night, loaded, runs = any_night, [], outside_runs.runs
    a, b = night.job("A", params=Day), night.job("B")
    night.alone(a, MONDAY)
    night.start(a, name="Other", params=MONDAY)
    monkeypatch.setattr(outside_runs, "runs", lambda *args: (loaded.append(row) or row for row in runs(*args)))
    run = night.start(Member(b, after=External(a, same="day")), params=TUESDAY)
    assert (night.running(run), loaded) == (set(), [])
    night.alone(a, TUESDAY)
    assert night.running(run) == {"B"}


def test_a_night_is_not_passed_over_because_the_earlier_one_was_purged(night):
    a = night.job("A", params=make_dataclass("Region", [("region", str, "eu")]))
    pipeline = night.pipeline("P", a)
    monday = night.launch(pipeline, MONDAY)
    night.end(monday, "A")
    night.backdate(monday, ended_at=datetime(2000, 1, 1, tzinfo=UTC))
    assert night.batch.purge(0, job="P") == 1
    assert "tells the runs apart" in night.launch(pipeline, TUESDAY).member("A").error


def test_a_member_does_not_take_over_an_instance_that_was_abandoned(night):
    a = night.job("A")
    night.alone(a, MONDAY, "FAILURE").abandon()
    run = night.start(a, params=MONDAY)
    assert (night.states(run), run.status) == ({"A": "ERROR"}, "FAILED")
    assert "was abandoned" in run.member("A").error


@pytest.mark.parametrize(
    ("order", "group", "expected"), [("BAC", list, "ERROR"), ("ACB", list, "SUCCESS"), ("ABC", AnyOf, "SUCCESS")]
)
def test_a_run_by_hand_counts_only_if_it_came_after_what_the_member_requires(night, order, group, expected):
    a, b, c = night.jobs("ABC")
    for day, name in enumerate(order, 1):
        at = datetime(2026, 3, day, tzinfo=UTC)
        night.backdate(night.alone(night.batch.jobs[name], MONDAY, "SUCCESS"), created_at=at, ended_at=at)
    after = ["gate", c] if group is list else AnyOf("gate", c)
    inner = night.pipeline("Q", a)
    run = night.start(inner, c, Milestone("gate", after=inner), Member(b, after=after), params=MONDAY)
    assert (night.states(run)["B"], night.ran) == (expected, list(order))
    if expected == "ERROR":
        assert "before 'gate' had finished" in run.member("B").error
        assert night.latest(run.set_state("B", "SUCCESS")).status == "COMPLETED"


def test_a_member_that_submits_does_not_take_over_a_job_whose_children_are_in_another_pipeline(night):
    g, k, b = night.jobs("GKB")
    night.end(night.start(Member(g, submits=[k]), name="Other"), "G", action=lambda ctx: submit(k))
    run = night.start(Member(g, submits=[k]), Member(b, after=g))
    assert night.states(run) == {"G": "ERROR", "B": "WAITING"}
    assert "member of 'Other'" in run.member("G").error


def test_children_do_not_start_before_their_data_in_another_database_is_committed(sqlite_batch, tmp_path):
    batch, log = sqlite_batch, []
    k, b = logging_job(batch, "K", log), logging_job(batch, "B", log)

    def stage(ctx):
        submit(k, {"part": 1})
        log.append("G")
        if len(log) == 1:
            raise RuntimeError("rolled back")

    g = batch.job("G", Tasklet("stage", stage, database=f"sqlite:///{tmp_path}/data.db"))
    pipeline = Pipeline(batch, "P", [Member(g, submits=[k]), Member(b, after=g)])
    assert (pipeline.run().status, log) == ("FAILED", ["G"])
    assert (pipeline.run().status, log) == ("COMPLETED", ["G", "G", "K", "B"])


def test_a_submission_is_rolled_back_with_its_data_in_another_database(batch, tmp_path):
    loaded, failures = [], {"restart": RuntimeError(), "retry": TimeoutError()}
    k = batch.job("K", Tasklet("work", lambda ctx: loaded.append(ctx.params.file)))

    def stage(item):
        failure = failures.pop(item, None)
        submit(k, {"file": f"{item}, lost" if failure else item})
        if failure or item == "skip":
            raise failure or ValueError()
        return item

    items = ["first", "retry", "skip", "restart", "last"]
    options = {"skip": Skip(ValueError, limit=2), "retry": Retry(TimeoutError), "size": 2, "resume": "count"}
    database = f"sqlite:///{tmp_path}/data.db"
    step = Chunk("stage", lambda ctx: items, lambda items, ctx: None, processor=stage, database=database, **options)
    pipeline = Pipeline(batch, "P", [Member(batch.job("G", step), submits=[k])])
    assert (pipeline.run().status, pipeline.run().status) == ("FAILED", "COMPLETED")
    assert loaded == ["first", "retry", "restart", "last"]


@pytest.mark.parametrize("abandoned", [False, True])
def test_an_external_member_that_is_mended_by_hand_counts_though_its_pipeline_never_goes_on(
    sqlite_batch, night, abandoned
):
    a, b = logging_job(sqlite_batch, "A", [], failures=1), night.job("B")
    other = Pipeline(sqlite_batch, "Other", [a]).run(MONDAY)
    run = night.start(Member(b, after=External(a, same="day")), params=MONDAY)
    assert run.member("B").waiting_for == ["A (execution 2) to finish, but it has ended FAILED and is not final"]
    if abandoned:
        other.abandon()
    assert night.running(run) == set()
    a.run(MONDAY)
    assert night.running(run) == {"B"}


def test_a_relative_path_means_the_folder_of_the_launch_and_not_that_of_the_worker(night, tmp_path, monkeypatch):
    load = night.batch.job("load", Chunk("load", reader=CsvReader(Param("path")), writer=lambda items, ctx: None))
    monkeypatch.chdir(tmp_path)
    run = night.pipeline("P", night.pipeline("Q", load)).launch({"path": "in.csv"})
    monkeypatch.chdir(tmp_path.parent)
    night.settle()
    assert night.batch.execution(run.member("load").execution_id).params == {"path": str(tmp_path / "in.csv")}


def test_a_misspelt_state_is_not_set_as_a_final_one(night):
    a, b = night.jobs("AB")
    run = night.start(a, Member(b, after=a), profile=None)
    night.end(run, "A", "FAILURE")
    for state in ("SKIPED", "failed", "FAILD", ""):
        with pytest.raises(InvalidAction, match="exit state"):
            run.set_state("A", state)
    assert night.states(run.set_state("A", "COMPLETED WITH SKIPS")) == {"A": "COMPLETED WITH SKIPS", "B": "RUNNING"}


def test_a_member_that_was_mended_by_hand_is_shown_so_before_its_pipeline_goes_on(sqlite_batch):
    a = logging_job(sqlite_batch, "A", [], failures=1)
    run = Pipeline(sqlite_batch, "P", [a]).run()
    by_hand, shown = a.run(), run.member("A")
    assert (shown.execution_id, shown.exit_state, shown.runs, shown.waiting_for) == (by_hand.id, "COMPLETED", 2, [])


def test_a_misspelt_name_in_ignore_refuses_the_launch(night):
    rates, x, y = night.jobs(["rates", "X", "Y"])
    with pytest.raises(UnresolvedDependency, match=r"'Q/X' ignores 'rtaes'.*Did you mean 'rates'"):
        night.start(rates, Member(night.pipeline("Q", Member(x, ignore="rtaes")), after=rates))
    inner = night.pipeline("R", Member(y, ignore=rates))
    assert night.running(night.start(rates, Member(inner, after=rates), name="S")) == {"rates", "R/Y"}
    assert night.running(night.launch(inner, MONDAY)) == {"Y"}
