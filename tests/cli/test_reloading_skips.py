"""Exported skips load whole, with the options of the file that they came from."""

from pathlib import Path

import pytest

from batch_celery import Chunk, Param, Partitioned, Skip
from batch_celery.items import CsvReader
from tests.items.file_support import read_all


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: Partitioned(step, grid_size=2)])
def test_a_title_and_a_footer_cost_no_exported_record(sqlite_batch, cli, wrap):
    ids = []
    step = Chunk(
        "load",
        reader=CsvReader(Param("path"), {"id": int, "fee": int}, header_line=3, footer=2),
        writer=lambda rows, ctx: ids.extend(row["id"] for row in rows),
        skip=Skip(ValueError, limit=9),
    )
    job = sqlite_batch.job("load", wrap(step))
    Path("in.csv").write_text("Fees\nMay\nid,fee\n1,5\n2,?\n3,5\n4,5\n5,?\nTotal,25\nEnd\n")
    assert job.run({"path": "in.csv"}).status == "COMPLETED"
    assert cli("skips", 1, "--export", "bad.csv").code == 0
    Path("bad.csv").write_text(Path("bad.csv").read_text().replace("?", "5"))

    assert (job.run({"path": "bad.csv"}).status, sorted(ids)) == ("COMPLETED", [1, 2, 3, 4, 5])
    assert [row["id"] for row in read_all(CsvReader("bad.csv"))] == ["2", "5"]
