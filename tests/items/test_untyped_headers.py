"""Without a row type, no title, second header or count of rows passes for a header or a record."""

import pytest

from batch_celery.errors import InputError
from batch_celery.items import CsvReader
from tests.items.file_support import read_all, save

BODY = "2026-01-01,5\n2026-01-02,6\n"


@pytest.mark.parametrize(
    ("text", "option", "value"),
    [
        ("Account,12345\nname,amount\nann,5\nbob,6\n", "header_line", 2),
        ("Account,Main\nday,amount\n" + BODY, "header_line", 2),
        ("name,amount\n,(EUR)\nann,5\nbob,6\n", "header_line", 2),
        ("name\nann\nbob\n(2 rows)\n", "footer", 1),
        ("id\n7\n9\n\n(2 rows affected)\n", "footer", 1),
    ],
)
def test_a_row_that_is_no_record_is_refused_with_the_option_to_set(tmp_path, text, option, value):
    path = save(tmp_path, text)
    with pytest.raises(InputError, match=f"{option}={value}"):
        read_all(CsvReader(path))
    assert len(read_all(CsvReader(path, **{option: value}, columns=["a", "b"] if ",(" in text else None))) == 2


@pytest.mark.parametrize("first", ["n/a,n/a", "2026-01-03,oops", "someday,", ",7"])
def test_an_odd_first_record_is_a_record(tmp_path, first):
    assert len(read_all(CsvReader(save(tmp_path, f"day,amount\n{first}\n{BODY}")))) == 3
