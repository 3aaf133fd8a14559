"""Widths in bytes, and lines that are shorter than the rest."""

import pytest

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import FixedWidthReader
from tests.items.file_support import read_all, save

ROW = {"name": str, "qty": int, "flag": str}
COLUMNS = {"name": 8, "qty": 4, "flag": 3}


def in_bytes(names, encoding="utf-8", end=b"7  "):
    return b"".join(name.encode(encoding).ljust(8) + b"0012" + end + b"\n" for name in names)


@pytest.mark.parametrize("end", [b"7  ", b"7", b"7   "], ids=["padded", "ragged", "filler"])
@pytest.mark.parametrize(("encoding", "name"), [("utf-8", "Jörg"), ("shift_jis", "東京")])
def test_widths_in_bytes_are_asked_for_and_then_read(tmp_path, encoding, name, end):
    names = ["Ann", name, "Bob", name]
    options = {"path": save(tmp_path, in_bytes(names, encoding, end)), "columns": COLUMNS, "encoding": encoding}
    with pytest.raises(InputError, match=r"line 2: .*unit='bytes'"):
        read_all(FixedWidthReader(**options))
    rows = read_all(FixedWidthReader(row=ROW, unit="bytes", **options), grid=2, size=1, restart=True)
    assert rows == [{"name": each, "qty": 12, "flag": "7"} for each in names]


def test_a_column_that_ends_inside_a_character_is_a_bad_record(tmp_path):
    path = save(tmp_path, "1234567é0127  \n")
    assert "ends inside a character" in read_all(FixedWidthReader(path, columns=COLUMNS, unit="bytes"))[0]


def test_a_ragged_line_in_characters_is_read_once_the_unit_is_stated(tmp_path):
    reader = FixedWidthReader(save(tmp_path, "Jörg    00127\n"), ROW, columns=COLUMNS, unit="characters")
    assert read_all(reader) == [{"name": "Jörg", "qty": 12, "flag": "7"}]


@pytest.mark.parametrize("short", ["Bob    00127  ", "Bob     0012A", "Bob"])
def test_a_short_line_among_padded_ones_is_a_bad_record(tmp_path, short):
    path = save(tmp_path, f"Ann     00127  \n{short}\n")
    whole, bad = read_all(FixedWidthReader(path, columns=COLUMNS))
    assert whole == {"name": "Ann", "qty": "0012", "flag": "7"}
    assert f"line 2: the line ends at position {len(short)} and the others at 15" in bad


def test_lines_that_end_where_their_last_text_ends_are_whole(tmp_path):
    path = save(tmp_path, "Ann     0012A\nBob     0012ABC\nCy      0012\n")
    assert [row["flag"] for row in read_all(FixedWidthReader(path, ROW, columns=COLUMNS))] == ["A", "ABC", ""]


@pytest.mark.parametrize("options", [{"unit": "bits"}, {"unit": "bytes", "encoding": "utf-16"}], ids=str)
def test_a_unit_that_cannot_work_is_refused(options):
    with pytest.raises(DefinitionError, match="unit"):
        FixedWidthReader("in.txt", columns=COLUMNS, **options)
