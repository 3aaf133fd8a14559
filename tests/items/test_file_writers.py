import csv
import json
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal

import psutil
import pytest

from batch_celery import Chunk, Partitioned
from batch_celery.errors import StepError, Superseded
from batch_celery.items import CsvReader, CsvWriter, JsonLinesWriter, MultiWriter
from tests.items.owners import Owner

ITEMS = [{"id": n, "text": f"中文 {n}\n"} for n in range(6)]
WRITERS = {
    "csv": CsvWriter,
    "csv-with-bom": lambda path: CsvWriter(path, encoding="utf-8-sig"),
    "csv-utf-16": lambda path: CsvWriter(path, encoding="utf-16"),
    "jsonl": JsonLinesWriter,
}


@pytest.fixture(params=WRITERS)
def writer(request, tmp_path):
    return WRITERS[request.param](tmp_path / "out" / "file.txt")


@pytest.fixture
def begin():
    """Opens a writer for a new owner, who supersedes the earlier ones."""
    owners, opened = [], []

    def begin(writer, checkpoint=None, **context):
        for owner in owners:
            owner.superseded = True
        owners.append(Owner(fence=len(owners) + 1, **context))
        opened.append(owners[-1].open(writer, checkpoint))
        return opened[-1]

    yield begin
    for each in opened:
        each.close()


def commit(opened, items):
    opened.write(items)
    opened.flush()
    return opened.checkpoint()


def whole(begin, writer, items):
    opened = begin(writer)
    if items:
        commit(opened, items)
    opened.finish()
    data = writer.path.read_bytes()
    writer.path.unlink()
    return data


def test_a_frozen_owner_that_wakes_cannot_harm_its_successor(begin, writer):
    wanted = whole(begin, writer, ITEMS)
    frozen = begin(writer)
    checkpoint = commit(frozen, ITEMS[:2])
    commit(frozen, ITEMS[4:])
    successor = begin(writer, checkpoint)
    commit(successor, ITEMS[2:4])
    frozen.rewind(checkpoint)
    commit(frozen, ITEMS[:1])
    with pytest.raises(Superseded):
        frozen.finish()
    assert not writer.path.exists()
    commit(successor, ITEMS[4:])
    successor.finish()
    commit(frozen, ITEMS)
    assert writer.path.read_bytes() == wanted
    assert list(writer.path.parent.iterdir()) == [writer.path]


def test_an_owner_that_froze_after_its_last_check_publishes_nothing(begin, writer):
    wanted = whole(begin, writer, ITEMS)
    frozen = Owner(fence=0).open(writer)  # It never learns that it was replaced.
    successor = begin(writer, commit(frozen, ITEMS[:2]))
    commit(successor, ITEMS[2:])
    successor.finish()
    with pytest.raises(StepError):
        frozen.finish()
    frozen.close()
    assert writer.path.read_bytes() == wanted


def test_an_owner_that_opens_late_leaves_its_successor_alone(begin, writer):
    wanted = whole(begin, writer, ITEMS)
    checkpoint = commit(begin(writer), ITEMS[:2])
    successor = begin(writer, checkpoint)
    with pytest.raises(Superseded):
        Owner(fence=2, superseded=True).open(writer, checkpoint)
    commit(successor, ITEMS[2:])
    successor.finish()
    assert writer.path.read_bytes() == wanted
    assert list(writer.path.parent.iterdir()) == [writer.path]


def test_a_crash_before_or_after_publishing_changes_nothing(begin, writer):
    wanted = whole(begin, writer, ITEMS)
    checkpoint = commit(begin(writer), ITEMS)
    begin(writer, checkpoint)
    for _ in range(2):
        begin(writer, checkpoint).finish()
        assert writer.path.read_bytes() == wanted
    assert list(writer.path.parent.iterdir()) == [writer.path]


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[::-1]], ids=["shorter", "changed"])
def test_output_that_does_not_match_its_checkpoint_is_an_error_until_put_back(begin, writer, damage):
    checkpoint = commit(begin(writer), ITEMS)
    (part,) = writer.path.parent.iterdir()
    data = part.read_bytes()
    part.write_bytes(damage(data))
    writer.path.write_bytes(b"yesterday's output" * 100)
    with pytest.raises(StepError, match="shorter than"):
        begin(writer, checkpoint)
    part.write_bytes(data)
    begin(writer, checkpoint).finish()
    assert writer.path.read_bytes() == data


