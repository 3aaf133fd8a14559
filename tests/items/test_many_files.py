"""An option that one file asks for never drops records from the others."""

import pytest

from batch_celery import Chunk, Param, Partitioned
from batch_celery.errors import InputError
from batch_celery.items import CsvReader, one_per_file
from tests.items.file_support import read_all, save

PLAIN = "name,fee\nAl,4\nBo,9\nCy,2\n"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (PLAIN + "Total,15\n", {"footer": 1}, r"b\.csv ends with a record"),
        (PLAIN + "End of report\n", {"footer": 1}, r"b\.csv ends with a record"),
        ("Fees\n" + PLAIN, {"header_line": 2}, r"b\.csv, line 2: this is a record"),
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


@pytest.mark.parametrize("path", [Param("path"), "*.csv"])
@pytest.mark.parametrize(
    ("text", "options"), [(PLAIN + "Total,15\n", {"footer": 1}), ("Fees\n" + PLAIN, {"header_line": 2})]
)
def test_that_holds_for_a_partition_per_file(sqlite_batch, tmp_path, monkeypatch, path, text, options):
    monkeypatch.chdir(tmp_path)
    names = []
    step = Chunk(
        "load", reader=CsvReader(path, **options), writer=lambda rows, ctx: names.extend(row["name"] for row in rows)
    )
    job = sqlite_batch.job("load", Partitioned(step, one_per_file("*.csv")))
    save(tmp_path, text, "a.csv")
    save(tmp_path, PLAIN, "b.csv")
    assert "alike" in job.run().error.message
    save(tmp_path, text, "b.csv")
    assert (job.run().status, names) == ("COMPLETED", ["Al", "Bo", "Cy"] * 2)


def test_a_file_of_words_without_the_title_is_known_by_the_header_of_another(tmp_path):
    save(tmp_path, "Staff\nname,town\nAl,Rome\n", "a.csv")
    save(tmp_path, "name,town\nBo,Oslo\nCy,Bern\n", "b.csv")
    with pytest.raises(InputError, match=r"b\.csv, line 1: this is the header"):
        read_all(CsvReader(tmp_path / "*.csv", header_line=2))
