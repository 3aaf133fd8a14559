"""ForEach over each kind of input and partition, and across the ends of tasks."""

import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from batch_celery import ForEach, Partitioned, Retry
from batch_celery.items import CsvReader, CsvWriter, ExcelReader, Grouped, XmlReader
from batch_celery.runtime import interruptions
from batch_celery.runtime.chunk.calls import calls, naming, runners
from tests.calls.service import Service, ends
from tests.waiting.crank import Crank

ROW = {"card": int, "cents": int}
# Each row comes twice, and has no id.
ROWS = [(card, 100) for card in range(12) for _ in range(2)]


def csv_reader(folder):
    (path := folder / "in.csv").write_text("card,cents\n" + "".join(f"{card},{cents}\n" for card, cents in ROWS))
    return CsvReader(path, ROW)


def xml_reader(folder):
    records = "".join(f'<row card="{card}"><cents>{cents}</cents></row>' for card, cents in ROWS)
    (path := folder / "in.xml").write_text(f"<rows>{records}</rows>")
    return XmlReader(path, "row", ROW)


def excel_reader(folder):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [tuple(ROW), *ROWS]:
        book.active.append(row)
    book.save(path := folder / "in.xlsx")
    return ExcelReader(path, ROW)


@pytest.mark.parametrize("make_reader", [csv_reader, xml_reader, excel_reader])
@pytest.mark.parametrize("shape", ["whole", "partitions by key", "groups", "partitions of groups"])
def test_a_restart_makes_only_the_failed_call_again_and_the_file_has_each_result(
    sqlite_batch, tmp_path, make_reader, shape
):
    keys, errors = [], [OSError("down")]

    def charge(item, ctx):
        rows = item if "groups" in shape else [item]
        keys.append(ctx.idempotency_key)
        if rows[0]["card"] == 5 and errors:
            raise errors.pop()
        return {"card": rows[0]["card"], "cents": sum(row["cents"] for row in rows)}

    reader = Grouped(make_reader(tmp_path), by="card") if "groups" in shape else make_reader(tmp_path)
    writer = CsvWriter(tmp_path / "out.csv", merge=True)
    step = ForEach("call", reader, charge, concurrency=4, size=3, writer=writer)
    if "partitions" in shape:
        step = Partitioned(step, grid_size=3, by="card" if "key" in shape else None)
    job = sqlite_batch.job("job", step)

    ends(job.run(), "FAILED", "down")
    ends(job.run())
    expected = [f"{card},200" for card in range(12)] if "groups" in shape else [f"{card},100" for card, _ in ROWS]
    order = sorted if "partitions" in shape else list
    assert order((tmp_path / "out.csv").read_text().splitlines()[1:]) == order(expected)
    assert (len(set(keys)), len(keys)) == (len(expected), len(expected) + 1)


@pytest.mark.parametrize("concurrency", [1, 4])
def test_the_apps_time_limit_ends_tasks_and_repeats_no_call(sqlite_batch, concurrency):
    attempts = set()

    def behave(item, ctx):
        attempts.add(ctx.attempt)
        if item == 3 and not service.repeated:
            raise TimeoutError
        time.sleep(0.01 * concurrency)

    service = Service(behave)
    step = service.step(concurrency=concurrency, retry=Retry(TimeoutError, backoff=0.3))
    execution, crank = sqlite_batch.job("job", step).launch(), Crank(sqlite_batch)
    crank.worker = replace(crank.worker, app_time_limits=(None, 0.2))
    crank.run()

    assert ends(execution).counts.retries == 1 and len(attempts) > 1
    assert (service.written, service.repeated) == (list(range(1, 21)), [3])


@pytest.mark.parametrize("delay", ["a pause that ends as the limit nears", "a reader that is slow to open"])
def test_the_apps_time_limit_does_not_hand_a_step_over_for_ever(sqlite_batch, monkeypatch, delay):
    now, service = [time.monotonic()], Service(lambda item, ctx: "pause" in delay and not service.repeated and 1 / 0)

    def sleep(seconds):
        now[0] += seconds and seconds + 1e-6

    def read(ctx):
        assert ctx.attempt < 9
        sleep(8 if "reader" in delay else 0)
        return [1]

    for module in (calls, naming, runners, interruptions):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    monkeypatch.setattr(calls, "_LOOK_UP_EVERY", 99)
    step = ForEach("call", read, service, resume="count", retry=Retry(ZeroDivisionError, backoff=7.6))
    execution, crank = sqlite_batch.job("job", step).launch(), Crank(sqlite_batch)
    crank.worker = replace(crank.worker, app_time_limits=(None, 10))
    crank.run()

    assert ends(execution) and service.finished == [1]
