"""A CSV file as people save it reads as the clean one does, or gives a message that names the cause."""

import csv
import gzip
import os
from datetime import date
from decimal import Decimal

import pytest

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import CsvReader, FixedWidthReader
from tests.items.file_support import read_all, save

ROW = {"name": str, "amount": Decimal, "paid_on": date}
HEADER = "name,amount,paid_on\n"
BODY = "Zoë,1234.50,2024-01-31\n#Bob,-2.25,2024-02-13\n"
CLEAN = HEADER + BODY
TEXTS = list(csv.DictReader(CLEAN.splitlines()))
TYPED = [
    {"name": "Zoë", "amount": Decimal("1234.50"), "paid_on": date(2024, 1, 31)},
    {"name": "#Bob", "amount": Decimal("-2.25"), "paid_on": date(2024, 2, 13)},
]
SEMICOLONS = CLEAN.replace(",", ";")

SAME_TEXT = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "spaces after separators": CLEAN.replace(",", ", ").replace("-2.25", '"-2.25"'),
    "spaces in the rows alone": HEADER + BODY.replace(",", ", "),
    "spaces after names": "name ,amount ,paid_on \n" + BODY,
    "columns lined up": "name  ,amount  ,paid_on\nZoë   ,1234.50 ,2024-01-31\n#Bob  ,-2.25   ,2024-02-13\n",
    "blank rows": "\n,,\n" + CLEAN.replace("\n", "\n\n  \n,,\n, ,,,\n"),
    "trailing column": CLEAN.replace("\n", ",\n"),
    "trailing column in the header": HEADER.replace("\n", ",\n") + BODY,
    "trailing column in the rows": HEADER + BODY.replace("\n", ",\n"),
    "leading column": "".join("," + line for line in CLEAN.splitlines(True)),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "order": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CLEAN.splitlines()),
}
SAME_VALUES = {
    "names as words": "NAME,Amount,Paid On\n" + BODY,
    "title": "Payments\n\n" + SEMICOLONS,
    "padded title": "Payments,,\n,,\n" + CLEAN,
    "unknown column": CLEAN.replace("\n", ",x\n"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands commas": CLEAN.replace("1234.50", '"1,234.50"'),
    "dates with one meaning": CLEAN.replace("2024-01-31", "31/01/2024").replace("2024-02-13", "13 Feb 2024"),
}


@pytest.mark.parametrize("case", SAME_TEXT)
def test_the_way_a_file_was_saved_changes_nothing(tmp_path, case):
    path = save(tmp_path, SAME_TEXT[case])
    assert read_all(CsvReader(path)) == TEXTS
    assert read_all(CsvReader(path, ROW), grid=2) == TYPED


@pytest.mark.parametrize("case", SAME_VALUES)
def test_a_row_type_settles_what_has_one_meaning(tmp_path, case):
    assert read_all(CsvReader(save(tmp_path, SAME_VALUES[case]), ROW)) == TYPED


@pytest.mark.parametrize(
    ("content", "row", "message", "options"),
    [
        ("Payments\n\n" + CLEAN, None, "line 1: .*title.*header_line=3", {"header_line": 3}),
        ("Payments, May\n" + SEMICOLONS, None, "line 1: .*title.*header_line=2", {"header_line": 2}),
        ("Payments,,\n" + CLEAN, None, "line 1: column 2 has values but no name.*header_line=2", {"header_line": 2}),
        ("Payments,May,\n" + CLEAN, ROW, "line 1: .*title or a record.*header_line=2", {"header_line": 2}),
        (CLEAN + "Total,1232.25,\n,,\n", None, "line 4: .*'Total'.*footer=1", {"footer": 1}),
        (CLEAN + ",1232.25,\n", None, "line 4: .*only numbers.*footer=1", {"footer": 1}),
        (CLEAN + "Total,1232.25,\n\nExported in May\n", None, "line 4: .*'Total'.*footer=2", {"footer": 2}),
        (BODY, None, "line 1: the header holds '1234.50', like a record", {"columns": list(ROW)}),
        (CLEAN.encode("cp1252"), ROW, "line 2: .*not utf-8.*encoding", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), ROW, "line 1: .*not utf-8.*encoding", {"encoding": "utf-16"}),
        (
            CLEAN.replace("name", "who"),
            ROW,
            "line 1: .*without 'name'.*columns",
            {"columns": list(ROW), "header_line": 1},
        ),
        (BODY, ROW, "line 1: .*like a record.*columns", {"columns": list(ROW)}),
        ("a,a,b\n" + BODY, None, "line 1: 2 columns are named 'a'", {"columns": list(ROW), "header_line": 1}),
    ],
)
def test_a_doubtful_file_names_the_option_that_settles_it(tmp_path, content, row, message, options):
    path = save(tmp_path, content)
    with pytest.raises(InputError, match=rf"in\.csv, {message}"):
        read_all(CsvReader(path, row))
    assert read_all(CsvReader(path, row, **options)) == (TYPED if row else TEXTS)