@pytest.mark.parametrize("writer", ["jsonl"], indirect=True)
def test_a_hand_over_copies_only_what_the_last_owner_wrote(begin, writer):
    wanted = whole(begin, writer, ITEMS * 50)
    checkpoint, before = None, psutil.Process().io_counters().write_chars
    for _ in range(50):
        checkpoint = commit(begin(writer, checkpoint), ITEMS)
    begin(writer, checkpoint).finish()
    assert psutil.Process().io_counters().write_chars - before < 3 * len(wanted)
    assert writer.path.read_bytes() == wanted
    assert list(writer.path.parent.iterdir()) == [writer.path]


def test_frozen_owners_of_any_generation_cannot_harm_the_output(begin, writer):
    wanted = whole(begin, writer, ITEMS)
    checkpoint, frozen = None, []
    for fence, item in enumerate(ITEMS[:-1]):
        begin(writer, checkpoint)  # It dies before its first commit.
        frozen.append(Owner(fence=fence).open(writer, checkpoint))  # It never learns that it was replaced.
        checkpoint = commit(frozen[-1], [item])
    successor = begin(writer, checkpoint)
    for owner in frozen:
        commit(owner, ITEMS)
        with closing(owner), pytest.raises(StepError):
            owner.finish()
    commit(successor, ITEMS[-1:])
    successor.finish()
    assert writer.path.read_bytes() == wanted
    assert list(writer.path.parent.iterdir()) == [writer.path]


def test_damage_to_what_an_earlier_owner_wrote_is_never_published(begin, writer):
    checkpoint = commit(begin(writer, commit(begin(writer), ITEMS[:3])), ITEMS[3:])
    (head,) = writer.path.parent.glob(".*.head.part")
    head.write_bytes(head.read_bytes()[::-1])
    with pytest.raises(StepError, match="or changed"):
        begin(writer, checkpoint).finish()
    assert not writer.path.exists()


def test_unfinished_output_of_the_first_release_is_resumed(begin, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / ".rows.jsonl.7a944493a84fbd92.1048577.0.part").write_bytes(b"1\n2\nnever committed")
    (folder / ".rows.jsonl.7a944493a84fbd92.1048578.1.part").write_bytes(b"1")
    writer, checkpoint = JsonLinesWriter(folder / "rows.jsonl"), {"size": 4, "crc": 1776384097}
    begin(writer, checkpoint)
    successor = begin(writer, checkpoint)
    commit(successor, [3])
    successor.finish()
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"rows.jsonl": b"1\n2\n3\n"}


def test_partitions_never_share_a_file_or_leave_its_folder(sqlite_batch, tmp_path):
    names = ["1", "a/b", "a%2Fb", "..", "../x", "é" * 90, "é" * 91]
    for pattern in ("by-suffix/out.csv", "by-name/{partition}/out.csv"):
        step = Chunk("export", reader=lambda ctx: [], resume="count", writer=CsvWriter(tmp_path / pattern))
        sqlite_batch.job(pattern, Partitioned(step, lambda ctx, size: {name: {} for name in names})).run()
        assert len(list((tmp_path / pattern.split("/")[0]).rglob("*.csv"))) == len(names)
    assert (tmp_path / "by-suffix/out-1.csv").exists() and (tmp_path / "by-name/1/out.csv").exists()


def test_text_stays_text_in_a_spreadsheet(begin, tmp_path):
    formulas = ["=1+1", "+49 30", "-1+1", "@SUM(A1)", "\t=1", "\r=1", "  =1", "-1\n", "+1e5+A1", "-e5"]
    harmless = [
        "-12.5",
        "+000123.45",
        "-.5",
        "+1,234.50",
        "-1 234,5",
        "-1.5E-7",
        " +7 ",
        "-",
        "a=b",
        "",
        -3,
        Decimal("-0.5"),
    ]
    items = [{"=name": value} for value in formulas + harmless]

    def cells(**options):
        data = whole(begin, CsvWriter(tmp_path / "out.csv", **options), items)
        return [cell for (cell,) in csv.reader(data.decode().splitlines(keepends=True))]

    assert cells() == [f"'{text}" for text in ["=name", *formulas]] + list(map(str, harmless))
    assert cells(escape_formulas=False) == ["=name", *formulas, *map(str, harmless)]


