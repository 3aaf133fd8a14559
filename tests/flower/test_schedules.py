"""The grid of schedules, and backfills."""

import html
import re
from datetime import date

import pytest

from batch_celery import Tasklet
from tests.conftest import open_batch
from tests.flower.support import OpenForm, text_of
from tests.flower.visitor import Visitor
from tests.schedules.conftest import nights, nights_everywhere  # noqa: F401

pytestmark = pytest.mark.usefixtures("open_api")
BACKFILL = "/batch/schedules/backfill?job=close&name=default"


def cells(page):
    found = re.findall(r'<a class="batch-day \w+" data-day="2026-([\d-]+)".*?<b>(.*?)</b>(.*?)</a>', page, re.S)
    return {day: f"{sign}{figure}" for day, sign, figure in found}


def test_each_day_has_a_sign_for_what_became_of_it(nights_everywhere, serve):  # noqa: F811
    close = nights_everywhere
    close.schedule("0 23 * * 1-5", skip={date(2026, 3, 4)})
    close.failing = {"03-03"}
    close.at("03-02 12:00")
    close.at("03-06 12:00")
    close.schedules.pause("close")
    close.at("03-09 12:00")
    site = serve(close.batch)
    page = site.page("/batch/schedules")
    before = dict.fromkeys(["02-25", "02-26", "02-27"], "○")
    assert cells(page) == before | {"03-02": "✓", "03-03": "✕", "03-05": "✓", "03-06": "!", "03-09": "…", "03-10": "…"}
    assert "close PAUSED 1 gap" in text_of(page)
    day = site.page(html.unescape(re.search(r'href="([^"]*day=2026-03-03)', page)[1]))
    assert f"2026-03-03 23:00:00 CET FAILED #{close.report.gaps[0].execution_id}" in text_of(day)
    assert set(cells(site.page("/batch/schedules?until=2026-02-24")).values()) == {"○"}
    assert site.get("/batch/schedules?until=9999-12-31").status == 400
    assert site.get("/batch/schedules/one?job=nobody&name=default").status == 404


def test_one_gap_shows_among_the_many_runs_of_a_day(nights, serve):  # noqa: F811
    nights.schedule("0 */4 * * *", params=lambda due: {"day": f"{due:%Y-%m-%d %H}"})
    nights.failing = {"03-02 16"}
    nights.at("03-01 23:00")
    nights.at("03-03 05:00")
    page = serve(nights.batch).page("/batch/schedules/one?job=close&name=default&day=2026-03-02")
    assert [cells(page)[day] for day in ("03-02", "03-03", "03-04")] == ["✕1/6", "✓2/6", "…6"]
    assert re.findall(r"batch-status due (\w+)", page) == ["FAILED", *["COMPLETED"] * 5]


def test_a_backfill_follows_the_workers_when_flowers_code_is_older(nights, sqlite_url, serve):  # noqa: F811
    nights.schedule("0 22 * * *", skip={date(2026, 2, 3)})
    nights.at("03-02 12:00")
    with open_batch(sqlite_url) as older:
        job = older.job("close", Tasklet("close", print))
        job.schedule("0 23 * * 1", params=lambda due: {"day": "wrong"}, skip={date(2026, 2, 2)})
        site = serve(older)
        assert "--sync" not in site.page("/batch/schedules")
        form = OpenForm(site, f"{BACKFILL}&from=2026-02-02&to=2026-02-04")
        assert "Mon 2026-02-02 22:00:00 CET to launch Tue" in text_of(form.page)
        address = form.send().headers["Location"]
        nights.at("03-02 12:01")
        form.send()
        assert nights.closed == ["02-02", "02-04"]
        assert len(nights.schedules.backfills()) == 1
        assert "2 of 2 completed" in site.page(address)


def test_a_bad_range_is_refused_and_a_risky_one_needs_a_tick(nights, serve):  # noqa: F811
    nights.schedule()
    nights.at("03-02 12:00")
    site = serve(nights.batch)
    for query, message in [
        ("from=2026-02-04&to=2026-02-02", "Swap them"),
        ("from=soon&to=later", "is not a date"),
        ("from=2027-01-01&to=2027-01-02", "has not been due"),
        ("from=2026-02-02&to=2026-02-04&parallel=many", "whole number"),
    ]:
        assert message in site.get(f"{BACKFILL}&{query}").text
    for query in ("from=2020-01-01&to=2026-01-01", "from=2026-01-01&to=2026-01-01&again=true"):
        assert "Tick this box" in OpenForm(site, f"{BACKFILL}&{query}").send().text
    assert nights.schedules.backfills() == []


def test_pausing_resuming_and_backfilling_in_a_browser(nights, serve, browser):  # noqa: F811
    nights.schedule()
    nights.failing = {"03-03"}
    nights.at("03-02 12:00")
    nights.at("03-04 12:00")
    nights.failing = set()
    visitor = Visitor(browser, serve(nights.batch).url)

    visitor.open("/batch/schedules")
    visitor.click('[data-action="pause"]')
    visitor.submit(_reason="the ledger moves")
    visitor.sees("the ledger moves", "#history")
    nights.at("03-05 12:00")
    visitor.click('[data-action="resume"]')
    visitor.submit(skip_missed=True)
    visitor.sees("2 gaps")

    def begin():
        visitor.click("#preview")
        visitor.sees("1 to restart (failed), 1 to launch")
        visitor.sees("with day=2026-03-04")
        visitor.submit()
        visitor.sees("0 of 2 completed")

    begin()
    visitor.click("#stop")
    visitor.submit()
    visitor.sees("STOPPED", "#status")
    nights.at("03-05 12:01")
    assert nights.closed == ["03-02"]
    visitor.click("h1 a")
    begin()
    nights.at("03-05 12:02")
    visitor.sees("2 of 2 completed")
    assert nights.closed == ["03-02", "03-03", "03-04"]
    browser.get("about:blank")
