"""Fixed-width output, and the headers and trailers of all file writers."""

import itertools
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

from batch_celery import Chunk, Skip
from batch_celery.errors import DefinitionError
from batch_celery.items import (
    CsvWriter,
    FixedWidthWriter,
    JsonLinesWriter,
    MultiWriter,
    RecordLayout,
    UnfitValue,
)
from tests.items.test_job_contract import Saboteur

LAYOUTS = {
    "H": RecordLayout({"day": (2, 9)}, formats={"day": "%Y%m%d"}),
    "D": RecordLayout({"id": (2, 4), "name": 5, "amount": 6}, implied_decimals={"amount": 2}),
    "T": RecordLayout({"count": (2, 4), "total": 8}, implied_decimals={"total": 2}),
}
ITEMS = [{"id": n, "name": "ab"[: n % 3], "amount": Decimal(n * 110 - 200) / 100} for n in range(1, 6)]


def job_of(batch, writer, items, name="export", **options):
    return batch.job(name, Chunk("write", reader=lambda ctx: items, resume="count", writer=writer, **options))


def writers(folder):
    return [
        FixedWidthWriter(
            folder / "out.txt",
            layouts=LAYOUTS,
            header=lambda ctx: {"day": date(2026, 1, 2)},
            trailer=lambda totals, ctx: {"count": totals.count, "total": totals.sums["amount"]},
            sums=["amount"],
        ),
        CsvWriter(
            folder / "out.csv",
            ["id", "amount"],
            encoding="utf-16",
            header=lambda ctx: ["H", ctx.job_name[:6]],
            trailer=lambda totals, ctx: {"id": f"T{totals.count}", "amount": totals.sums["amount"]},
            sums=["amount"],
        ),
        JsonLinesWriter(folder / "out.jsonl", trailer=lambda totals, ctx: {"count": totals.count}),
    ]


@pytest.mark.parametrize("size", [1, 2, 9])
def test_totals_stay_right_through_a_failure_at_every_position(sqlite_batch, tmp_path, size):
    job = job_of(sqlite_batch, MultiWriter(*writers(tmp_path), Saboteur()), ITEMS, size=size)
    for failures in itertools.count():
        if (execution := job.run()).status == "COMPLETED":
            break
        assert "Sabotage" in str(execution.error)
        assert failures < 9
    assert failures > 1
    assert (tmp_path / "out.txt").read_text().splitlines() == [
        "H20260102      ",
        "D001a    -00090",
        "D002ab   000020",
        "D003     000130",
        "D004a    000240",
        "D005ab   000350",
        "T00500000650   ",
    ]
    text = "H,export\r\nid,amount\r\n1,-0.9\r\n2,0.2\r\n3,1.3\r\n4,2.4\r\n5,3.5\r\nT5,6.5\r\n"
    assert (tmp_path / "out.csv").read_bytes() == text.encode("utf-16")
    assert (tmp_path / "out.jsonl").read_text().splitlines()[5:] == ['{"count":5}']


def test_a_file_with_no_items_has_its_header_and_trailer(sqlite_batch, tmp_path):
    assert job_of(sqlite_batch, MultiWriter(*writers(tmp_path)), []).run().status == "COMPLETED"
    assert (tmp_path / "out.txt").read_text() == "H20260102      \nT00000000000   \n"
    assert (tmp_path / "out.csv").read_text("utf-16") == "H,export\nid,amount\nT0,0\n"


def test_a_value_that_does_not_fit_is_skipped_whole_and_is_in_no_total(sqlite_batch, tmp_path):
    changes = {
        "'toolong' takes 7 positions, and the column has 5": {"name": "toolong"},
        "'1000' takes 4 positions": {"id": 1000},
        "'-100000' takes 7 positions": {"amount": -1000},
        "1.005 has more than 2 decimal places": {"amount": Decimal("1.005")},
        "control character '\\n'": {"name": "a\nb"},
        "is not a number": {"amount": float("nan")},
        "'X' is none of H, D, T": {"record_type": "X"},
    }
    items = [ITEMS[3], *(ITEMS[0] | change for change in changes.values()), ITEMS[4]]
    writer = MultiWriter(*writers(tmp_path)[::-1])
    execution = job_of(sqlite_batch, writer, items, size=20, skip=Skip(UnfitValue, limit=9)).run()

    for wanted, skip in zip(changes, execution.skips(), strict=True):
        assert wanted in skip.error
    assert (tmp_path / "out.txt").read_text().splitlines()[1:] == [
        "D004a    000240",
        "D005ab   000350",
        "T00200000590   ",
    ]
    assert (tmp_path / "out.csv").read_text("utf-16").endswith("T2,5.9\n")


