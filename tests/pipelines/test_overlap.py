"""Runs of one pipeline that must not overlap, and circles that pass through a job's step."""

from datetime import timedelta

import pytest

from batch_celery import JobStep
from batch_celery.pipelines import External, Member
from tests.pipelines.test_lifecycle import MONDAY, TUESDAY, Day

WEDNESDAY = {"day": "2026-03-04"}


def two_jobs(night, after):
    a, b = night.job("A", params=Day), night.job("B", params=Day)
    return night.pipeline("P", Member(a, after=after), Member(b, after=a), params=Day)


def take_turns(night, runs):
    for expected in runs:
        assert [run for run in runs if night.running(run)] == [expected]
        night.end(expected, "A")
        assert [run for run in runs if night.running(run)] == [expected]
        night.end(expected, "B")
    assert {run.status for run in runs} == {"COMPLETED"}


@pytest.mark.parametrize("days", [[MONDAY], [MONDAY, TUESDAY, WEDNESDAY]], ids=["alone", "queued"])
@pytest.mark.parametrize("target", ["P", "B"])
def test_by_default_the_first_night_goes_ahead_and_the_others_follow(any_night, target, days):
    pipeline = two_jobs(any_night, External(target))
    take_turns(any_night, [pipeline.launch(day) for day in days])


@pytest.mark.parametrize("option", [{"unresolved": "defer"}, {"within": 60}, {"where": lambda run, params: True}])
def test_a_first_night_that_asks_for_more_waits(night, option):
    assert night.states(two_jobs(night, External("B", **option)).launch(MONDAY))["A"] == "WAITING"


def test_an_own_job_that_does_not_wait_for_the_dependent_is_waited_for(night):
    a, b = night.jobs("AB")
    assert night.running(night.start(a, Member(b, after=External(a)))) == {"A"}


@pytest.mark.parametrize("unresolved", ["defer", "ignore"])
@pytest.mark.parametrize("target", ["P", "B"])
def test_a_night_waits_for_the_day_before_even_if_that_was_launched_later(night, target, unresolved):
    day_before = External(target, where=lambda run, me: run.params.day == me.day - timedelta(1), unresolved=unresolved)
    pipeline = two_jobs(night, day_before)
    monday = night.launch(pipeline, MONDAY)
    if unresolved == "defer":
        monday.ignore("A", target)
    take_turns(night, [monday])
    wednesday, tuesday = pipeline.launch(WEDNESDAY), pipeline.launch(TUESDAY)
    take_turns(night, [tuesday, wednesday])


def test_nights_that_choose_with_a_condition_still_take_turns(night):
    pipeline = two_jobs(night, External("P", where=lambda run, params: True, unresolved="ignore"))
    take_turns(night, [pipeline.launch(day) for day in (MONDAY, TUESDAY, WEDNESDAY)])


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
@pytest.mark.parametrize("target", ["P", "B"])
def test_a_night_whose_launch_commits_late_waits_for_the_one_that_went_ahead(any_night, target):
    night = any_night
    pipeline = two_jobs(night, External(target, unresolved="ignore"))
    take_turns(night, [pipeline.launch(MONDAY)])
    with night.batch.repository.main.transaction() as connection:
        tuesday = pipeline.launch(TUESDAY, connection=connection)
        wednesday = night.launch(pipeline, WEDNESDAY)
    take_turns(night, [wednesday, tuesday])


def test_a_circle_through_a_pipeline_that_a_step_launched_is_reported(any_night):
    night = any_night
    inner = night.pipeline("Inner", Member(night.job("A"), after=External("B")))
    wrapper = night.batch.job("wrapper", JobStep("inner", inner))
    run = night.start(wrapper, Member(night.job("B"), after=wrapper))
    while due := night.ready():
        night.perform(due[0], "SUCCESS", None)
    assert (run.status, night.ran) == ("FAILED", [])
    assert "which waits for this one" in night.batch.executions("Inner")[0].error.message
