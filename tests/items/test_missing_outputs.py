"""A restart notices output that has gone missing, unless the job itself removed it."""

import os
import time

import pytest

from batch_celery import Chunk, Flow, Partitioned, Tasklet
from batch_celery.items import CsvReader, CsvWriter
from tests.items.file_support import save


def export_and_load(batch, folder, broken, loaded, tidy=lambda ctx: None):
    def process(row):
        assert not ("export" in broken and row["name"] == "n60")
        return row

    def gate(ctx):
        assert "gate" not in broken

    source = CsvReader(save(folder, "name\n" + "".join(f"n{n}\n" for n in range(100))))
    export = Chunk("export", reader=source, processor=process, writer=CsvWriter(folder / "out/x.csv"))
    load = Chunk("load", reader=CsvReader(folder / "out/*.csv"), writer=lambda rows, ctx: loaded.extend(rows))
    return batch.job("j", Flow(Partitioned(export, grid_size=4), Tasklet("tidy", tidy), Tasklet("gate", gate), load))


@pytest.mark.parametrize("failing", ["export", "gate"])
def test_a_restart_is_refused_until_the_file_is_back(batch, tmp_path, failing):
    broken, loaded = [failing], []
    job = export_and_load(batch, tmp_path, broken, loaded)
    assert job.run().status == "FAILED"
    broken.clear()
    first = min(tmp_path.glob("out/x*.csv"))
    first.rename(tmp_path / "away")
    os.utime(first.parent, (time.time() + 1,) * 2)  # No person is as quick as this test.
    for _ in range(2):
        assert f"{first} was written by step 'export', and is missing" in job.run().error.message
    (tmp_path / "away").rename(first)
    assert (job.run().status, len(loaded)) == ("COMPLETED", 100)


@pytest.mark.parametrize("failing", ["export", "gate"])
def test_the_loss_can_be_accepted(sqlite_batch, tmp_path, failing):
    broken = [failing]
    job = export_and_load(sqlite_batch, tmp_path, broken, [])
    job.run()
    broken.clear()
    min(tmp_path.glob("out/x*.csv")).unlink()
    os.utime(tmp_path / "out", (time.time() + 1,) * 2)  # A removal within 10 ms of the last step counts as the job's.
    assert job.run().restart(accept_changed_files=True, here=True).status == "COMPLETED"


def test_the_job_may_remove_its_own_output(batch, tmp_path):
    broken = ["gate"]
    job = export_and_load(batch, tmp_path, broken, [], lambda ctx: min(tmp_path.glob("out/x*.csv")).unlink())
    assert job.run().status == "FAILED"
    broken.clear()
    assert job.run().status == "COMPLETED"