@dataclass
class Note:
    text: str


@pytest.mark.parametrize(
    ("options", "item", "wanted"),
    [
        ({"columns": {"a": 4, "b": (7, 9)}}, {"a": None, "b": 0.5, "c": 1}, b"      0.5\n"),
        ({"columns": RecordLayout({"a": 7}, formats={"a": ".2f"})}, {"a": 1.5}, b"   1.50\n"),
        ({"columns": RecordLayout({"a": 7}, formats={"a": ".2f"})}, {"a": 1.505}, "would round 1.505"),
        ({"columns": RecordLayout({"a": 3}, formats={"a": ".3"})}, {"a": "abcd"}, "would cut 'abcd'"),
        ({"columns": {"a": 3}}, {"a": "é"}, "unit='bytes' or unit='characters'"),
        ({"columns": {"a": 3}, "unit": "bytes"}, {"a": "é"}, "é \n".encode()),
        ({"columns": {"a": 3}, "unit": "bytes"}, {"a": "éé"}, "takes 4 positions"),
        ({"columns": {"a": 3}, "unit": "characters"}, {"a": "é"}, "é  \n".encode()),
        ({"columns": {"a": 3}, "encoding": "cp037", "line_end": "", "record_length": 4}, {"a": "é"}, b"Q@@@"),
        ({"columns": {"a": 3}, "encoding": "ascii"}, {"a": "é"}, "Column 'a': 'ascii' codec"),
        ({"columns": {"a": 3}}, {"A": 1}, "has no 'a' for its record"),
        ({"layouts": {"A": {"text": (2, 3)}, "B": {"text": (2, 4)}}}, {"text": "x"}, "fits the layouts 'A' and 'B'"),
        ({"layouts": {"A": {"text": (2, 3)}, "B": RecordLayout({"text": (2, 3)}, Note)}}, Note("x"), b"Bx \n"),
        ({"layouts": {"A": {"k": 1, "t": 1}, "B": {"k": 1, "t": 1}}}, {"k": "B", "t": "x"}, b"Bx\n"),
        ({"columns": {"a": 2}, "trailer": lambda totals, ctx: {"a": 100}}, {"a": 1}, "The trailer of step"),
        ({"columns": {"a": 2}, "trailer": lambda totals, ctx: "E", "sums": ["b"]}, {"a": 1}, "sums names 'b'"),
    ],
)
def test_a_record_is_written_exactly_or_not_at_all(sqlite_batch, tmp_path, options, item, wanted):
    execution = job_of(sqlite_batch, FixedWidthWriter(tmp_path / "out", **options), [item]).run()
    if isinstance(wanted, bytes):
        assert (tmp_path / "out").read_bytes() == wanted
    else:
        assert wanted in str(execution.error)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"trailer": lambda totals, ctx: "T"}, "with no trailer"),
        ({"header": lambda ctx: "H"}, "with no header"),
        ({"record_length": 9}, "with the layout"),
    ],
)
def test_a_restart_cannot_change_the_form_of_a_begun_file(sqlite_batch, tmp_path, options, wanted):
    changed = {}

    class Changing(FixedWidthWriter):
        def open(self, ctx, checkpoint):
            self.__init__(tmp_path / "out", {"id": 3}, **changed)
            super().open(ctx, checkpoint)

    job = job_of(sqlite_batch, Changing("", {"id": 3}), [{"id": 1}, {"id": 1000}], size=1)
    assert "takes 4 positions" in str(job.run().error)
    changed |= options
    assert wanted in str(job.run().error)


def test_layouts_that_cannot_work_are_refused():
    with pytest.raises(DefinitionError, match="give the code a column of its own"):
        FixedWidthWriter("out", layouts={"D": {"id": 5}})
    with pytest.raises(DefinitionError, match="'a' and 'b' overlap"):
        FixedWidthWriter("out", {"a": 5, "b": (5, 6)})
    with pytest.raises(DefinitionError, match="lambda totals, ctx"):
        CsvWriter("out", trailer="END")
