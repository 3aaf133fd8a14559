"""Output to URLs, and one merged file from a partitioned step."""

from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from batch_celery import Chunk, Flow, Param, Partitioned, Skip, Tasklet
from batch_celery.items import CsvReader, CsvWriter, FixedWidthWriter, JsonLinesReader, JsonLinesWriter, MultiWriter
from batch_celery.items.arrow import ParquetWriter
from batch_celery.items.files.writing.file_writer import FileWriter
from batch_celery.runtime.claim import ClaimedUnit
from tests.items.file_support import save
from tests.storage.support import failing_once_at, on, run_to_the_end, table

IDS = range(1, 13)


def export(tmp_path, writer, *fail_at, ids=IDS, **options):
    reader = CsvReader(save(tmp_path, table(ids)), {"id": int})
    return Chunk("export", reader=reader, processor=failing_once_at(*fail_at), writer=writer, size=2, **options)


def fail_once_after(monkeypatch, owner, name, when=lambda self: True):
    real, calls = getattr(owner, name), []

    def failing(self, *arguments, **options):
        result = real(self, *arguments, **options)
        if when(self) and not calls:
            calls.append(self)
            raise RuntimeError("It fails here.")
        return result

    monkeypatch.setattr(owner, name, failing)


@on("memory", "s3", "sftp")
def test_a_file_is_published_whole_after_restarts_and_leaves_no_litter(sqlite_batch, tmp_path, folder, monkeypatch):
    writer = CsvWriter(folder / "out.csv", trailer=lambda totals, ctx: [totals.count], **folder.options)
    job = sqlite_batch.job("export", export(tmp_path, writer, 5, 9))
    assert job.run().status == "FAILED"
    assert "out.csv" not in folder.contents()
    fail_once_after(monkeypatch, FileWriter, "before_finish")
    fail_once_after(monkeypatch, FileWriter, "finish")
    assert run_to_the_end(job) == 4
    assert folder.contents() == {"out.csv": table([*IDS, 12]).encode()}


@pytest.mark.parametrize("merge", [False, True])
def test_a_failure_at_every_item_gives_the_unbroken_file(sqlite_batch, tmp_path, folder, merge):
    step = export(tmp_path, CsvWriter(folder / "out.csv", merge=merge), *IDS)
    assert run_to_the_end(sqlite_batch.job("export", Partitioned(step, grid_size=3) if merge else step)) > 3
    assert folder.contents() == {"out.csv": table(IDS).encode()}


@on("disk", "memory")
@pytest.mark.parametrize("merge", [False, True])
def test_a_parquet_file_has_every_row_after_failures(sqlite_batch, tmp_path, folder, merge, monkeypatch):
    step = export(tmp_path, ParquetWriter(folder / "out.parquet", {"id": pa.int64()}, merge=merge), 3, 9)
    fail_once_after(monkeypatch, FileWriter, "finish", lambda writer: not writer._is_part)
    assert run_to_the_end(sqlite_batch.job("export", Partitioned(step, grid_size=3) if merge else step)) > 2
    ((name, data),) = folder.contents().items()
    assert (name, parquet.read_table(pa.BufferReader(data))["id"].to_pylist()) == ("out.parquet", list(IDS))


def test_a_write_that_is_undone_leaves_no_bytes(sqlite_batch, tmp_path, folder):
    def refuse(items, ctx):
        if {"id": 4} in items:
            raise ValueError("Not this one.")

    writer = MultiWriter(CsvWriter(folder / "out.csv"), refuse)
    sqlite_batch.job("export", export(tmp_path, writer, skip=Skip(ValueError, limit=1))).run()
    assert folder.contents() == {"out.csv": table(n for n in IDS if n != 4).encode()}


