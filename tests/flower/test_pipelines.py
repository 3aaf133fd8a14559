"""The pages of pipelines."""

import re

from batch_celery.pipelines import Member, Pipeline
from tests.flower.app import explode, prepare
from tests.flower.support import text_of
from tests.support.waiting import wait_until


def test_a_failed_pipeline_shows_what_each_member_waits_for(batch, serve):
    orders, payments, report = batch.job("orders", prepare), batch.job("<i>", explode), batch.job("report", prepare)
    extract = Pipeline(batch, "extract", [orders, Member(payments, after=orders)])
    run = Pipeline(batch, "night", [extract, Member(report, after=payments)]).run()
    site = serve(batch)

    assert re.findall(r'id="execution-(\d+)"', site.page("/batch/pipelines")) == [str(run.id)]
    page = site.page(f"/batch/executions/{run.id}")
    text = text_of(page)
    assert "Members 1 of 4 settled" in text
    assert f"extract/orders FINAL COMPLETED #{run.member('orders').execution_id}" in text
    assert f"FINISHED FAILED #{run.member('<i>').execution_id} a rerun, having ended FAILED" in text
    assert "report WAITING extract/&lt;i&gt; to finish" in text
    assert "<i>" not in page
    assert re.findall(r'<g class="member (\w+)"', page) == ["FINAL", "FAILED", "idle"]
    assert page.count('class="edge"') == 2


def test_a_large_pipeline_is_paged_with_the_unsettled_members_first(sqlite_batch, serve, monkeypatch):
    monkeypatch.setattr("batch_celery.flower.guards.Page.page_size", 2)
    jobs = [sqlite_batch.job(name, explode if name == "c" else prepare) for name in "abc"]
    home, site = f"/batch/executions/{Pipeline(sqlite_batch, 'night', jobs).run().id}", serve(sqlite_batch)
    assert re.findall(r'id="member-(\w)"', site.page(home)) == ["c", "a"]
    assert re.findall(r'id="member-(\w)"', site.page(f"{home}?offset=2")) == ["b"]


def test_a_pipeline_on_a_timer_says_so_raises_no_alarm_and_can_be_stopped(
    sqlite_batch, sqlite_url, workers, serve, monkeypatch
):
    """Flower's app does not have this pipeline's code."""
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    workers.start("tests.flower.app", env={"BATCH_DATABASE_URL": sqlite_url}, forked=True)
    run, site = sqlite_batch.launch("night"), serve(sqlite_batch)
    wait_until(lambda: "waits for its rerun at" in site.page("/batch/pipelines"))
    assert "report waits for broken to finish." in site.page("/batch/pipelines")
    assert site.page(f"/batch/executions/{run.id}").count("broken to finish") == 1
    wait_until(lambda: site.metrics()["batch_waiting_units"] == 0, timeout=20)
    assert site.post(f"/batch/executions/{run.id}/stop").status == 303
    assert run.wait(60).status == "STOPPED"
