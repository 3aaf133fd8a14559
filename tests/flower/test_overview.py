"""The first screen, and finding an execution in the list."""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from urllib.parse import urlencode

from batch_celery import Flow, JobStep, Limit, Tasklet, Wait
from batch_celery.alerts.tables import deadlines
from batch_celery.cluster import nodes
from batch_celery.model.step_keys import step_key
from batch_celery.pipelines import Member, Pipeline
from batch_celery.repository import schema
from batch_celery.repository.columns import now
from tests.flower.app import explode, load, prepare
from tests.flower.support import text_of
from tests.flower.test_pages import change, follow, lose_an_attempt
from tests.schedules.conftest import nights  # noqa: F401
from tests.waiting.crank import Crank


def section(page, name):
    found = re.search(rf'(?s)<section[^>]* id="{name}">(.*?)</section>', page)
    return " ".join(re.sub(r"<[^>]*>", " ", found[1]).split()) if found else ""


def listed(page):
    return [int(each) for each in re.findall(r'id="execution-(\d+)"', page)]


def add_node(batch, name, **columns):
    """A row such as a worker's heartbeat keeps."""
    jobs = {
        name: [step_key(step, spec["kind"], None) for step, spec in job.graph["steps"].items()]
        for name, job in batch.jobs.items()
    }
    row = {"pid": 1, "is_worker": True, "status": "ACTIVE", "slots": 1, "busy": 0, "queues": [], "takes_default": True}
    nodes.register(batch.repository, name, name=name, **{**row, "jobs": jobs, **columns})


def test_a_failure_needs_me_until_it_is_restarted_or_abandoned(batch, serve, monkeypatch):
    def fail_first(ctx):
        if ctx.params["day"] not in seen:
            seen.add(ctx.params["day"])
            raise OSError("the share is not mounted")

    seen, site = set(), serve(batch)
    monkeypatch.setattr("batch_celery.flower.pages.overview._ROWS", 2)
    assert "Nothing needs you" in site.page("/batch")
    job = batch.job("nightly", Tasklet("send", fail_first))
    mended, given_up, *left = (job.run({"day": day}) for day in range(4))
    parent = batch.job("parent", JobStep("child", batch.job("child", explode))).run()
    restart = mended.restart(here=True)
    given_up.abandon()

    pages = list(follow(site, "/batch"))
    assert [listed(page) for page in pages] == [[parent.id, left[1].id], [left[0].id]]
    assert section(pages[0], "figures") == "Not restarted 3 Late 0 Blocked 0 Without a worker 0"
    assert listed(site.page("/batch?of=parent")) == [parent.id]
    assert f"day=0 Restarted, now #{restart.id} COMPLETED OSError" in text_of(site.page("/batch/executions"))
    assert site.get("/batch?job=nightly").headers["Location"] == "/batch/executions?job=nightly"


def test_late_runs_and_work_without_a_worker_need_me(batch, serve):
    job = batch.job("payroll", Tasklet("pay", lambda ctx: None, queue="bank"), deadline=3600, limits=[Limit(2)])
    done, late, _, held = job.run({"day": 0}), *(job.launch({"day": day}) for day in (1, 2, 3))
    missed = deadlines.c.instance_id.in_([done.record.instance_id, late.record.instance_id])
    change(batch, deadlines.update().where(missed).values(deadline_at=now(-600.0), is_met=False))
    add_node(batch, "web-1")
    site = serve(batch)
    page = site.page("/batch")

    assert section(page, "figures") == "Not restarted 0 Late 1 Blocked 0 Without a worker 2"
    assert f"payroll #{late.id} STARTING day=1" in section(page, "late")
    for text in (section(page, "unattended"), section(site.page("/batch/nodes"), "waiting")):
        assert f"payroll #{late.id} and 1 more pay bank 2 " in text
        assert "no live worker listens to the queue &#x27;bank&#x27;" in text
    assert f"#{held.id} STARTING day=3 Held back by a limit" in section(page, "running")
    assert "MISSED" in site.page(f"/batch/executions/{late.id}")
    page = site.page(f"/batch/executions/{held.id}")
    assert re.search(r'Limit\(2\), which is taken by executions <a href="/batch/executions/2">2</a>, <a [^>]*>3<', page)
    assert "pay HELD" in section(page, "timeline")