@pytest.mark.parametrize(
    ("text", "kind", "message", "options", "value"),
    [
        ("a,v\nx,01/02/2024\n", date, "date_format='%d/%m/%Y'", {"date_format": "%d/%m/%Y"}, date(2024, 2, 1)),
        ('a,v\nx,"1,234"\n', Decimal, "decimal='.' to read it as 1234", {"decimal": "."}, 1234),
        ("a;v\nx;1.234\n", Decimal, "decimal=',' for 1234", {"decimal": ","}, 1234),
        ('a,v\nx,1.234\ny,"2,5"\n', Decimal, "decimal=',' for 1234", {"decimal": ","}, 1234),
        ("a,v\nx,1.000\n", int, "decimal=',' for 1000", {"decimal": ","}, 1000),
    ],
)
def test_an_ambiguous_value_stops_the_step_and_is_never_skipped(tmp_path, text, kind, message, options, value):
    path = save(tmp_path, text)
    with pytest.raises(InputError, match=rf"in\.csv, line 2: column 'v': .*{message}"):
        read_all(CsvReader(path, {"v": kind}))
    assert read_all(CsvReader(path, {"v": kind}, **options))[0] == {"v": value}


def test_a_late_decimal_comma_is_not_mixed_with_earlier_points(tmp_path):
    path = save(tmp_path, "a,v\n" + "x,1.234\n" * 300 + 'x,"2,5"\n')
    with pytest.raises(InputError, match=r"line 302: column 'v'.*decimal=','"):
        read_all(CsvReader(path, {"v": Decimal}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ufeff\r\n \n", "is empty"),
        (",,\n", "line 1: there is no header"),
        ("1,2\n3,4\n", "line 1: the header starts with '1', like a record"),
        (",a\n0,x\n", "line 1: column 1 has values but no name"),
        ("a,b;c\n1,2;3\n", "line 1: the separator is ambiguous. Set delimiter=',' or delimiter=';'"),
        ('a,b\n1,2\n"x\ny","z\n3,4\n', "line 4: a quote opens here and is never closed"),
        ('a,"b\n1,2\n', "line 1: a quote opens here and is never closed"),
        ("a,b\n1,2\n".encode("utf-16-le"), "line 1: the bytes are not utf-8"),
        (b"a,b\n" + b"1,2\r\n" * 70_000 + b"3,\xe9\n", "line 70002: the bytes are not utf-8"),
        ('a,b\n1,"2\n' + "3,4\n" * 2_200_000, "line 2: .*limit of 8,388,608 bytes. It opens a quote"),
        ("a,b\n1,2\n3," + "x" * 9_000_000, "line 3: .*limit of 8,388,608 bytes. Mend.*max_record_size"),
        ("x" * 300_000, "line 1: there is no header in the first 262,144 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_all(CsvReader(save(tmp_path, text)))


def test_what_is_not_a_whole_regular_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    save(tmp_path, gzip.compress(CLEAN.encode())[:-9], "cut.gz")
    cases = {"no.csv": "does not exist", "*.csv": "No file matches", "pipe": "not a regular", "cut.gz": "whole gzip"}
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            read_all(CsvReader(tmp_path / name))


@pytest.mark.parametrize("text", [HEADER, HEADER.strip(), HEADER + ",,\n"])
def test_a_header_alone_is_zero_rows(tmp_path, text):
    assert read_all(CsvReader(save(tmp_path, text), ROW), grid=4) == []


def test_a_row_of_another_width_is_a_bad_record_even_if_its_extra_cell_is_empty(tmp_path):
    path = save(tmp_path, "id,name,note\n1,Al,x\n2,Smith, Jo,\n3,Cy\n4,Di,\n")
    first, shifted, short, last = read_all(CsvReader(path))
    assert (first["note"], last["note"]) == ("x", "")
    assert "line 3: the file has 3 columns and this row has 4" in shifted
    assert "line 4: the file has 3 columns and this row has 2" in short


def test_a_late_value_in_an_unnamed_column_is_not_dropped(tmp_path):
    rows = read_all(CsvReader(save(tmp_path, "a,b,\n" + "x,y,\n" * 300 + "x,y,z\n")))
    assert "line 302: column 3 has no name, but holds 'z'" in rows[-1]


def test_text_is_kept_as_it_stands(tmp_path):
    path = save(tmp_path, 'a,b\n007, x \n=1+1,"p\r\nq"\nNULL,\u2028\x0bz\nTotal,x\n', "a [1].csv")
    assert [list(row.values()) for row in read_all(CsvReader(path, footer=0))] == [
        ["007", " x "],
        ["=1+1", "p\r\nq"],
        ["NULL", "\u2028\x0bz"],
        ["Total", "x"],
    ]


def test_a_single_column_and_unquoted_text_can_be_read(tmp_path):
    assert read_all(CsvReader(save(tmp_path, "a\nx;y\nz\nw\n"))) == [{"a": "x;y"}, {"a": "z"}, {"a": "w"}]
    assert read_all(CsvReader(save(tmp_path, 'a\tb\n"x\ty\n'), quotechar="")) == [{"a": '"x', "b": "y"}]


def test_a_long_field_is_read_and_the_limit_of_the_csv_module_is_left_alone(tmp_path):
    before, long = csv.field_size_limit(), "x\n" * 200_000
    assert read_all(CsvReader(save(tmp_path, f'a,b\n1,"{long}"\n')), grid=2) == [{"a": "1", "b": long}]
    assert csv.field_size_limit() == before


def test_given_columns_do_not_turn_a_header_into_a_row(tmp_path):
    assert read_all(CsvReader(save(tmp_path, CLEAN), columns=list(ROW))) == TEXTS
    with pytest.raises(InputError, match="another order"):
        read_all(CsvReader(tmp_path / "in.csv", columns=sorted(ROW)))


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "klingon"},
        {"delimiter": "||"},
        {"quotechar": "''"},
        {"header_line": 0},
        {"footer": -1},
        {"columns": "abc"},
        {"decimal": ";"},
        {"date_format": "DD/MM/YYYY"},
        {"max_record_size": 0},
        {"row": dict},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_by_name_at_definition(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        CsvReader("in.csv", **options)


def test_a_last_row_with_gaps_is_data_unless_it_looks_like_bare_sums(tmp_path):
    for text in ("id,name,sum\n1,a,5\n2,b,6\n3,,7\n", "tag,sum\nx,5\n,6\n,7\n", "a,b,c\nx,y,1\nx,z,2\n,z,3\n"):
        assert len(read_all(CsvReader(save(tmp_path, text)))) == 3
    with pytest.raises(InputError, match=r"line 3: .*only numbers.*footer=1"):
        read_all(FixedWidthReader(save(tmp_path, "AB  5\nCD  6\n   11\n"), columns={"code": 2, "fee": 3}))


def test_the_header_of_a_second_file_joined_to_the_first_is_a_bad_record(tmp_path):
    rows = read_all(CsvReader(save(tmp_path, f"{CLEAN}\ufeff{CLEAN}")))
    assert "line 4: the header is repeated" in rows.pop(2)
    assert rows == TEXTS * 2


def test_spaces_around_text_are_taken_off_on_request(tmp_path):
    assert read_all(CsvReader(save(tmp_path, "a,b\n x , y z \n"), trim=True)) == [{"a": "x", "b": "y z"}]
    assert read_all(CsvReader(save(tmp_path, "a ,b\nx ,y\n"), trim=False)) == [{"a": "x ", "b": "y"}]
