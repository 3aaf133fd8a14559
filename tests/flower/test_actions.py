"""A form is carried out at most once, and only while it is true."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from batch_celery.engine.receipts import turn
from batch_celery.errors import RepositoryUnavailable
from batch_celery.flower.actions import controls
from batch_celery.repository.columns import now
from batch_celery.repository.schema import receipts
from tests.flower.app import explode
from tests.flower.support import OpenForm, text_of

pytestmark = pytest.mark.usefixtures("open_api")


def test_a_form_that_is_sent_many_times_to_two_flowers_acts_once(batch, serve):
    failed = batch.job("nightly", explode).run()
    sites = [serve(batch), serve(batch)]
    form = OpenForm(sites[0], f"/batch/executions/{failed.id}/restart")
    with ThreadPoolExecutor(4) as threads:
        pages = list(threads.map(lambda site: form.send({"_reason": "the share is back"}, site=site), sites * 2))
    restarted, _ = batch.executions()
    assert [page.headers["Location"] for page in pages].count(f"/batch/executions/{restarted.id}") == 1
    assert sum("had already been sent" in page.text for page in pages) == 3
    assert [(each.action, each.by, each.reason) for each in failed.history[1:]] == [
        ("restart", "somebody in Flower", "the share is back")
    ]

    again = form.send(site=serve(batch)).text
    assert "It was carried out once" in again
    assert f'href="/batch/executions/{restarted.id}">See the result' in again


def test_of_two_forms_that_are_sent_at_once_the_second_is_stale(batch, serve, monkeypatch):
    def perform(action, values, *path):
        with contextlib.suppress(threading.BrokenBarrierError):
            both_passed_the_check.wait()
        return abandon(action, values, *path)

    both_passed_the_check, abandon = threading.Barrier(2, timeout=0.3), controls.Abandon.perform
    monkeypatch.setattr(controls.Abandon, "perform", perform)
    failed = batch.job("nightly", explode).run()
    forms = [OpenForm(serve(batch), f"/batch/executions/{failed.id}/abandon") for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        pages = list(threads.map(lambda form: form.send({"_confirmed": "true"}).text, forms))
    assert both_passed_the_check.broken
    assert sorted("is ABANDONED, so there is nothing to abandon" in page for page in pages) == [False, True]


def test_a_flower_that_died_in_an_action_holds_up_the_next_for_a_minute(sqlite_batch, serve, monkeypatch):
    monkeypatch.setattr("batch_celery.engine.receipts._PATIENCE", 0.2)
    failed, site = sqlite_batch.job("nightly", explode).run(), serve(sqlite_batch)
    home = f"/batch/executions/{failed.id}"
    with turn(sqlite_batch.repository, home):
        assert "still under way" in OpenForm(site, f"{home}/restart").send().text
        with sqlite_batch.repository.connect_live() as connection:
            connection.execute(receipts.update().values(created_at=now(-61.0)))
        assert "STARTING" in text_of(OpenForm(site, f"{home}/restart").send().text)


@pytest.mark.parametrize("action", ["restart", "abandon"])
def test_a_stale_form_says_what_happened_with_a_link(sqlite_batch, serve, action):
    failed, site = sqlite_batch.job("nightly", explode).run(), serve(sqlite_batch)
    form = OpenForm(site, f"/batch/executions/{failed.id}/{action}")
    other = failed.restart().stop()
    told = f'#{failed.id} was restarted as <a href="/batch/executions/{other.id}">execution {other.id}</a>'
    refused = form.send({"_confirmed": "true"})
    assert told in refused.text
    assert refused.headers["Location"].startswith("/batch/receipts/")
    assert told in site.get(form.path).text
    assert [each.status for each in sqlite_batch.executions()] == ["STOPPED", "FAILED"]


def test_a_form_is_stale_once_its_history_has_moved_on(sqlite_batch, serve, monkeypatch):
    monkeypatch.setattr(controls, "unfinished", lambda execution, verb: execution)
    failed = sqlite_batch.job("nightly", explode).run()
    form = OpenForm(serve(sqlite_batch), f"/batch/executions/{failed.id}/abandon")
    failed.restart(by="the night shift")
    assert "The last action was restart, by the night shift at" in form.send({"_confirmed": "true"}).text


def test_what_cannot_be_undone_needs_a_tick(sqlite_batch, serve):
    failed = sqlite_batch.job("nightly", explode).run()
    site, path = serve(sqlite_batch), f"/batch/executions/{failed.id}/abandon"
    assert site.post(path).status == 400
    refused = OpenForm(site, path).send({"_reason": "<b>bad day"})
    assert (refused.status, failed.status) == (400, "FAILED")
    assert "Tick this box" in refused.text
    assert 'value="&lt;b&gt;bad day"' in refused.text
    assert "ABANDONED" in text_of(OpenForm(site, path).send({"_confirmed": "true"}).text)


def test_a_request_that_was_cut_short_is_not_repeated(sqlite_batch, serve, monkeypatch):
    tries = threading.Semaphore(0)

    def lose_the_answer(*_):
        tries.release()
        raise RepositoryUnavailable("The connection was lost.")

    monkeypatch.setattr(controls.Restart, "perform", lose_the_answer)
    failed = sqlite_batch.job("nightly", explode).run()
    form = OpenForm(serve(sqlite_batch), f"/batch/executions/{failed.id}/restart")
    assert form.send().status == 503
    assert "still running, or was cut short" in text_of(form.send().text)
    assert [tries.acquire(blocking=False) for _ in range(2)] == [True, False]


def test_a_form_expires_before_its_receipt_is_deleted(sqlite_batch, serve):
    job, site = sqlite_batch.job("nightly", explode), serve(sqlite_batch)
    first, second = (OpenForm(site, f"/batch/executions/{job.launch(new=True).id}/stop") for _ in range(2))
    assert "over a day old" in first.send({"_token": f"{time.time() - 90_000:.0f}-{'a' * 32}"}).text
    assert first.send({"_token": "1"}).status == 400
    assert {each.status for each in sqlite_batch.executions()} == {"STARTING"}
    first.send()
    with sqlite_batch.repository.connect_live() as connection:
        connection.execute(receipts.update().values(created_at=now(-180_000.0)))
    second.send()
    with sqlite_batch.repository.connect_live() as connection:
        assert connection.scalars(sa.select(receipts.c.token)).all() == [second.values["_token"]]
        connection.execute(receipts.update().values(created_at=now(-180_000.0)))
        sqlite_batch.purge(0)
        assert connection.scalars(sa.select(receipts.c.token)).all() == []


def test_a_lost_cookie_and_a_wrong_address_are_explained(sqlite_batch, serve):
    execution, site = sqlite_batch.job("nightly", explode).launch(), serve(sqlite_batch)
    form = OpenForm(site, f"/batch/executions/{execution.id}/stop")
    del form.headers["Cookie"]
    refused = form.send()
    assert (refused.status, execution.status) == (403, "STARTING")
    assert "lost or blocked" in refused.text
    assert f'href="{form.path}">Open the form again' in refused.text
    assert "There is no such page." in site.get("/batch/nodes/7").text
    assert "takes no POST request" in site.post("/batch/nodes").text
    assert {site.get(path).status for path in ("/batch/", "/batch/nodes/", f"{form.path}/")} == {200}
