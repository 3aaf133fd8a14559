"""Which run an external dependency means, and runs that would wait for each other."""

from dataclasses import dataclass, field, make_dataclass
from datetime import date, timedelta
from itertools import permutations
from pathlib import Path
from typing import Annotated
from uuid import UUID

import pytest

from batch_celery import NotIdentifying
from batch_celery.pipelines import AnyOf, External, Member
from batch_celery.repository.schema import units
from batch_celery.runtime.execute import run_unit
from tests.conftest import open_batch
from tests.pipelines.night import Night
from tests.pipelines.test_lifecycle import MONDAY, TUESDAY, Day
from tests.pipelines.test_scale import counting


@dataclass
class Regional:
    day: date
    region: str = "eu"
    note: Annotated[str, NotIdentifying] = "other"


def advance(night, run):
    """Run the evaluations of one pipeline only."""
    while due := night.ready(units.c.instance_id == run.record.instance_id):
        run_unit(night.worker, *due[0])


MODELS = {
    "the same": (Day, Day),
    "more on one side": (Regional, Day),
    "more on the other": (Day, Regional),
    "none": (None, None),
    "none on one side": (None, Day),
    "only the pipeline has the day": (Day, make_dataclass("Nothing", [])),
}


@pytest.mark.parametrize("models", MODELS)
def test_by_default_only_a_run_with_the_same_identifying_parameters_counts(night, models):
    a, b = (night.job(name, params=model) for name, model in zip("AB", MODELS[models], strict=True))
    night.alone(a, MONDAY)
    run = night.start(Member(b, after=External(a)), params=TUESDAY)
    [waits] = run.member("B").waiting_for
    assert waits.startswith("a run of A with day=2026-03-03")
    tonight = night.alone(a, TUESDAY, None)
    night.alone(a, {"day": "2026-03-04"})
    assert night.running(run) == set()
    night.work(tonight.id, "COMPLETED")
    assert (night.running(run), run.member("B").dependencies[0].execution_id) == ({"B"}, tonight.id)


def test_a_computed_day_is_matched_too(night):
    today = make_dataclass("Today", [("day", date, field(default_factory=lambda: date(2026, 3, 3)))])
    a, b = night.job("A", params=today), night.job("B", params=today)
    night.alone(a, MONDAY)
    run = night.start(Member(b, after=External(a)))
    assert night.running(run) == set()
    night.alone(a)
    assert night.running(run) == {"B"}


def test_text_with_any_characters_is_matched(any_night):
    night, text = any_night, {"key": 'Zürich\\ "100%" a_b'}
    a, b = night.jobs("AB")
    night.alone(a, text)
    assert night.running(night.start(Member(b, after=External(a)), params=text)) == {"B"}


def test_a_job_of_another_app_is_matched_by_its_stored_definition(any_night, database_url):
    night = any_night
    run = night.start(Member(night.job("B", params=Day), after=External("A")), params=TUESDAY)
    with open_batch(database_url) as batch:
        other = Night(batch)
        a = other.job("A", params=Regional)
        for day, expected in ((MONDAY, set()), (TUESDAY, {"B"})):
            other.work(a.launch(day).id, "COMPLETED")
            assert night.running(run) == expected


@pytest.mark.parametrize("option", [{"same": ()}, {"within": timedelta(hours=1)}, {"where": lambda run, params: True}])
def test_any_other_way_of_choosing_replaces_the_default(night, option):
    a, b = night.job("A", params=Day), night.job("B", params=Day)
    night.alone(a, MONDAY)
    assert night.running(night.start(Member(b, after=External(a, **option)), params=TUESDAY)) == {"B"}


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_a_search_that_finds_nothing_reads_no_history(any_night):
    night, b = any_night, any_night.job("B")
    kinds = [(str, "region {}".format), (int, lambda n: 500 + n), (UUID, lambda n: UUID(int=(n + 9) << 100))]
    for number, (kind, make) in enumerate([*kinds, (Path, lambda n: Path(f"/in/file{n}x.csv"))]):
        a = night.job(f"A{number}", params=make_dataclass("Key", [("key", kind)]))
        pipeline = night.pipeline(f"P{number}", Member(b, after=External(a, same="key"), new=True))
        costs = []
        for history in (range(1), range(1, 6)):
            for each in history:
                night.alone(a, {"key": make(each)})
            run = pipeline.launch({"key": str(make(6))}, new=True)
            with counting(night.batch) as counts:
                night.settle()
            costs.append(counts["rows"])
            run.stop()
        assert costs[0] == costs[1]
        night.alone(a, {"key": make(6)})
        run = run.restart()
        night.end(run, "B")


