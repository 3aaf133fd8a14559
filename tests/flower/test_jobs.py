"""The Jobs page, and the forms that launch and restart."""

import enum
import re
from dataclasses import dataclass, field
from datetime import date, timedelta
from decimal import Decimal
from typing import Annotated, Literal

import pytest
import sqlalchemy as sa
from pydantic import BaseModel, Field, SecretStr

from batch_celery import Chunk, Flow, Limit, NotIdentifying, Param, Tasklet
from batch_celery.engine import definitions
from batch_celery.items import CsvReader
from batch_celery.pipelines import Pipeline
from batch_celery.repository.schema import executions
from tests.conftest import open_batch
from tests.flower.app import discard, explode, prepare
from tests.flower.support import OpenForm, text_of

pytestmark = pytest.mark.usefixtures("open_api")


class Speed(enum.Enum):
    SLOW, FAST = 1, 2


class Close(BaseModel):
    day: date = Field(description="The day to close")
    book: Literal["main", "<i>"] = "main"
    speed: Speed = Speed.SLOW
    accounts: list[int] = [1]
    note: str | None = "none"
    separator: str = "\r\n"
    rate: Decimal = Decimal("1.50")
    grace: timedelta = timedelta(hours=1)
    workers: Annotated[int, Field(gt=0), NotIdentifying] = 4
    skip_bad: Annotated[bool, NotIdentifying] = False
    pin: Annotated[SecretStr | None, NotIdentifying] = None
    api_token: Annotated[str, NotIdentifying] = "hunter0"
    conn: Annotated[dict, NotIdentifying] = {"password": "hunter1"}


def deploy(batch):
    """As a worker does when it starts."""
    graphs = {name: job.graph for name, job in batch.jobs.items()}
    batch.repository.transact(lambda tx: definitions.register(tx, graphs))


def errors(page):
    found = re.findall(r'name="(\w+)"[^>]*aria-invalid.*?batch-error">(.*?)</div>', page.text, re.S)
    assert page.status == 400
    return dict(found)


@pytest.fixture(params=["the same code", "no code", "older code"])
def flower(request, sqlite_url, serve):
    """A Flower beside workers that have the job `close`, with the parameters `Close`."""

    @dataclass
    class Older:
        day: date

    with open_batch(sqlite_url) as batch:
        if request.param != "no code":
            batch.job("close", explode, params=Close if request.param == "the same code" else Older)
        yield serve(batch)


@pytest.fixture
def close(sqlite_batch):
    job = sqlite_batch.job("close", explode, params=Close)
    deploy(sqlite_batch)
    return job


def test_a_launch_form_has_the_workers_types_defaults_and_errors(close, flower):
    form = OpenForm(flower, "/batch/jobs/launch?job=close")
    assert 'type="date"' in form.page
    assert '<option value="&lt;i&gt;"' in form.page
    shown = {"book": "main", "accounts": "[1]", "rate": "1.50", "skip_bad": "false", "api_token": "", "conn": ""}
    assert shown.items() <= form.values.items()

    def send(**values):
        page = OpenForm(flower, form.path).send(values)
        assert "hunter" not in page.text + form.page
        return page

    assert errors(send()) == {"day": "This is required."}
    assert list(errors(send(day="2026-03-02", accounts="1, 2", rate="1,5", workers=""))) == [
        "accounts",
        "rate",
        "workers",
    ]
    refused = send(day="2026-02-30", rate="a lot", pin="hunter2", note="ftp://me:hunter3@bank")
    assert list(errors(refused)) == ["day", "note", "rate", "pin"]
    assert errors(refused)["pin"] == "Enter this again. Secrets are not sent back."
    assert 'value="a lot"' in refused.text
    assert close.batch.executions() == []

    send(day="2026-03-02", accounts="[7, 8]", note="", skip_bad="true", pin="hunter2", speed="1", _reason="late file")
    (launched,) = close.batch.executions()
    given = {"day": "2026-03-02", "accounts": [7, 8], "note": None, "skip_bad": True, "pin": "hunter2"}
    expected = close.params.check(given)
    assert (dict(launched.params), launched.record.params_key) == (expected.values, expected.key)
    assert launched.history[0].reason == "late file"

    running = send(day="2026-03-02", accounts="[7, 8]", note="")
    assert running.headers["Location"].startswith("/batch/receipts/")
    launched.stop()
    assert f"already running, as execution {launched.id}" in text_of(flower.page(running.headers["Location"]))
    assert close.batch.executions() == [launched]


def test_a_restart_changes_what_does_not_identify_and_keeps_secrets(close, flower):
    failed = close.run({"day": "2026-03-02", "pin": "hunter2", "api_token": "hunter3", "workers": 9})
    form = OpenForm(flower, f"/batch/executions/{failed.id}/restart")
    assert [name for name in form.values if name[0] != "_"] == ["workers", "skip_bad", "pin", "api_token", "conn"]
    assert "day 2026-03-02" in text_of(form.page)
    assert "hunter" not in form.page
    assert list(errors(OpenForm(flower, form.path).send({"workers": "many"}))) == ["workers"]

    page = form.send({"skip_bad": "true", "day": "2026-03-03"})
    restarted, _ = close.batch.executions()
    assert dict(restarted.params) == dict(failed.params) | {"skip_bad": True}
    assert restarted.record.instance_id == failed.record.instance_id
    assert "hunter" not in page.text + flower.page("/batch/executions")

    OpenForm(flower, f"/batch/executions/{restarted.stop().id}/restart").send({"pin": "hunter4"})
    assert close.batch.executions()[0].params.pin.get_secret_value() == "hunter4"


