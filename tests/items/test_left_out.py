"""`footer` and `header_line` never drop a record of a file that lacks its footer or title."""

import pytest

from batch_celery.errors import InputError
from batch_celery.items import CsvReader, FixedWidthReader
from batch_celery.items.arrow import ArrowCsvReader
from tests.items.file_support import read_all, save

RECORDS = "id,name,fee\n" + "".join(f"{n},Al,3.50\n" for n in range(9))


@pytest.mark.parametrize("kind", [CsvReader, ArrowCsvReader])
@pytest.mark.parametrize(
    ("text", "footer"),
    [
        (RECORDS, 1),
        (RECORDS + "Total,,31.50\n", 2),
        (RECORDS + "Total,,35.00\n9,Al,3.50\n", 1),
        (RECORDS + "40,A", 1),
        ("id,fee\n7,2\n", 1),
        ("name\nAl\nBo\n", 1),
    ],
)
def test_a_record_is_not_taken_for_the_footer(tmp_path, kind, text, footer):
    with pytest.raises(InputError, match=r"ends with a record.*drop_records=True"):
        read_all(kind(save(tmp_path, text), footer=footer))


@pytest.mark.parametrize("last", ["End", "Total,,1", "9", "99,All,31.50", ",,31.50", "Exported in May"])
def test_a_footer_is_left_out(tmp_path, last):
    assert len(read_all(CsvReader(save(tmp_path, f"{RECORDS}{last}\n"), footer=1))) == 9


def test_a_footer_that_looks_like_a_record_can_be_left_out(tmp_path):
    assert len(read_all(CsvReader(save(tmp_path, RECORDS), footer=1, drop_records=True))) == 8


@pytest.mark.parametrize("options", [{"footer": 1}, {"header_lines": 1}])
def test_fixed_width_records_are_not_left_out(tmp_path, options):
    path, columns = save(tmp_path, "D 17\nD 25\nD 31\nD 12\n"), {"type": 1, "fee": 3}
    with pytest.raises(InputError, match="drop_records=True"):
        read_all(FixedWidthReader(path, columns=columns, **options))
    path = save(tmp_path, "H 01\nD 17\nD 25\nT  2\n")
    assert len(read_all(FixedWidthReader(path, columns=columns, header_lines=1, footer=1))) == 2


@pytest.mark.parametrize("options", [{"header_line": 2}, {"header_line": 2, "columns": ["a", "b", "c"]}])
def test_a_record_is_not_taken_for_the_header(tmp_path, options):
    with pytest.raises(InputError, match="line 2: this is a record"):
        read_all(CsvReader(save(tmp_path, RECORDS), **options))
