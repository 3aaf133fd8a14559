"""The pages of pipelines."""

import html
import re
from datetime import timedelta

import pytest

from batch_celery import Tasklet
from batch_celery.cli import documents, views
from batch_celery.pipelines import External, Member, Milestone, Pipeline, PipelineExecution, submit
from tests.conftest import open_batch
from tests.flower.app import explode, prepare
from tests.flower.support import OpenForm, text_of
from tests.flower.visitor import Visitor
from tests.support.waiting import wait_until


def boxes(page):
    """The address and the two lines of each box of the first drawing."""
    drawing = page[page.index("batch-on-wide") : page.index("batch-on-narrow")]
    found = re.findall(r'<a href="([^"]*)">\s*<g [^>]*>\s*<title>(.*?)</title>', drawing)
    return {html.unescape(title): html.unescape(address) for address, title in found}


def offers(site, run, member):
    page = site.page(f"/batch/executions/{run.id}?member={member}")
    return re.findall(rf'id="([a-z-]+)-{member}" data-action', page)


def shown(run):
    """The statuses that `celery batch show` prints."""
    return {each.path: views.member_state(documents.member(each)).plain for each in run.members[1:]}


def spying(batch, name, look):
    """A job that looks at things while it runs."""
    return batch.job(name, Tasklet("look", lambda ctx: look() and None, transactional=False))


def latest(batch, name):
    return f"/batch/executions/{batch.executions(name)[0].id}"


@pytest.fixture
def failed(sqlite_batch):
    load, report = sqlite_batch.job("load", explode), sqlite_batch.job("report", prepare)
    first = sqlite_batch.job("first", prepare)
    return Pipeline(sqlite_batch, "night", [first, Member(load, after=first), Member(report, after=load)]).run()


def test_a_failed_pipeline_shows_what_each_member_waits_for(batch, serve):
    orders, payments, report = batch.job("orders", prepare), batch.job("<i>", explode), batch.job("report", prepare)
    extract = Pipeline(batch, "extract", [orders, Member(payments, after=orders)])
    run = Pipeline(batch, "night", [extract, Member(report, after=payments)]).run()
    site = serve(batch)

    listed = site.page("/batch/pipelines")
    assert re.findall(r'id="execution-(\d+)"', listed) == [str(run.id)]
    assert "1 of 4 settled, 1 in trouble extract/&lt;i&gt; FAILED" in text_of(listed)
    page = site.page(f"/batch/executions/{run.id}")
    text = text_of(page)
    assert "Members 1 of 4 settled" in text
    assert f"extract/orders COMPLETED #{run.member('orders').execution_id}" in text
    failure = f"FAILED #{run.member('<i>').execution_id} Waits for a rerun, having ended FAILED ZeroDivisionError"
    assert failure in text
    assert "report WAITING Waits for extract/&lt;i&gt; to finish" in text
    assert list(boxes(page)) == ["extract: FAILED", "orders: COMPLETED", "<i>: FAILED", "report: WAITING"]
    assert page.count('class="edge"') == 2 * 2  # For a wide screen and for a narrow one.

    member = site.page(boxes(page)["<i>: FAILED"])
    assert list(boxes(member)) == ["extract/<i>: FAILED", "extract/orders: COMPLETED", "report: WAITING"]
    execution = site.page(re.search(r'id="its-execution" href="(.*?)"', member)[1])
    assert f'href="{boxes(page)["<i>: FAILED"]}"' in execution
    assert "<i>" not in listed + page + member
    assert site.get(f"/batch/executions/{run.id}?member=nobody").status == 404


def test_a_large_pipeline_is_paged_with_the_unsettled_members_first(sqlite_batch, serve, monkeypatch):
    monkeypatch.setattr("batch_celery.flower.guards.Page.page_size", 2)
    jobs = [sqlite_batch.job(name, explode if name == "c" else prepare) for name in "abc"]
    home, site = f"/batch/executions/{Pipeline(sqlite_batch, 'night', jobs).run().id}", serve(sqlite_batch)
    assert re.findall(r'id="member-(\w)"', site.page(home)) == ["c", "a"]
    assert re.findall(r'id="member-(\w)"', site.page(f"{home}?offset=2")) == ["b"]


