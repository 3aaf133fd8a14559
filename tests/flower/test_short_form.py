"""One pass through the pages and actions in a browser, on each broker and on MariaDB.

To cover another page, add a function with `@task`. They share one worker, one Flower and one database.
"""

import contextlib

import pytest
from celery import Celery

from batch_celery import Batch
from tests.flower.support import flower_process
from tests.flower.visitor import Visitor

TASKS = []
task = TASKS.append


@task
def launch_a_job_and_restart_it_with_another_parameter(visitor, batch):
    visitor.open("/batch/jobs")
    visitor.sees("Launch", "#job-settle")
    assert "No worker" not in visitor.text("#job-settle")
    visitor.click("#job-settle .btn")
    visitor.submit(day="2026-03-02", _reason="the file came late")
    visitor.sees("FAILED", "#status")
    visitor.click("#restart")
    visitor.submit(skip_bad="true")
    visitor.sees("COMPLETED", "#status")
    history = batch.executions("settle")[0].history
    assert [(each.action, each.reason) for each in history] == [("launch", "the file came late"), ("restart", None)]


@task
def stop_a_job_and_abandon_it(visitor, batch):
    visitor.open(f"/batch/executions/{batch.launch('trickle').id}")
    visitor.click("#stop")
    visitor.submit()
    visitor.click("#abandon")
    visitor.submit(_confirmed=True)
    visitor.sees("ABANDONED", "#status")


@task
def find_a_failure_and_a_skipped_item(visitor, batch):
    broken, split = batch.launch("broken", new=True).wait(60), batch.launch("split", new=True).wait(60)
    visitor.open("/batch")
    visitor.sees("no sums today", f"#unfinished #execution-{broken.id}")
    visitor.open(f"/batch/executions/{split.id}/skips?search=ODD")
    visitor.sees("2 of 2 skipped")


@task
def give_up_a_failed_member_and_let_its_dependent_run(visitor, batch):
    visitor.open(f"/batch/executions/{batch.launch('night').id}")
    visitor.sees("having ended FAILED", "#member-broken")
    visitor.click("#member-broken a")
    visitor.click("#cancel-broken")
    visitor.submit(_confirmed=True)
    visitor.sees("BLOCKED", "#troubled")
    visitor.click("#ignore-report")
    visitor.submit(_confirmed=True)
    visitor.sees("COMPLETED", "#member-report")


@task
def backfill_a_schedule_that_only_the_workers_have(visitor, batch):
    visitor.open("/batch/schedules")
    visitor.click('[data-action="backfill"]')
    for name, day in (("from", "2020-01-01"), ("to", "2021-12-31")):
        visitor.browser.execute_script("arguments[0].value = arguments[1]", visitor.find(f'[name="{name}"]'), day)
    visitor.click("#preview")
    visitor.submit()
    visitor.sees("2 of 2 completed")
    assert [each.params["year"] for each in batch.executions("yearly")] == [2021, 2020]


@pytest.mark.parametrize(("broker", "database"), [("redis", "sqlite"), ("rabbitmq", "mysql")])
def test_an_operators_tasks(request, broker, database, workers, browser, tmp_path):
    broker_url, database_url = (request.getfixturevalue(f"{name}_url") for name in (broker, database))
    env = {"CELERY_BROKER_URL": broker_url, "BATCH_DATABASE_URL": database_url}
    worker = workers.start("tests.flower.newer_app", env=env, wait=False, forked=True)
    with Celery(broker=broker_url, set_as_current=False) as app, flower_process(tmp_path, env) as site:
        app.conf.batch_database_url = database_url
        worker.wait_until_ready()
        with contextlib.closing(Batch(app)) as batch:
            for each in TASKS:
                each(Visitor(browser, site.url), batch)
        browser.get("about:blank")