@pytest.mark.parametrize("target", ["A", "Inner"])
def test_the_members_of_a_pipeline_count_from_its_launch(any_night, target):
    night = any_night
    close = night.pipeline("Close", night.pipeline("Inner", night.job("A")))
    reports = night.pipeline("Reports", Member(night.job("B"), after=External(target)))
    night.end(night.launch(close, MONDAY), "A")
    corrected, run = close.launch(MONDAY, new=True), reports.launch(MONDAY)
    advance(night, run)
    assert "which no worker has opened yet" in run.member("B").waiting_for[0]
    assert night.running(run) == set()
    night.end(corrected, "A")
    assert night.running(run) == {"B"}


def test_an_unopened_pipeline_holds_back_only_the_day_that_its_member_will_have(night):
    a = night.job("A", params=Day)
    close = night.pipeline("Close", Member(a, params=lambda params: {"day": params.day - timedelta(1)}), params=Day)
    reports = night.pipeline("Reports", Member(night.job("B"), after=External(a)))
    for day in (MONDAY, TUESDAY):
        night.alone(a, day)
    unopened = close.launch(TUESDAY, new=True).stop()
    monday, tuesday = (night.launch(reports, day) for day in (MONDAY, TUESDAY))
    assert (night.running(monday), night.running(tuesday)) == (set(), {"B"})
    unopened.abandon()
    assert night.running(monday) == {"B"}


def test_an_unopened_pipeline_of_another_app_is_waited_for_until_its_parameters_are_known(night, sqlite_url):
    with open_batch(sqlite_url) as batch:
        other = Night(batch)
        close = other.pipeline("Close", other.job("A"))
        other.end(other.launch(close, MONDAY), "A")
        later = close.launch(TUESDAY)
        run = night.pipeline("Reports", Member(night.job("B"), after=External("A"))).launch(MONDAY)
        advance(night, run)
        assert run.member("B").state == "WAITING"
        advance(other, later)
        assert night.running(run) == {"B"}


@pytest.mark.parametrize("target", ["P", "B"])
def test_the_nights_of_one_pipeline_take_turns_in_the_order_of_their_launch(any_night, target):
    night = any_night
    a, b = night.job("A", params=Day), night.job("B", params=Day)
    pipeline = night.pipeline("P", Member(a, after=External(target, unresolved="ignore")), Member(b, after=a))
    runs = [pipeline.launch({"day": f"2026-03-0{day}"}) for day in (1, 2, 3)]
    for expected in runs:
        assert [run for run in runs if night.running(run)] == [expected]
        night.end(expected, "A")
        night.end(expected, "B")


def ring(night, size, **options):
    names = [f"P{number}" for number in range(size)]
    members = [Member(night.job(f"J{number}"), after=External(names[number - 1], **options)) for number in range(size)]
    return [night.pipeline(name, member) for name, member in zip(names, members, strict=True)]


@pytest.mark.parametrize("opening", [(0, 1), (1, 0), *permutations(range(3))], ids=str)
def test_in_a_ring_of_pipelines_the_one_that_was_launched_first_goes_first(night, opening):
    runs = [pipeline.launch(MONDAY) for pipeline in ring(night, len(opening), unresolved="ignore")]
    for number in opening:
        advance(night, runs[number])
    for number, expected in enumerate(runs):
        assert [run for run in runs if night.running(run)] == [expected]
        night.end(expected, f"J{number}")


def test_runs_that_cannot_do_without_each_other_say_so(any_night):
    night = any_night
    first, second = (night.launch(pipeline, MONDAY) for pipeline in ring(night, 2))
    assert (first.status, night.states(first)) == ("FAILED", {"J0": "ERROR"})
    assert "which waits for this one" in first.error.message
    night.end(first.ignore("J0", "P1"), "J0")
    assert night.running(second) == {"J1"}


def test_pipelines_that_name_each_other_without_a_circle_wait_as_they_were_told(night):
    a, b, c = night.jobs("ABC")
    first = night.start(a, Member(c, after=External(b)), name="First")
    second = night.start(Member(b, after=External(a)), name="Second")
    for run, member in ((first, "A"), (second, "B"), (first, "C")):
        assert night.running(first) | night.running(second) == {member}
        night.end(run, member)


def test_a_circle_that_closes_when_an_alternative_is_lost_is_found(night):
    a, b, x = night.jobs("ABX")
    first = night.start(Member(a, after=External(b)), name="First", params=MONDAY)
    second = night.start(x, Member(b, after=AnyOf(x, External(a))), name="Second", params=MONDAY)
    assert night.states(first) == {"A": "WAITING"}
    night.end(second, "X", "FAILURE")
    second.cancel("X")
    assert night.states(first) == {"A": "ERROR"}
