"""One odd cell or row never decides how a file is read. Clear evidence does."""

from datetime import date, datetime
from decimal import Decimal
from typing import Annotated

import pyarrow as pa
import pydantic
import pytest

from batch_celery import Chunk
from batch_celery.errors import InputError
from batch_celery.items import CsvReader, FixedWidthReader, JsonLinesReader
from batch_celery.items.arrow import ArrowCsvReader
from tests.items.file_support import read_all, save
from tests.items.test_arrow import outcomes

ARROW = {Decimal: pa.decimal128(12, 3), int: pa.int64(), date: pa.date32(), datetime: pa.timestamp("us")}
CENTS = Annotated[Decimal, pydantic.Field(decimal_places=2)]


@pytest.fixture(params=["comma", "semicolon", "arrow", "fixed"])
def read(request, tmp_path):
    """The values of a column, or the error that stops the reading."""

    def read(kind, texts):
        if request.param == "fixed":
            path = save(tmp_path, "V\n" + "".join(f"{text:>20}\n" for text in texts))
            found = outcomes(FixedWidthReader(path, {"v": kind}, columns={"v": 20}, header_lines=1))
        else:
            delimiter = ";" if request.param == "semicolon" else ","
            path = save(tmp_path, f"a{delimiter}v\n" + "".join(f'x{delimiter}"{text}"\n' for text in texts))
            is_arrow = request.param == "arrow"
            found = outcomes(ArrowCsvReader(path, {"v": ARROW[kind]}) if is_arrow else CsvReader(path, {"v": kind}))
        return found[-1] if isinstance(found[-1], str) else [row["v"] for row, _ in found]

    return read


@pytest.mark.parametrize(
    ("kind", "texts", "wanted"),
    [
        (Decimal, ["1,250", "12,500", "3,50"], ["line 2", "decimal=", "'3,50' on line 4"]),
        (Decimal, ["1.250", "12.500", "3,50"], ["line 2", "decimal=", "'3,50' on line 4"]),
        (Decimal, ["1,250", "12,500", "3.50"], ["line 2", "decimal=", "'3.50' on line 4"]),
        (Decimal, ["3,50", "4,5", *["1,250"] * 30], ["line 4", "decimal="]),
        (Decimal, ["1.50", "2.75", "3,50"], ["line 4: '3,50' needs decimal=','", "'1.50' on line 2"]),
        (Decimal, [*["1,50"] * 250, "3.5"], ["line 252", "decimal=", "'1,50' on line 2"]),
        (date, ["01/02/2024", "03/04/2024", "13/04/2024"], ["line 2", "date_format="]),
        (date, ["13/01/2024", "14/01/2024", "01/15/2024"], ["line 4", "on line 2", "date_format='%m/%d/%Y'"]),
        (date, [*["13/01/2024"] * 250, "01/15/2024"], ["line 252", "date_format='%m/%d/%Y'"]),
        (date, ["13.01.2024", "14.01.2024", "01/02/2024"], ["line 4", "date_format="]),
    ],
)
def test_weak_or_conflicting_evidence_is_refused_with_its_lines(read, kind, texts, wanted):
    error = read(kind, texts)
    assert [part for part in wanted if part not in error] == [], error


@pytest.mark.parametrize(
    ("kind", "texts", "last"),
    [
        (Decimal, ["-12,40", "2.310,75", "-2.000"], -2000),
        (Decimal, ["12.40", "2,310.75", "2,000"], 2000),
        (Decimal, ["12,40", "0,5", "2,125"], Decimal("2.125")),
        (Decimal, ["7", "12,40"], Decimal("12.4")),
        (int, ["1,000,000", "2,500,000", "7,000"], 7000),
        (date, ["13/01/2024", "25/01/2024", "01/02/2024"], date(2024, 2, 1)),
        (datetime, ["1/13/2024 9:00", "1/25/2024 9:00", "1/2/2024 9:00"], datetime(2024, 1, 2, 9)),
    ],
)
def test_clear_evidence_is_used(read, kind, texts, last):
    assert read(kind, texts)[-1] == last