def test_values_are_spelt_so_that_they_read_back(begin, tmp_path):
    @dataclass
    class Item:
        amount: Decimal = Decimal("1.10")
        day: date = date(2026, 2, 1)
        at: datetime = datetime(2026, 2, 1, tzinfo=UTC)
        ok: bool = True
        tags: tuple = ("é",)
        none: None = None

    assert whole(begin, CsvWriter(tmp_path / "a", delimiter=";"), [Item()]).decode() == (
        'amount;day;at;ok;tags;none\r\n1.10;2026-02-01;2026-02-01T00:00:00+00:00;true;"[""é""]";\r\n'
    )
    assert json.loads(whole(begin, JsonLinesWriter(tmp_path / "a"), [Item()])) == {
        "amount": "1.10",
        "day": "2026-02-01",
        "at": "2026-02-01T00:00:00Z",
        "ok": True,
        "tags": ["é"],
        "none": None,
    }
    with pytest.raises(ValueError, match="cannot be written as JSON"):
        whole(begin, JsonLinesWriter(tmp_path / "a"), [{"a": object()}])


def test_columns_are_the_first_item_s_unless_listed(begin, tmp_path):
    path, items = tmp_path / "out.csv", [{"a": 1, "b": 2}, {"b": 3}, {"a": 4, "c": 5}]
    with pytest.raises(StepError, match=r"\['c'\].*columns="):
        whole(begin, CsvWriter(path), items)
    assert whole(begin, CsvWriter(path, ["b", "a"]), items) == b"b,a\r\n2,1\r\n3,\r\n,4\r\n"
    assert whole(begin, CsvWriter(path, ["b", "a"]), []) == b"b,a\r\n"
    assert whole(begin, CsvWriter(path, header=False), items[:1]) == b"1,2\r\n"
    with pytest.raises(StepError, match="began its file with the columns"):
        begin(CsvWriter(path, ["b", "a"]), commit(begin(CsvWriter(path)), items[:1]))


@pytest.mark.parametrize("pattern", ["rows-{partition}.csv", "{partition}/rows.csv"])
def test_a_later_run_with_fewer_partitions_leaves_none_of_the_earlier_files(sqlite_batch, tmp_path, pattern):
    source, folder = tmp_path / "in.csv", tmp_path / "out"
    source.write_text("n\n" + "".join(f"{n}\n" for n in range(60)))
    foreign = folder / pattern.format(partition="part9")
    foreign.parent.mkdir(parents=True)
    foreign.write_text("n\n60\n")
    step = Chunk("export", reader=CsvReader(source), writer=CsvWriter(folder / pattern))
    for grid_size in (12, 3, 2):
        sqlite_batch.job(f"export-{grid_size}", Partitioned(step, grid_size=grid_size)).run()
        assert sorted(int(n) for path in folder.rglob("*.csv") for n in path.read_text().split()[1:]) == list(range(61))


def test_a_file_writer_cannot_join_a_step_that_is_half_done(begin, tmp_path):
    first, second = CsvWriter(tmp_path / "a"), CsvWriter(tmp_path / "b")
    checkpoint = commit(begin(MultiWriter(first)), ITEMS[:2])
    with closing(MultiWriter(first, second)) as writer, pytest.raises(StepError, match="began without writer 2"):
        writer.open(Owner(fence=9), checkpoint)


def test_text_is_not_published_under_the_name_of_a_workbook(sqlite_batch, tmp_path):
    step = Chunk("export", lambda ctx: ITEMS, CsvWriter(tmp_path / "out" / "report.XLSX"), resume="count")

    assert "Excel could not open" in sqlite_batch.job("export", step).run().error.message
    assert not (tmp_path / "out").exists()
