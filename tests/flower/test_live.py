"""`celery -A APP flower` beside a real worker."""

import contextlib
import subprocess
import sys

import pytest
from celery import Celery
from selenium.webdriver.common.by import By

from batch_celery import Batch
from tests.flower.app import ITEMS
from tests.flower.support import flower_process, text_of
from tests.flower.visitor import Visitor
from tests.support.processes import ROOT
from tests.support.waiting import wait_until

APP = "tests.flower.app"


@pytest.fixture
def env(request, sqlite_url):
    broker = "batch://" if request.param == "batch" else request.getfixturevalue(f"{request.param}_url")
    return {"CELERY_BROKER_URL": broker, "BATCH_DATABASE_URL": sqlite_url}


@pytest.fixture
def client(env):
    with Celery(broker=env["CELERY_BROKER_URL"], set_as_current=False) as app:
        app.conf.batch_database_url = env["BATCH_DATABASE_URL"]
        with contextlib.closing(Batch(app)) as batch:
            yield batch


@pytest.mark.parametrize("env", ["batch", "redis", "rabbitmq"], indirect=True)
def test_steps_and_partitions_appear_as_tasks(env, client, workers, tmp_path):
    worker = workers.start(APP, env=env, args=["-E"], wait=False, forked=True)
    with flower_process(tmp_path, env) as site:
        worker.wait_until_ready()
        wait_until(lambda: site.json("/api/workers?status=1").get(worker.name), what="a heartbeat")
        split, broken = client.launch("split").wait(60), client.launch("broken").wait(60)

        def ended():
            tasks = [task for task in site.json("/api/tasks").values() if task["name"] and task["started"]]
            return len([task for task in tasks if task["state"] in ("SUCCESS", "FAILURE")]) == 5 and tasks

        tasks = {(task["name"], task["args"]): task for task in wait_until(ended)}
        assert set(tasks) == {
            ("split.load", f"(execution={split.id})"),
            ("split.load", f"(execution={split.id}, partition='north')"),
            ("split.load", f"(execution={split.id}, partition='south')"),
            ("broken.prepare", f"(execution={broken.id})"),
            ("broken.explode", f"(execution={broken.id})"),
        }
        north = tasks["split.load", f"(execution={split.id}, partition='north')"]
        assert "'read': 10, 'written': 9, 'filtered': 0, 'skipped': 1" in north["result"]
        failed = tasks["broken.explode", f"(execution={broken.id})"]
        assert failed["state"] == "FAILURE"
        assert "in explode" in failed["traceback"]
        assert "no sums today" in failed["traceback"]
        assert f'href="/task/{north["uuid"]}"' in site.page(f"/batch/executions/{split.id}")
        assert f"{worker.name} pid {worker.pid} ACTIVE" in text_of(site.page("/batch/nodes"))
        assert (site.get("/broker").status == 302) == (env["CELERY_BROKER_URL"] == "batch://")
        assert site.metrics()['batch_nodes{status="ACTIVE"}'] == 1
        wait_until(lambda: "stats" in site.json(f"/api/workers?refresh=1&workername={worker.name}")[worker.name])


@pytest.mark.parametrize("env", ["batch"], indirect=True)
def test_celery_inspect_works_with_no_broker(env, workers, tmp_path):
    worker = workers.start(APP, env=env, forked=True)
    command = [sys.executable, "-m", "celery", "-A", APP, "inspect", "registered", "-d", worker.name, "-t", "30"]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, check=True)
    assert f"{worker.name}: OK" in done.stdout
    assert done.stderr == ""


@pytest.mark.parametrize("env", ["batch"], indirect=True)
def test_a_browser_follows_stops_and_restarts_a_job(env, client, workers, browser, tmp_path):
    def text(element_id):
        return browser.execute_script("return document.getElementById(arguments[0])?.innerText ?? ''", element_id)

    def written():
        return int(text("written").replace(",", "") or 0)

    def press(form_id):
        wait_until(lambda: text(form_id), what=f"the {form_id} button")
        browser.find_element(By.ID, form_id).click()
        wait_until(lambda: text("submit"), what="the form")
        browser.find_element(By.ID, "submit").click()

    worker = workers.start(APP, env=env, wait=False, forked=True)
    with flower_process(tmp_path, env, "--url-prefix=ops") as site:
        worker.wait_until_ready()
        browser.get(f"{site.url}/ops/")
        browser.get_log("browser")
        browser.find_element(By.LINK_TEXT, "Batch").click()
        browser.find_element(By.LINK_TEXT, "Executions").click()
        wait_until(lambda: "Nothing has run yet" in text("executions"))
        first = client.launch("trickle")
        wait_until(lambda: browser.find_elements(By.LINK_TEXT, f"trickle #{first.id}"))[0].click()

        seen = wait_until(written)
        wait_until(lambda: written() > seen and "items/s now" in text("rate"), what="the page to follow the job")
        press("stop")
        wait_until(lambda: text("status") == "STOPPED" and text("restart"))
        assert written() == first.counts.written < ITEMS

        (tmp_path / "hurry").touch()
        press("restart")
        wait_until(lambda: text("status") == "COMPLETED")
        assert written() + first.counts.written == ITEMS
        assert f"Continues #{first.id}" in text("batch-content")
        loaded = browser.execute_script("return performance.getEntriesByType('resource').map(each => each.name)")
        assert f"{site.url}/ops/batch/static/batch.css" in loaded
        assert all(address.startswith(f"{site.url}/ops/") for address in loaded)
        assert browser.get_log("browser") == []

        broken = client.launch("broken").wait(60)
        browser.get(f"{site.url}/ops/batch/executions/{broken.id}")
        press("abandon")
        assert broken.status == "FAILED"
        browser.find_element(By.ID, "confirmed").click()
        browser.find_element(By.ID, "submit").click()
        wait_until(lambda: text("status") == "ABANDONED")
        browser.get("about:blank")


@pytest.mark.parametrize("env", ["batch"], indirect=True)
def test_terminate_on_the_threads_pool_stops_the_job(env, client, workers, browser, tmp_path):
    worker = workers.start(APP, env=env, args=["-E"], pool="threads", wait=False, forked=True)
    with flower_process(tmp_path, env) as site:
        worker.wait_until_ready()
        wait_until(lambda: site.json("/api/workers?status=1").get(worker.name), what="a heartbeat")
        execution, visitor = client.launch("trickle"), Visitor(browser, site.url)
        wait_until(lambda: execution.counts.written, what="a first commit")
        task_id = execution.steps["count"].task_id
        wait_until(lambda: site.json("/api/tasks").get(task_id, {}).get("state") == "STARTED", what="the task to show")

        visitor.open(f"/task/{task_id}")
        visitor.click("#task-terminate")
        assert execution.wait(60).status == "STOPPED" and execution.counts.written < ITEMS

        visitor.open(f"/batch/executions/{execution.id}")
        visitor.sees("Celery's terminate", "#history")
        (tmp_path / "hurry").touch()
        visitor.click("#restart")
        visitor.submit()
        visitor.sees("COMPLETED", "#status")
        assert client.executions("trickle")[0].steps["count"].totals.written == ITEMS
        browser.get("about:blank")