def test_three_places_in_a_column_of_cents_are_not_assumed_to_be_a_fraction(tmp_path):
    path = save(tmp_path, "a,v\nx,-20\ny,-3.000\n")
    for reader in (
        CsvReader(path, {"v": CENTS}),
        ArrowCsvReader(path, {"v": pa.decimal128(9, 2)}),
        JsonLinesReader(save(tmp_path, '\n\n{"v": "-3.000"}', "in.jsonl"), {"v": CENTS}),
    ):
        assert "line 3: column 'v': '-3.000' is ambiguous" in outcomes(reader)[-1]


@pytest.mark.parametrize("odd", ["Summe;15,60\n", "x;1,5\n" * 2])
def test_short_rows_do_not_choose_the_separator(tmp_path, odd):
    path = save(tmp_path, "Tag;Text;Betrag (EUR, brutto)\n" + "Mo;a;12,50\n" * 3 + odd)
    with pytest.raises(InputError, match=r"delimiter=',' or delimiter=';'\. With ';', line 5 does not have 3 columns"):
        read_all(CsvReader(path))


def test_a_separator_that_clearly_fits_better_is_used(tmp_path):
    path = save(tmp_path, "Tag;Text;Betrag (EUR, brutto)\n" + "Mo;a;12,50\nDi;b;7\n" * 2)
    assert [len(row) for row in read_all(CsvReader(path))] == [3] * 4


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a,b\nx,y,\nodd,row\nx,y,\nx,y,\n", {}),
        ("a,b\nx, y\nodd,row\nx, y\nx, y\n", {}),
        ("odd\nx;y\nx;y\nx;y\n", {"columns": ["a", "b"]}),
    ],
)
def test_an_odd_row_does_not_change_how_the_others_are_split(tmp_path, text, options):
    assert read_all(CsvReader(save(tmp_path, text), **options)).count({"a": "x", "b": "y"}) == 3


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("Date,Text,Amount,\n01-Dec-2024,Cafe,3.10,\n03-Dec-2024,Repayment,23.10,CR\n", None),
        ("name,city,\nAl,Rome,\nBo,Oslo,vip\nCy,Bern,\n", None),
        ("name,\nAl,vip\nBo,\n", None),
        ("name,city\nAl,Rome,vip\nBo,Oslo,vip\n", None),
        ("Al,5\nname,n\nBo,6\n", {"name": str, "n": int}),
        ("nmae,n\nAl,5\nBo,6\nname,n\nCy,7\n", {"name": str, "n": int}),
    ],
)
def test_no_error_offers_a_header_line_below_a_record(tmp_path, text, row):
    found = str(outcomes(CsvReader(save(tmp_path, text), row)))
    assert "line 1" in found or "bad" in found
    assert not any(f"header_line={line}" in found for line in range(2, 6))


def test_only_a_note_at_the_very_end_is_offered_as_a_footer(tmp_path):
    _, middle, _, note = read_all(CsvReader(path := save(tmp_path, "a,b\nx,y\nPage two\nx,z\nEnd of report\n")))
    assert "footer" not in middle
    assert "footer=1" in note
    assert read_all(CsvReader(path, footer=1))[-1] == {"a": "x", "b": "z"}
    assert "footer" not in read_all(CsvReader(save(tmp_path, "a,b,c\nx,y,z\nx,y\n")))[-1]


def test_a_mend_that_turns_the_evidence_round_is_refused(sqlite_batch, tmp_path):
    path = save(tmp_path, "a,v\nx,01/02/2024\nx,?\nx,13/02/2024\nx,14/02/2024\n")
    job = sqlite_batch.job("load", Chunk("load", reader=CsvReader(path, {"v": date}), writer=lambda *_: None, size=1))
    assert "line 3" in str(job.run().error)
    save(tmp_path, "a,v\nx,01/02/2024\nx,02/13/2024\nx,02/14/2024\n")
    assert "line 2: this row may already be loaded" in str(job.run().error)
