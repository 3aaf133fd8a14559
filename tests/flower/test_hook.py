"""What the hook relies on in Flower, and what happens when that is not so."""

import importlib
import subprocess
import sys

from celery import Celery

from tests.flower.support import flower_thread


def python(code, tmp_path):
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


MAKE_BATCH = """
import sys, celery, batch_celery
app = celery.Celery(broker="batch://")
batch_celery.Batch(app)
"""


def test_flowers_own_pages_link_to_the_section_once(sqlite_batch, serve):
    site = serve(sqlite_batch)
    for path in ("/", "/tasks", "/batch"):
        assert site.page(path).count('href="/batch" >Batch</a>' if path != "/batch" else '"page">Batch</a>') == 1


def test_a_process_pays_nothing_until_flower_serves_and_flower_may_be_imported_late(tmp_path):
    late = """
app.loader.import_default_modules()
assert not {"flower", "tornado", "prometheus_client"} & set(sys.modules)
import flower.app
application = flower.app.Flower(capp=app)
assert application.start.attaches_batch
assert "batch_celery.flower.routes" not in sys.modules
"""
    python(MAKE_BATCH + late, tmp_path)


def test_a_flower_without_the_method_leaves_the_app_working_and_logs_why(tmp_path):
    log = python("import flower.app; del flower.app.Flower.start" + MAKE_BATCH, tmp_path).stderr
    assert "Flower runs without its Batch section" in log
    assert "has no attribute 'start'" in log


def test_flower_starts_and_logs_why_when_its_templates_have_changed(sqlite_batch, serve, monkeypatch, caplog):
    monkeypatch.setattr("batch_celery.flower.theme._END_OF_TABS", "</menu>")
    site = serve(sqlite_batch)
    assert ">Batch<" not in site.page("/tasks")
    assert site.get("/batch").status == 404
    assert "navbar.html has no list of tabs" in caplog.text


def test_flower_starts_for_an_app_that_has_no_batch(caplog, request):
    # As under `celery flower`, Flower is imported first. Only then does making a Batch install the hook.
    importlib.import_module("flower.app")
    request.getfixturevalue("sqlite_batch")
    with Celery("plain", broker="memory://", set_as_current=False) as app, flower_thread(app) as site:
        assert ">Batch<" not in site.page("/tasks")
    assert "'plain' has no batch jobs" in caplog.text
