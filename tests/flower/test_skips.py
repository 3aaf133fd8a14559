"""Finding, reading and downloading skipped items."""

import csv
import html
import http.client
import io
import re
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest
from openpyxl import load_workbook
from pydantic import SecretStr

from batch_celery import Chunk, Flow, Partitioned, Skip
from batch_celery.errors import RepositoryUnavailable
from batch_celery.flower.pages import skip_downloads
from batch_celery.items import CsvReader
from tests.flower.app import discard, explode, load
from tests.flower.support import text_of
from tests.flower.test_pages import follow, plan
from tests.flower.visitor import Visitor

LONG = "x" * 3000 + "the end"


def reject(row):
    raise (KeyError if row["id"] == "4" else ValueError)("no such customer")


def upload(batch, folder, *names):
    """A row with a third column is skipped while it is read, so before the rows above it."""
    path = folder / "day.csv"
    rows = [f"{number},{name}" for number, name in enumerate(names, 1)]
    path.write_text("\n".join(["id,name", *rows, ""]))
    return Chunk("upload", CsvReader(path), discard, processor=reject, skip=Skip(ValueError, KeyError, limit=99))


def download(site, path):
    with build_opener(ProxyHandler({})).open(f"{site.url}{path}") as response:
        return response.headers, response.read()


def lines(page):
    return [int(each) for each in re.findall(r">line&nbsp;(\d+)</a>", page)]


def test_skips_are_searched_filtered_and_paged_in_file_order(batch, serve, tmp_path, monkeypatch):
    monkeypatch.setattr("batch_celery.flower.guards.Page.page_size", 2)
    step = upload(batch, tmp_path, "Ann", "100%_sure", "too,many", "Größe", LONG)
    execution = batch.job("nightly", Flow(step, Partitioned(load, plan("ab")))).run()
    site, home = serve(batch), f"/batch/executions/{execution.id}/skips"

    def found(**query):
        return [line for page in follow(site, f"{home}?{urlencode(query)}") for line in lines(page)]

    pages = list(follow(site, f"{home}?step=upload"))
    assert list(map(lines, pages)) == [[2, 3], [4, 5], [6]]
    assert "5 of 7 skipped" in pages[1] and "3–4 of 5" in pages[1]  # noqa: RUF001
    assert lines(site.page(html.unescape(re.search(r'rel="prev" href="([^"]+)"', pages[2])[1]))) == [4, 5]
    assert found(step="upload", offset=999) == [6]
    matches = {"aNN": [2], "%_": [3], "größe": [5], "the end": [6], "6": [6], "day.csv": [], "\0z'": []}
    assert {text: found(search=text) for text in matches} == matches
    assert found(error="KeyError", source=str(tmp_path / "day.csv")) == [5]

    whole = re.search(r'href="([^"]+)">Read it whole', pages[2])[1]
    assert "the end" not in pages[2] and f"5,{LONG}</pre>" in site.page(whole)
    other = batch.job("other", load).run()
    assert site.get(whole.replace(f"/{execution.id}/skips", f"/{other.id}/skips")).status == 404

    step, page = execution.steps["load"], site.page(f"/batch/executions/{execution.id}")
    for unit, total in ((step, "2 of 7 skipped Only load in"), (step.partitions[1], "1 of 7 skipped Only load [b]")):
        assert f'href="{home}?unit={unit.id}"' in page
        assert total in text_of(site.page(f"{home}?unit={unit.id}"))