def test_a_schedule_is_late_while_no_worker_is_up_and_counts_once_afterwards(nights, serve):  # noqa: F811
    def late():
        page = site.page("/batch")
        assert "Late 1 " in section(page, "figures")
        return section(page, "late")

    site = serve(nights.batch)
    nights.schedule("0 23 1 1 *", deadline=timedelta(hours=1))
    nights.at("01-01 12:00")
    assert "close NOT LAUNCHED Due 2026-01-01" in late()
    nights.schedules.pause("close")
    nights.at("01-02 12:00")
    assert "close NOT LAUNCHED Due 2026-01-01" in late()


def test_blocked_pipelines_held_schedules_and_steps_that_keep_dying_need_me(batch, serve):
    broken, crashing = batch.job("broken", explode), batch.job("crashing", Flow(prepare))
    poll = batch.job("poll", Tasklet("poll", lambda ctx: Wait(3600)))
    night = Pipeline(batch, "night", [Member(broken), Member(poll)]).launch()
    Crank(batch).run()
    night.suspend("poll")
    Crank(batch).run()
    member = night.member("broken").execution_id
    crashing.schedule("0 2 * * *")
    batch.schedules.sync(crashing)
    batch.schedules.pause(crashing, by="ops", reason="a move")
    dying = crashing.launch()
    step = dying.steps[0].id
    change(batch, lose_an_attempt(step), schema.units.update().filter_by(id=step).values(stalls=3))
    add_node(batch, "web-1")
    site = serve(batch)

    page = site.page("/batch")
    text = section(page, "blocked")
    assert f"night #{night.id} Members that need a rerun or a decision: 1. Suspended members: 1." in text
    assert f"crashing #{dying.id} Step &#x27;prepare&#x27; has lost its owner 3 times" in text
    assert re.search("It was paused by ops at .*: a move. No running worker has the schedule", text)
    assert f"broken #{member}" in section(page, "unfinished")
    link = f'Member broken of <a href="/batch/executions/{night.id}?member=broken">night #{night.id}</a>'
    assert link in site.page(f"/batch/executions/{member}")

    night.cancel("broken")
    Crank(batch).run()
    assert section(site.page("/batch"), "unfinished") == ""


@dataclass
class Upload:
    encoding: str = "utf-8"
    delimiter: str | None = None
    day: date = date(2026, 1, 1)
    path: str = ""
    table: str = ""
    amount: Decimal = Decimal(0)


def test_the_list_shows_what_tells_runs_apart_and_filters_by_it(batch, serve):
    batch.app.conf.timezone = "Asia/Tokyo"
    batch.settings.__dict__["timezone"] = batch.app.timezone
    job = batch.job("import", load, params=Upload)
    first = job.run({"path": f"/srv/{'uploads/' * 30}march.csv", "table": "O'Brien & sons", "amount": Decimal("1E+3")})
    second = job.run({"day": "2026-03-02", "table": "größe", "amount": "1.50"})
    evening = datetime(2026, 3, 1, 20, tzinfo=UTC)
    change(batch, schema.executions.update().filter_by(id=first.id).values(created_at=evening))
    site = serve(batch)

    def found(**query):
        return listed(site.page(f"/batch/executions?{urlencode(query)}"))

    text = text_of(site.page("/batch/executions"))
    assert "uploads/march.csv table=O&#x27;Brien &amp; sons amount=1E+3 1 skipped 2026-03-02 05:00:00 JST" in text
    assert "utf-8" not in text and "UTC" not in text
    assert found(since="2026-03-02", until="2026-03-02") == [first.id]
    assert found(until="2026-03-01") == []
    for params in ('table="O\'Brien & sons"', "amount=1000", "day=2026-01-01 encoding=utf-8"):
        assert found(params=params) == [first.id]
    for params in ("table=größe", "amount=1.5", "day=2026-03-02"):
        assert found(params=params, job="import", status="completed") == [second.id]
    for query, message in (
        ({"since": "yesterday"}, "is not a day or a time"),
        ({"params": "table"}, "Write KEY=VALUE"),
        ({"params": "table=O'Brien"}, "No closing quotation"),
        ({"params": "tabel=x", "job": "import"}, "Did you mean"),
    ):
        response = site.get(f"/batch/executions?{urlencode(query)}")
        assert (response.status, 'id="filter"' in response.text) == (400, True)
        assert message in response.text
