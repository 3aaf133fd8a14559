"""A visitor can do nothing in the Batch section that Flower would deny them."""

import base64
import re

import pytest
from flower.options import default_options
from tornado.web import create_signed_value

from batch_celery import Partitioned, Tasklet
from batch_celery.flower.actions.action import Action
from batch_celery.flower.routes import PAGES
from tests.flower.app import explode
from tests.flower.support import OpenForm

BASIC = {"basic_auth": ["ops:secret"]}
OAUTH = {"auth": ".*@example.com"}
ACTIONS = ("stop", "restart", "abandon")
ROUTES = {"/batch" + re.sub(r"\(\[.*?\)", "1", path).replace("(text|xlsx)", "text"): PAGES[path] for path in PAGES}
"""An address of every page, download and action."""
EVERY_ACTION = [address for address, page in ROUTES.items() if issubclass(page, Action)]


def basic(credentials):
    return {"Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}


def session(email):
    from flower.urls import settings

    return {"Cookie": f"user={create_signed_value(settings['cookie_secret'], 'user', email).decode()}"}


class Scene:
    """An execution that can be stopped, and one that can be restarted or abandoned."""

    def __init__(self, batch):
        self.batch = batch
        job = batch.job("payroll", Partitioned(Tasklet("pay", explode.fn), partitioner=lambda ctx, size: {"a": {}}))
        self.failed, self.queued = job.run(new=True), job.launch(new=True)
        failed = f"/batch/executions/{self.failed.id}"
        self.pages = ["/batch", failed, f"{failed}/skips", f"{failed}/steps/{self.failed.steps['pay'].id}"]
        self.pages += ["/batch/nodes", "/batch/pipelines"]

    def address(self, action):
        return f"/batch/executions/{(self.queued if action == 'stop' else self.failed).id}/{action}"

    @property
    def statuses(self):
        return [execution.status for execution in reversed(self.batch.executions())]

    def refusals(self, site, headers=None, **options):
        found = {site.post(address, headers, **options).status for address in EVERY_ACTION}
        assert self.statuses == ["FAILED", "STARTING"]
        return found


@pytest.fixture
def scene(sqlite_batch):
    return Scene(sqlite_batch)


@pytest.mark.parametrize(
    ("options", "visitor"),
    [(BASIC, {}), (BASIC, basic("ops:guess")), (OAUTH, {}), (OAUTH, session("someone@example.org"))],
)
def test_a_stranger_sees_and_does_nothing(scene, serve, options, visitor):
    site = serve(scene.batch, **options)
    flowers_answer = site.get("/tasks", visitor).status
    assert flowers_answer in (302, 401)
    for page in ROUTES:
        response = site.get(page, visitor)
        assert response.status == flowers_answer
        assert "payroll" not in response.text
    assert scene.refusals(site, visitor) <= {401, 403}


@pytest.mark.parametrize(("options", "visitor"), [(BASIC, basic("ops:secret")), (OAUTH, session("ops@example.com"))])
def test_someone_who_has_signed_in_sees_and_acts(scene, serve, options, visitor):
    site = serve(scene.batch, **options)
    assert {site.get(page, visitor).status for page in scene.pages} == {200}
    for action, execution in (("stop", scene.queued), ("abandon", scene.queued), ("restart", scene.failed)):
        home = f"/batch/executions/{execution.id}"
        assert f'href="{home}/{action}"' in site.page(home, visitor)
        OpenForm(site, f"{home}/{action}", visitor).send({"_confirmed": "true"})
        last = execution.history[-1]
        assert (last.action, last.by) == (action, "ops in Flower" if options is BASIC else "ops@example.com in Flower")
    assert scene.statuses == ["FAILED", "ABANDONED", "STARTING"]


@pytest.mark.parametrize(
    ("options", "visitor", "open_api", "status"),
    [
        ({}, {}, "false", 401),
        ({"read_only": True}, {}, "true", 403),
        (BASIC | {"read_only": True}, basic("ops:secret"), "false", 403),
        (OAUTH | {"read_only": True}, session("ops@example.com"), "false", 403),
    ],
)
def test_actions_are_off_wherever_flowers_api_is(scene, serve, monkeypatch, options, visitor, open_api, status):
    if "read_only" in options and "read_only" not in default_options:
        pytest.skip("This Flower has no read-only mode.")
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", open_api)
    site = serve(scene.batch, **options)
    assert site.post("/api/task/revoke/some-task", visitor).status == status
    assert scene.refusals(site, visitor) == {status}
    for execution in (scene.failed, scene.queued):
        page = site.page(f"/batch/executions/{execution.id}", visitor)
        assert "Actions are off" in page
        assert 'class="btn' not in page.partition('id="batch-content"')[2]
    assert {site.get(address, visitor).status for address in EVERY_ACTION} == {status}


@pytest.mark.parametrize(
    ("options", "visitor"), [({}, {}), (BASIC, basic("ops:secret")), (OAUTH, session("ops@example.com"))]
)
def test_another_site_cannot_act_or_read_through_a_visitors_browser(scene, serve, monkeypatch, options, visitor):
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    site = serve(scene.batch, **options)
    assert scene.refusals(site, visitor, token=False) == {403}
    for origin in ("cross-site", "same-site"):
        assert scene.refusals(site, visitor | {"Sec-Fetch-Site": origin}) == {403}
    assert {site.get(scene.address(action), visitor).status for action in ACTIONS} == {200}
    assert scene.statuses == ["FAILED", "STARTING"]
    headers = site.get("/batch", visitor).headers
    assert headers["Access-Control-Allow-Origin"] is None
    assert headers["Content-Security-Policy"] == "frame-ancestors 'self'"


def test_with_a_url_prefix_nothing_is_served_outside_it(scene, serve, monkeypatch):
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    site = serve(scene.batch, url_prefix="ops/flower")
    assert {site.get(page).status for page in [*scene.pages, "/metrics"]} == {404}
    assert scene.refusals(site) == {404}
    assert {site.get(f"/ops/flower{page}").status for page in scene.pages} == {200}
    assert "batch_up 1" in site.page("/ops/flower/metrics")
    moved_to = OpenForm(site, f"/ops/flower{scene.address('stop')}").send().headers["Location"]
    assert moved_to == f"/ops/flower/batch/executions/{scene.queued.id}"