def test_members_that_are_alike_share_a_box_which_lists_them(sqlite_batch, serve):
    bad, good = sqlite_batch.job("bad", explode), sqlite_batch.job("good", prepare)
    wide = [Member(good, name=f"wide{n}", after=bad) for n in range(60)]
    long = [Milestone(f"long{n}", after=f"long{n - 1}" if n else "wide0") for n in range(60)]
    run, site = Pipeline(sqlite_batch, "night", [bad, *wide, *long]).run(), serve(sqlite_batch)
    drawn = boxes(site.page(f"/batch/executions/{run.id}"))
    chain = [f"long{n}: WAITING" for n in range(3)]
    assert list(drawn) == ["bad: FAILED", "60 members: WAITING", *chain, "57 members: WAITING"]
    for page in (drawn["60 members: WAITING"], boxes(site.page(drawn["bad: FAILED"]))["60 members: WAITING"]):
        rest = site.page(page.replace("#members", "&offset=50"))
        assert re.findall(r'id="member-(\w+)"', rest) == [f"wide{n}" for n in range(50, 60)]
    assert re.findall(r'id="member-(\w+)"', site.page(f"/batch/executions/{run.id}?search=LONG59")) == ["long59"]


def test_the_list_names_every_failed_member_and_says_something_of_every_run(sqlite_batch, serve):
    bad = sqlite_batch.job("bad", explode)
    Pipeline(sqlite_batch, "night", [Member(bad, name=f"m{n}") for n in range(5)]).run()
    unopened = Pipeline(sqlite_batch, "later", [bad])
    for n in range(12):
        unopened.launch({"n": n})
    text = text_of(serve(sqlite_batch).page("/batch/pipelines"))
    assert all(f"m{n} FAILED" in text for n in range(5))
    assert text.count("No worker has opened it yet") == 12


def test_parents_of_a_running_job_are_running_and_the_rest_wait_for_a_slot(batch, serve):
    site, seen = serve(batch), []

    def look():
        pages = (site.page(latest(batch, "night")), site.page("/batch/pipelines"))
        seen.append((shown(PipelineExecution.of(batch.executions("night")[0])), *map(text_of, pages)))

    child = spying(batch, "child", look)
    scan = batch.job("scan", Tasklet("scan", lambda ctx: [submit(child, {"n": n}) for n in range(3)] and None))
    night = Pipeline(batch, "night", [Pipeline(batch, "inner", [Member(scan, submits=[child])])])
    assert night.run().status == "COMPLETED"
    statuses, page, listed = next(each for each in seen if "QUEUED" in each[0].values())
    assert list(statuses.values())[:2] == ["RUNNING", "RUNNING"]
    assert sorted(list(statuses.values())[2:]) == ["QUEUED", "QUEUED", "RUNNING"]
    assert "inner pipeline RUNNING inner/scan RUNNING" in page
    assert "COMPLETED" not in page
    assert page.count("Waits for a free slot") == 2
    assert "1 running, 2 waiting for a slot" in listed


def test_an_external_run_is_named_from_its_launch_and_so_is_one_that_is_too_old(batch, serve):
    site, rates, seen = serve(batch), batch.job("rates", prepare), []
    old = rates.run({"day": "monday"})

    def look():
        rates.launch({"day": "another"})
        seen.append(site.page(latest(batch, "night")))
        seen.append(rates.launch({"day": "monday"}, new=True))
        seen.extend([site.page(latest(batch, "night")), site.page("/batch/pipelines")])
        batch.executions("night")[0].stop()

    fresh = External(rates, same="day", within=timedelta(microseconds=1))
    members = [Member(batch.job("bill", prepare), after=fresh), spying(batch, "spy", look)]
    Pipeline(batch, "night", members).run({"day": "monday"})
    before, launched, *after = seen
    assert f"the latest, execution {old.id} , ended too early" in text_of(before)
    for page in after:
        assert f'rates (<a href="/batch/executions/{launched.id}">execution {launched.id}</a>) to finish' in page
        assert "none yet" not in page


