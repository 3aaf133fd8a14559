"""Pipelines that version 0.1.0 stored go on."""

from pathlib import Path

import pytest

from batch_celery.pipelines import PipelineExecution
from tests.pipelines import released


@pytest.fixture
def stored(night):
    """Defines the app, and gives the stored run of one of its pipelines."""
    with night.batch.repository.read() as connection:
        connection.connection.executescript(Path(released.__file__).with_suffix(".sql").read_text())

    def find(name, **options):
        released.define(night.batch, night.ran, **options)
        return PipelineExecution.of(night.batch.executions(name)[0])

    return find


def drain(night):
    while due := night.ready():
        night.perform(due[0], None, None)


def test_a_waiting_pipeline_takes_the_run_that_it_would_have_taken(night, stored):
    run = stored("waiting")
    assert run.member("report").waiting_for == ["a run of audit to finish; there is none yet"]
    night.batch.jobs["audit"].launch({"day": "2026-02-28"})
    drain(night)
    assert (run.status, night.ran) == ("COMPLETED", ["audit", "report"])


@pytest.mark.parametrize(("added", "expected"), [(False, ["post"]), (True, ["post", "mail"])])
def test_a_failed_pipeline_is_restarted_with_the_external_run_that_it_had(night, stored, added, expected):
    run = stored("failed", added=added).restart()
    drain(night)
    assert (run.status, night.ran) == ("COMPLETED", expected)


def test_an_operator_carries_a_failed_pipeline_on(night, stored):
    run = stored("failed").rerun("post")
    drain(night)
    assert (run.status, night.ran) == ("COMPLETED", ["post"])
