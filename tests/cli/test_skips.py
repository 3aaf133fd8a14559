from pathlib import Path

import pytest

from batch_celery import Chunk, Param, Partitioned, Skip
from batch_celery.items import CsvReader, ExcelReader
from batch_celery.model import limits
from tests.items.file_support import read_all


@pytest.fixture
def load(sqlite_batch, cli):
    """Loads files, and returns the rows that were written."""
    rows = []
    reader = CsvReader(Param("path"), {"id": int, "note": str})
    step = Chunk("load", reader=reader, writer=lambda items, ctx: rows.extend(items), skip=Skip(ValueError, limit=9))
    job = sqlite_batch.job("load", Partitioned(step, grid_size=2))

    def run(path):
        rows.clear()
        assert job.run({"path": path}).status == "COMPLETED"
        return rows

    return run


def test_skips_are_listed_and_their_export_can_be_mended_and_loaded(cli, load):
    Path("in.csv").write_text('id;note\n1;fine\ntwo;"é;\n\x1b[2J"\n3;fine\nfour;=1+1\n', encoding="utf-8")
    load("in.csv")

    listing = cli("skips", 1).out
    assert "in.csv:3 (load, read) BadRecord: column 'id': 'two'" in listing
    assert r'two;"é;\n\x1b[2J"' in listing
    assert [skip["line"] for skip in cli("skips", 1, "--json").json] == [3, 6]

    assert cli("skips", 1, "--export", "bad.csv", "--verbatim").code == 0
    mended = Path("bad.csv").read_text(encoding="utf-8").replace("two", "2").replace("four", "4")
    assert mended.startswith("\ufeffid;note\n")
    Path("bad.csv").write_text(mended, encoding="utf-8")
    assert cli("skips", 1, "--export", "bad.csv", "--verbatim").code == 4
    assert sorted(tuple(row.values()) for row in load("bad.csv")) == [(2, "é;\n\x1b[2J"), (4, "=1+1")]


@pytest.mark.parametrize("record", [b"x,=1+1", b'x,"@SUM(A1)"', b"-2+3,a", b"x,+A1", b"x,a;=1", b'x,"\t=1"', b"x,\x00"])
def test_a_formula_or_a_changed_value_is_exported_only_verbatim(cli, load, record):
    Path("in.csv").write_bytes(b"id,note\n1,a\n" + record + b"\n")
    load("in.csv")

    result = cli("skips", 1, "--export", "bad.csv")

    assert (result.code, Path("bad.csv").exists()) == (4, False)
    assert "in.csv:3" in result.err and "--verbatim" in result.err


def test_a_formula_is_exported_as_text_in_a_workbook(cli, load):
    Path("in.csv").write_text("id,note\n1,a\nx,=1+1\n")
    load("in.csv")

    assert cli("skips", 1, "--export", "bad.xlsx").code == 0
    assert read_all(ExcelReader("bad.xlsx")) == [{"id": "x", "note": "=1+1"}]


def test_signed_numbers_and_quoted_signs_are_exported_unchanged(cli, load):
    text = 'id,note\n-1.5,abc\nx,+000123.45\ny,"a, =b"\nz,-\n'
    Path("in.csv").write_text(text + "1,fine\n")
    load("in.csv")

    assert cli("skips", 1, "--export", "bad.csv").code == 0
    assert Path("bad.csv").read_text() == text


def test_records_under_different_headers_are_not_mixed(cli, load):
    Path("a.csv").write_text("id,note\nx,1\n")
    Path("b.csv").write_text("note,id\n2,y\n")
    load("*.csv")

    assert "--source" in cli("skips", 1, "--export", "bad.txt").err
    assert not Path("bad.txt").exists()
    assert cli("skips", 1, "--export", "bad.txt", "--source", "b.csv").code == 0
    assert Path("bad.txt").read_text() == "note,id\n2,y\n"


def test_a_record_that_was_stored_cut_short_is_reported_and_not_exported(cli, load):
    Path("in.csv").write_text(f"id,note\nx,short\ny,{'long' * limits.RECORD_CHARACTERS}\n")
    load("in.csv")

    result = cli("skips", 1, "--export", "bad.csv", "--json")

    assert (result.code, [skip["line"] for skip in result.json["left_out"]]) == (1, [3])
    assert Path("bad.csv").read_text() == "id,note\nx,short\n"
