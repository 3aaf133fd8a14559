"""An option that one file asks for never drops records from the others."""

import pytest

from batch_celery.errors import InputError
from batch_celery.items import CsvReader
from tests.items.file_support import read_all, save

PLAIN = "name,fee\nAl,4\nBo,9\nCy,2\n"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (PLAIN + "Total,15\n", {"footer": 1}, r"b\.csv ends with a record"),
        (PLAIN + "End of report\n", {"footer": 1}, r"b\.csv ends with a record"),
        ("Fees\n" + PLAIN, {"header_line": 2}, r"b\.csv, line 1: this is the header"),
    ],
)
def test_a_footer_or_title_must_be_in_every_file(tmp_path, text, options, message):
    reader = CsvReader(tmp_path / "*.csv", **options)
    save(tmp_path, text, "a.csv")
    save(tmp_path, PLAIN, "b.csv")
    with pytest.raises(InputError, match=message):
        read_all(reader)
    save(tmp_path, text, "b.csv")
    assert [row["name"] for row in read_all(reader, grid=4)] == ["Al", "Bo", "Cy"] * 2