def test_only_the_actions_that_apply_are_offered_or_taken(failed, serve, open_api):
    site = serve(failed.batch)
    assert offers(site, failed, "first") == ["rerun-downstream"]
    assert offers(site, failed, "load") == ["rerun", "set-state", "rerun-downstream", "suspend", "cancel"]
    assert offers(site, failed, "report") == ["ignore", "suspend", "cancel"]
    assert site.get(f"/batch/executions/{failed.id}/cancel?member=first").status == 409

    address = f"/batch/executions/{failed.id}/set-state?member=load"
    form, stale = OpenForm(site, address), OpenForm(site, address)
    assert form.send({"state": "completed", "_confirmed": "true"}).status == 400
    failed.suspend("load")
    assert "Things have changed" in stale.send({"state": "COMPLETED", "_confirmed": "true"}).text
    assert offers(site, failed, "load")[0] == "resume"
    assert failed.member("load").status == "FAILED"


def test_a_flower_that_is_closed_or_lacks_a_member_offers_nothing(failed, sqlite_url, serve, monkeypatch):
    assert offers(serve(failed.batch), failed, "load") == []
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    with open_batch(sqlite_url) as older:
        Pipeline(older, "night", [older.job("load", explode)])
        site = serve(older)
        assert offers(site, failed, "load") == []
        assert "lacks members of this pipeline" in site.get(f"/batch/executions/{failed.id}/rerun?member=load").text


def test_abandoning_a_member_warns_and_then_its_dependents_can_be_freed(failed, serve, open_api):
    site = serve(failed.batch)
    form = OpenForm(site, f"/batch/executions/{failed.member('load').execution_id}/abandon")
    assert "cancels the member load of pipeline night" in text_of(form.page)
    form.send({"_confirmed": "true"})
    page = site.page(f"/batch/executions/{failed.id}")
    assert shown(failed) == {"first": "COMPLETED", "load": "CANCELLED", "report": "BLOCKED"}
    assert re.findall(r'id="([a-z-]+)-report" data-action', page) == ["ignore", "cancel"]
    assert "restart" not in text_of(page).lower()
    message = failed.restart(here=True).error.message
    assert "`ignore` its dependency" in message
    assert "restart" not in message


def test_every_action_in_a_browser_whose_page_follows_a_restart(failed, serve, open_api, browser):
    visitor = Visitor(browser, serve(failed.batch).url)

    def act(member, action, **values):
        visitor.click(f'#flow .batch-on-wide a[href$="member={member}"]')
        visitor.click(f'#member [data-action="{action}"]')
        visitor.submit(**values)
        visitor.find("#flow")

    visitor.open(f"/batch/executions/{failed.id}")
    visitor.sees("1 member needs you")
    second = failed.restart(here=True)
    visitor.sees("run 2", "#member-load")
    second.restart(here=True)
    visitor.sees("run 3", "#member-load")

    act("report", "suspend", _reason="not yet")
    visitor.sees("suspended", "#member-report")
    visitor.sees("not yet", "#history")
    act("report", "resume")
    act("report", "ignore", _confirmed=True)
    act("load", "rerun")
    act("report", "cancel", _confirmed=True)
    failed.batch.executions("night")[0].restart(here=True)
    act("load", "set-state", state="COMPLETED", _confirmed=True)
    assert failed.batch.executions("night")[0].restart(here=True).status == "COMPLETED"
    act("first", "rerun-downstream", _confirmed=True)
    visitor.sees("It was reset for the rerun of first", "#member-load")
    done = [each.action for each in failed.history if each.by.endswith("Flower")]
    assert done == ["suspend", "resume", "ignore", "rerun", "cancel", "set-state", "rerun"]
    visitor.open(f"/batch/executions/{failed.id}")
    visitor.sees("the pipeline goes on as execution", "#no-actions")
    browser.get("about:blank")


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
    assert "broken FAILED" in text_of(site.page("/batch/pipelines"))
    assert "having ended FAILED ZeroDivisionError: no sums today" in text_of(site.page(f"/batch/executions/{run.id}"))
    wait_until(lambda: site.metrics()["batch_waiting_units"] == 0, timeout=20)
    OpenForm(site, f"/batch/executions/{run.id}/stop").send()
    assert run.wait(60).status == "STOPPED"
