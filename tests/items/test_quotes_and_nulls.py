"""Misplaced quotes, escapes and NULL markers, row by row and through Arrow."""

import csv
import io
import random
from decimal import Decimal

import pyarrow as pa
import pytest

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import CsvReader
from batch_celery.items.arrow import ArrowCsvReader
from tests.items.file_support import read_all, read_records, save
from tests.items.test_arrow import outcomes

DUMP = {"escapechar": "\\", "null": "\\N"}


def values(reader):
    return [row if row == "bad" else list(row.values()) for row, _ in outcomes(reader)]


@pytest.mark.parametrize("kind", [CsvReader, ArrowCsvReader])
def test_text_after_a_closing_quote_is_a_bad_record(tmp_path, kind):
    path = save(tmp_path, 'a,b\n1,"Big" Joe\n2,"say ""hi"""\n3,12" vinyl\n4,"a \\"b\\" c"\n5,""x\n')
    assert values(kind(path)) == ["bad", ["2", 'say "hi"'], ["3", '12" vinyl'], "bad", "bad"]


@pytest.mark.parametrize("kind", [CsvReader, ArrowCsvReader])
def test_rows_that_a_stray_quote_swallows_cannot_be_skipped(tmp_path, kind):
    path = save(tmp_path, 'a\tb\n1\t"Untitled\n2\tplain\n3\t12" vinyl\n')
    (error,) = outcomes(kind(path))
    assert "line 2: ' vinyl' follows a closing quote, so the 3 lines from here may be separate rows" in error
    assert values(kind(path, quotechar="")) == [["1", '"Untitled'], ["2", "plain"], ["3", '12" vinyl']]


def test_a_header_with_text_after_a_quote_is_refused_but_padding_is_not_text(tmp_path):
    with pytest.raises(InputError, match="line 1: 'x' follows a closing quote"):
        read_all(CsvReader(save(tmp_path, '"a"x,b\n1,2\n')))
    assert read_all(CsvReader(save(tmp_path, '"a"  ,"b"\n"x"  ,"y" \n'))) == [{"a": "x", "b": "y"}]


@pytest.mark.parametrize("kind", [CsvReader, ArrowCsvReader])
def test_a_dump_keeps_null_apart_from_any_text(tmp_path, kind):
    lines = [r"\N,\N", r"\\N,", r'"a\"b",c\,d', r'a\tb\nc,"\\"', "a\\\nb,N", r"C:\data,x"]
    assert values(kind(save(tmp_path, "a,b\n" + "\n".join(lines)), **DUMP)) == [
        [None, None],
        ["\\N", ""],
        ['a"b', "c,d"],
        ["a\tb\nc", "\\"],
        ["a\nb", "N"],
        "bad",
    ]


@pytest.mark.parametrize("null", ["NULL", "\\N", ""])
def test_null_is_none_in_every_type_and_a_quoted_marker_is_text(tmp_path, null):
    path = save(tmp_path, f'k,n,t\na,{null},{null}\nb,1.50,"{null}"\nc,2,""\n{null},3,x\n')
    schema = pa.schema([pa.field("k", pa.string(), nullable=False), ("n", pa.decimal128(5, 2)), ("t", pa.string())])
    row = {"k": str, "n": Decimal | None, "t": str | None}
    for reader in (CsvReader(path, row, null=null), ArrowCsvReader(path, schema, null=null)):
        assert values(reader) == [["a", None, None], ["b", Decimal("1.5"), null], ["c", 2, ""], "bad"]


def test_an_escaped_n_asks_for_the_marker(tmp_path):
    assert "set null='\\\\N'" in read_all(CsvReader(save(tmp_path, "a,b\nx,\\N\n"), escapechar="\\"))[0]


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL, csv.QUOTE_NONE])
def test_escaped_quotes_and_line_ends_survive_partitions_and_restarts(tmp_path, quoting):
    chance, pieces = random.Random(quoting), ['"', '"', "\\", "\\", ",", "\n", "\r\n", "\r", "N", "n", "é"]
    for _ in range(25):
        rows = [[f"k{n}", "".join(chance.choices(pieces, k=chance.randrange(7)))] for n in range(15)]
        text = io.StringIO()
        csv.writer(text, quoting=quoting, escapechar="\\", doublequote=chance.random() < 0.3).writerows(rows)
        reader = CsvReader(path := save(tmp_path, "a,b\n" + text.getvalue()), **DUMP)
        records = read_records(reader, grid=chance.randrange(9), size=chance.randint(1, 4), restart=True)
        assert [list(row.values()) for _, row in records] == rows
        assert values(ArrowCsvReader(path, **DUMP)) == rows
        lines = path.read_bytes().splitlines()
        assert all(lines[at.line - 1].lstrip(b'"').startswith(row["a"].encode()) for at, row in records)


@pytest.mark.parametrize("options", [{"escapechar": '"'}, {"escapechar": "ab"}, {"null": "a\n"}], ids=str)
def test_a_marker_that_cannot_work_is_refused(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        CsvReader("in.csv", **options)
