"""`celery -A PROJECT flower`."""

import pytest

from batch_celery import Tasklet
from tests.flower.support import OpenForm, flower_process, text_of


@pytest.mark.slow
@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_flower_shows_and_restarts_a_job_in_djangos_database(batch, tmp_path):
    failed = batch.job("nightly", Tasklet("divide", lambda ctx: 1 / 0)).run()
    with flower_process(tmp_path, {}, app="tests.django.project.celery") as site:
        assert f"nightly #{failed.id} FAILED" in text_of(site.page("/batch"))
        page = OpenForm(site, f"/batch/executions/{failed.id}/restart").send().text
    assert f"Continues #{failed.id}" in text_of(page)
    assert [each.status for each in batch.executions()] == ["STARTING", "FAILED"]