def test_downloads_hold_what_was_found_and_text_stays_text(sqlite_batch, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(skip_downloads, "_ROWS", 2)
    step = upload(sqlite_batch, tmp_path, "Größe", "=1+1", "a;@SUM(A1)", "ftp://me:hunter2@host/")
    execution = sqlite_batch.job("nightly", Flow(step, Partitioned(load, plan(["=cmd()"])))).run()
    site, home = serve(sqlite_batch), f"/batch/executions/{execution.id}/skips"

    headers, data = download(site, f"{home}/report")
    assert (headers["Transfer-Encoding"], headers.get_filename()) == ("chunked", "skipped-1-report.csv")
    rows = list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"))))
    assert [row["record"] for row in rows] == ["", "1,Größe", "2,=1+1", "3,a;'@SUM(A1)", "4,ftp://me:***@host/"]
    assert (rows[0]["partition"], rows[0]["item"], rows[1]["line"]) == ("'=cmd()", "3", "2")

    headers, data = download(site, f"{home}/records/text?{urlencode({'search': 'größe'})}")
    assert (headers.get_filename(), data.decode("utf-8-sig")) == ("skipped-1.csv", "id,name\n1,Größe\n")
    assert "only someone who may act" in site.get(f"{home}/records/xlsx").text
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    sheet = load_workbook(io.BytesIO(download(site, f"{home}/records/xlsx")[1])).worksheets[0]
    assert (sheet["B3"].value, sheet["B3"].data_type) == ("=1+1", "s")
    for query, why in (("", "would run as a formula"), ("?step=load", "nothing to export"), ("?search=3", "formula")):
        refused = site.get(f"{home}/records/text{query}")
        assert (refused.status, refused.headers.get_filename()) == (409, None)
        assert why in refused.text


def test_a_column_that_has_a_secrets_name_is_hidden(sqlite_batch, serve, tmp_path):
    (path := tmp_path / "users.csv").write_text("id,password\n1,hunter2\n2,hunter2,too many\n")
    step = Chunk("upload", CsvReader(path), discard, processor=reject, skip=Skip(ValueError, limit=2))
    site, home = serve(sqlite_batch), f"/batch/executions/{sqlite_batch.job('users', step).run().id}"
    pages = [site.page(f"{home}{path}") for path in ("", "/skips", "/skips/report", "/skips/1", "/skips/2")]
    assert all("***" in page and "hunter2" not in page for page in pages)
    assert "1,***" in pages[1]
    assert site.get(f"{home}/skips/records/text").status == 409


def test_a_download_never_passes_for_more_than_it_is(sqlite_batch, serve, tmp_path, monkeypatch):
    def outage(*_):
        raise RepositoryUnavailable("The database is down.")

    execution = sqlite_batch.job("nightly", Flow(upload(sqlite_batch, tmp_path, "Ann"), load)).run()
    site, home = serve(sqlite_batch), f"/batch/executions/{execution.id}/skips"
    assert "1 of these 2 items are not stored as whole records" in site.get(f"{home}/records/text").text
    monkeypatch.setattr(skip_downloads.SkipSearch, "items", outage)
    with pytest.raises(http.client.IncompleteRead):
        download(site, f"{home}/report")


def test_a_browser_goes_from_the_first_screen_to_one_skipped_record(sqlite_batch, serve, browser, tmp_path):
    def search(name, text):
        visitor.find(f'#filter [name="{name}"]').send_keys(text)
        visitor.click("#filter button")

    step = upload(sqlite_batch, tmp_path, *(f"name{number}" for number in range(60)), LONG)
    job = sqlite_batch.job("nightly", Flow(step, Partitioned(load, plan(["north", "south"])), explode))
    visitor = Visitor(browser, serve(sqlite_batch).url)
    visitor.open("/batch")
    visitor.sees("Nothing needs you")
    execution = job.run({"region": "north"}, by="ops", reason="the file came late")
    visitor.sees("63 skipped", "#unfinished")

    visitor.open("/batch/executions")
    search("params", "region=south")
    visitor.sees("No execution matches")
    visitor.click("#filter > a")
    visitor.click(f"#execution-{execution.id} .name a")
    visitor.sees("ops the file came late", "#history")
    visitor.click(f"#unit-{execution.steps['load'].id} .name a")
    visitor.sees("2 partitions in this execution")
    search("search", "sou")
    visitor.sees("1 partitions match")
    visitor.click("#timeline td.n a")
    visitor.sees("1 of 63 skipped")
    visitor.click("#filter > a")
    visitor.click('[rel="next"]')
    visitor.sees("51–63 of 63")  # noqa: RUF001
    search("search", "THE END")
    visitor.sees("1 of 63 skipped")
    visitor.click("#skipped-items td:last-child a")
    visitor.sees("xthe end", "#whole-record")
    browser.get("about:blank")


def test_no_search_confirms_a_guess_of_what_the_pages_hide(batch, serve, tmp_path):
    (path := tmp_path / "users.csv").write_text("id,name,password\n1,Ann,hunter2\n2,Hunter,x\n3,Bob,hunter2,more\n")
    step = Chunk("upload", CsvReader(path), discard, processor=reject, skip=Skip(ValueError, limit=9))
    shards = Partitioned(load, plan(["mysql://me:hunter2@north", "hunter"]))
    execution = batch.job("nightly", Flow(step, shards)).run({"pin": SecretStr("x1"), "token": "x2", "day": "x3"})
    site, home = serve(batch), f"/batch/executions/{execution.id}"

    matches = {"hunt": [3], "ann": [2], "ann,h": [], "bob": [], "4": [4]}
    assert {text: lines(site.page(f"{home}/skips?step=upload&search={text}")) for text in matches} == matches
    assert b"Ann" not in download(site, f"{home}/skips/report?step=upload&search=hunter2")[1]

    partitions = f"{home}/steps/{execution.steps['load'].id}"
    assert ["***@north" in site.page(f"{partitions}?search={text}") for text in ("north", "hunter")] == [True, False]

    listed = [
        f"execution-{execution.id}" in site.page(f"/batch/executions?params={each}") for each in ("day=x3", "pin=x1")
    ]
    assert listed == [True, False] and site.get("/batch/executions?params=token=x2").status == 400