@pytest.mark.parametrize("damage", ["remove", "change"])
@pytest.mark.parametrize("merge", [False, True])
@on("disk", "memory")
def test_damaged_unfinished_output_is_never_published(sqlite_batch, tmp_path, folder, damage, merge):
    step = export(tmp_path, CsvWriter(folder / "out.csv", merge=merge), 12)
    job = sqlite_batch.job("export", Partitioned(step, grid_size=2) if merge else step)
    job.run()
    name, data = next((name, data) for name, data in folder.contents().items() if b"2\r\n" in (data or b""))
    folder.files.rm(folder / name) if damage == "remove" else folder.put(name, data.replace(b"2", b"7"))
    assert "missing" in job.run().error.message
    assert "out.csv" not in folder.contents()


@on("disk", "memory", "s3", "sftp")
def test_partitions_merge_in_order_with_one_header_and_one_trailer(sqlite_batch, tmp_path, folder, monkeypatch):
    options = {"merge": True, **folder.options}
    totals = {"trailer": lambda totals, ctx: [totals.count, totals.sums["id"]], "sums": ["id"]}
    writer = CsvWriter(folder / "out.csv", header=lambda ctx: "H", encoding="utf-16", **totals, **options)
    job = sqlite_batch.job("export", Partitioned(export(tmp_path, writer, 3), grid_size=3))
    assert job.run().status == "FAILED"
    assert "out.csv" not in folder.contents()
    fail_once_after(monkeypatch, FileWriter, "merge_parts")
    fail_once_after(monkeypatch, ClaimedUnit, "commit", lambda claim: claim.unit.stage == "close")
    fail_once_after(monkeypatch, FileWriter, "remove_parts")
    assert run_to_the_end(job) == 4
    assert folder.contents() == {"out.csv": f"H\r\n{table(IDS)}12,78\r\n".encode("utf-16")}


@on("disk", "memory")
def test_each_writer_merges_even_if_partitions_are_empty(sqlite_batch, tmp_path, folder):
    writer = MultiWriter(
        CsvWriter(folder / "a.csv", merge=True),
        JsonLinesWriter(folder / "a.jsonl", merge=True),
        FixedWidthWriter(folder / "a.txt", {"id": 3}, merge=True),
        lambda items, ctx: None,
    )
    reader = CsvReader(save(tmp_path, table(IDS)), {"id": int})
    step = Chunk("export", reader=reader, processor=lambda row: row if row["id"] in (7, 12) else None, writer=writer)
    seen = []
    whole = Partitioned(step, grid_size=4, aggregate=lambda ctx, partitions: seen.extend(folder.contents()))
    run_to_the_end(sqlite_batch.job("export", whole))
    assert "a.csv" in seen
    assert folder.contents() == {
        "a.csv": b"id\r\n7\r\n12\r\n",
        "a.jsonl": b'{"id":7}\n{"id":12}\n',
        "a.txt": b"007\n012\n",
    }


@on("disk", "memory")
def test_a_restart_merges_again_if_the_file_was_replaced(sqlite_batch, tmp_path, folder):
    step, fail_once = export(tmp_path, CsvWriter(folder / "out.csv", merge=True)), failing_once_at(0)
    job = sqlite_batch.job("export", Partitioned(step, grid_size=2, aggregate=lambda *_: fail_once({"id": 0}) and None))
    assert job.run().status == "FAILED"
    folder.put("out.csv", "The file of another run")
    assert job.run().status == "COMPLETED"
    assert folder.contents() == {"out.csv": table(IDS).encode()}


def test_a_plan_of_no_partitions_gives_a_file_of_no_rows(sqlite_batch, tmp_path, folder):
    step = export(tmp_path, CsvWriter(folder / "out.csv", ["id"], merge=True))
    run_to_the_end(sqlite_batch.job("export", Partitioned(step, partitioner=lambda ctx, grid_size: {})))
    assert folder.contents() == {"out.csv": b"id\r\n"}


def test_partitions_with_different_columns_are_not_merged(sqlite_batch, tmp_path, folder):
    reader = JsonLinesReader(save(tmp_path, '{"a": 1, "b": 2}\n{"b": 3, "a": 4}\n'))
    step = Chunk("export", reader=reader, writer=CsvWriter(folder / "out.csv", merge=True))
    assert "columns=[...]" in sqlite_batch.job("export", Partitioned(step, grid_size=2)).run().error.message
    assert "out.csv" not in folder.contents()