def test_the_jobs_own_validators_run_here_or_else_on_the_worker(close, sqlite_url, serve):
    values = {"day": "2026-03-02", "workers": "0"}
    form = OpenForm(serve(close.batch), "/batch/jobs/launch?job=close")
    assert "The day to close" in form.page
    assert "greater than 0" in errors(form.send(values))["workers"]
    with open_batch(sqlite_url) as bare:
        OpenForm(serve(bare), form.path).send(values)
    assert not close.batch.executions()[0].record.params_checked


def test_a_launch_and_a_restart_follow_the_workers_flow(sqlite_batch, sqlite_url, serve):
    failed = sqlite_batch.job("pay", Flow(prepare, explode)).run()
    site = serve(sqlite_batch)
    with open_batch(sqlite_url) as workers:
        workers.job("pay", Flow(prepare, Tasklet("audit", print), explode))
        deploy(workers)
    OpenForm(site, f"/batch/executions/{failed.id}/restart").send()
    OpenForm(site, "/batch/jobs/launch?job=pay").send({"_new": "true"})
    assert ["audit" in each.graph["steps"] for each in sqlite_batch.executions()] == [True, True, False]


def test_a_form_from_before_a_deploy_is_stale(close, sqlite_url, serve):
    @dataclass
    class Newer:
        day: date
        stamp: str = field(default_factory=str)

    form = OpenForm(serve(close.batch), "/batch/jobs/launch?job=close")
    with open_batch(sqlite_url) as workers:
        workers.job("close", explode, params=Newer)
        deploy(workers)
    assert "Things have changed" in form.send({"day": "2026-03-02"}).text
    assert close.batch.executions() == []


def test_a_job_without_a_model_takes_any_parameters_and_a_new_instance_is_launched_once(sqlite_batch, serve, tmp_path):
    (path := tmp_path / "day.csv").write_text("id\n1\n")
    job = sqlite_batch.job("a/b & c", Chunk("load", CsvReader(Param("path")), discard))
    done, site = job.run({"path": str(path), "shop": "a b", "sizes": [1]}), serve(sqlite_batch)
    address, values = "/batch/jobs/launch?job=a%2Fb+%26+c", {"path": str(path), "_parameters": "shop=a b\r\nsizes:=[1]"}
    assert list(errors(OpenForm(site, address).send(values | {"_parameters": "shop"}))) == ["_parameters"]
    refused = text_of(OpenForm(site, address).send(values).text)
    assert f"has already completed, as execution {done.id} . A new instance, with the box below" in refused
    form = OpenForm(site, address)
    for _ in range(2):
        form.send(values | {"_new": "true"})
    assert [each.params for each in sqlite_batch.executions()] == [done.params] * 2
    assert "Did you mean" in site.get("/batch/jobs/launch?job=a%2Fb+c").text


def test_a_restart_offers_to_accept_a_changed_file(sqlite_batch, serve, tmp_path):
    (path := tmp_path / "day.csv").write_text("id\n1\n")
    job = sqlite_batch.job("load", Flow(Chunk("load", CsvReader(path), discard), explode))
    site = serve(sqlite_batch)
    assert "Accept changed files" not in site.page(f"/batch/executions/{job.run().id}/restart")
    path.write_text("id\n22\n")
    OpenForm(site, f"/batch/executions/{job.run().id}/restart").send({"_accept_changed_files": "true"})
    with sqlite_batch.repository.read() as connection:
        positions = connection.scalars(sa.select(executions.c.position).order_by(executions.c.id))
        assert [each.get("accepts_changed_files", False) for each in positions] == [False, False, True]


def test_the_jobs_page(close, sqlite_url, serve, monkeypatch):
    failed = close.run({"day": "2026-03-02"})
    with open_batch(sqlite_url) as batch:
        limits = [Limit(1, per="shop"), Limit(3, name="bank")]
        batch.job("<i>", prepare, limits=limits).schedule("0 23 * * *", params={"shop": 1}, timezone="Europe/Berlin")
        site = serve(batch)
        text = text_of(site.page("/batch/jobs"))
        assert (
            "&lt;i&gt; 0 23 * * * (Europe/Berlin) begins when a worker has it 1 at once for each shop "
            "3 at once shared as bank Never run No worker has it Launch… close day, book,"
        ) in text
        assert f"#{failed.id} FAILED" in text
        batch.schedules.sync("<i>")
        batch.launcher.run_errands(every=True)
        assert re.search(r"Berlin\) next \S+ 2[12]:00:00 UTC", text_of(site.page("/batch/jobs")))
        batch.schedules.pause("<i>")
        assert "Berlin) paused" in text_of(site.page("/batch/jobs"))
        assert re.findall('id="job-(.*)"', site.page("/batch/jobs?search=CLO")) == ["close"]
        monkeypatch.setattr("batch_celery.flower.guards.Page.page_size", 1)
        assert re.findall('id="job-(.*)"', site.page("/batch/jobs?offset=1")) == ["close"]
        monkeypatch.delenv("FLOWER_UNAUTHENTICATED_API")
        assert "Launch…" not in site.page("/batch/jobs")
        assert site.post("/batch/jobs/launch?job=close").status == 401


def test_a_members_form_says_which_run_it_is_about(sqlite_batch, serve):
    run = Pipeline(sqlite_batch, "night", [sqlite_batch.job("load", explode)]).run({"day": "2026-03-02", "token": "x1"})
    form = OpenForm(serve(sqlite_batch), f"/batch/executions/{run.id}/cancel?member=load")
    assert f"Pipeline night #{run.id} Parameters day=2026-03-02 token=*** Status FAILED" in text_of(form.page)