@pytest.mark.parametrize("first", [False, True])
def test_merge_cannot_be_switched_in_mid_run(sqlite_batch, tmp_path, folder, first):
    writer = CsvWriter(folder / "out.csv", merge=first)
    step = Partitioned(export(tmp_path, writer, 1), grid_size=3)
    assert sqlite_batch.job("export", step).run().status == "FAILED"
    writer.merges = not first
    del sqlite_batch.jobs["export"]
    assert "merge=True" in sqlite_batch.job("export", step).run().error.message
    assert "out.csv" not in folder.contents()


@on("memory", "s3", "sftp")
def test_a_run_with_fewer_partitions_removes_the_earlier_files(sqlite_batch, tmp_path, folder):
    step = export(tmp_path, CsvWriter(folder / "out.csv", **folder.options))
    for parts in (3, 2):
        run_to_the_end(sqlite_batch.job(f"export{parts}", Partitioned(step, grid_size=parts)))
    files = {name: data for name, data in folder.contents().items() if not name.endswith(".runs")}
    assert list(files) == ["out-part1.csv", "out-part2.csv"]
    assert b"".join(files.values()).replace(b"\nid\r", b"") == table(IDS).encode()


def test_a_restart_refuses_an_object_that_another_run_has_replaced(sqlite_batch, folder):
    def send(ctx):
        assert ctx.params.path != folder / "a.csv"

    step = Chunk("export", reader=CsvReader(Param("path")), writer=CsvWriter(folder / "out.csv"))
    job = sqlite_batch.job("export", Flow(step, Tasklet("send", send)))
    first, second = ({"path": folder.put(name, table([name]))} for name in ("a.csv", "b.csv"))
    assert [job.run(first).status, job.run(second).status] == ["FAILED", "COMPLETED"]
    assert "has since been replaced by execution 2" in job.run(first).error.message


@pytest.mark.parametrize(
    ("name", "message"), [("a[1].csv", "without any of"), ("sub", "it is a folder"), ("{partition}.csv", "take {")]
)
def test_a_url_that_cannot_be_written_is_refused(sqlite_batch, tmp_path, folder, name, message):
    folder.put("sub/a.csv", "a")
    step = export(tmp_path, CsvWriter(folder / name, merge=True))
    assert message in sqlite_batch.job("export", step).run().error.message


@pytest.mark.slow
def test_a_misspelt_bucket_is_not_created(sqlite_batch, tmp_path, s3):
    step = export(tmp_path, CsvWriter("s3://no-such-bucket/out.csv", storage_options=s3.options))
    message = sqlite_batch.job("export", step).run().error.message
    assert message.startswith("Cannot write to s3://no-such-bucket: that bucket or folder does not exist")
    assert not s3.files.exists("no-such-bucket")


def test_a_url_that_was_made_a_path_is_not_written_to_the_disk(sqlite_batch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = export(tmp_path, CsvWriter(Path("memory://out") / "out.csv"))
    assert "Path drops a slash" in sqlite_batch.job("export", step).run().error.message
    assert not Path("memory:").exists()


def test_a_restart_refuses_a_pattern_that_lacks_an_output_which_was_deleted(sqlite_batch, tmp_path, folder):
    rows, fail_once = [], failing_once_at(0)
    job = sqlite_batch.job(
        "export",
        Flow(
            Partitioned(export(tmp_path, CsvWriter(folder / "out.csv")), grid_size=2),
            Tasklet("check", lambda ctx: fail_once({"id": 0}) and None),
            Chunk("load", CsvReader(folder / "out-*.csv", {"id": int}), lambda items, ctx: rows.extend(items)),
        ),
    )
    assert job.run().status == "FAILED"
    folder.files.mv(folder / "out-part1.csv", folder / "away.csv")
    assert "out-part1.csv was written by step 'export', and is missing now" in job.run().error.message
    folder.files.mv(folder / "away.csv", folder / "out-part1.csv")
    assert (job.run().status, [row["id"] for row in rows]) == ("COMPLETED", list(IDS))
