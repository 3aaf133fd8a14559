"""Which files a path names, and what is said of those that hold no rows or no text."""

import bz2
import glob
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

from batch_celery import Chunk, Flow, Param, Partitioned
from batch_celery.errors import InputError
from batch_celery.items import CsvReader, CsvWriter, FixedWidthReader, JsonLinesReader, JsonLinesWriter, one_per_file
from batch_celery.items.arrow import ArrowCsvReader, ParquetReader
from tests.items.file_support import read_all, save
from tests.items.test_arrow import outcomes


@pytest.mark.parametrize("pattern", ["drop [1]/*.csv", "drop [1]/a[?].csv", "**/a[*].csv", "drop [1]/a[x].csv"])
def test_brackets_in_a_path_are_plain_text(sqlite_batch, tmp_path, monkeypatch, pattern):
    here = tmp_path / "in [2]"
    for path in (here / "drop [1]/a[x].csv", here / "drop 1/ax.csv"):
        path.parent.mkdir(parents=True)
        path.write_text(f"folder\n{path.parent.name}\n")
    monkeypatch.chdir(here)
    rows = []
    step = Chunk("load", reader=CsvReader(Param("path")), writer=lambda items, ctx: rows.extend(items))
    sqlite_batch.job("load", Partitioned(step, partitioner=one_per_file(Param("path")))).run({"path": pattern})
    assert rows == read_all(CsvReader(here / pattern)) == [{"folder": "drop [1]"}]


def test_a_pattern_that_a_launch_has_stored_still_matches(tmp_path):
    (tmp_path / "in [2]").mkdir()
    parquet.write_table(pa.table({"a": [1]}), tmp_path / "in [2]/a.parquet")
    assert outcomes(ParquetReader(f"{glob.escape(str(tmp_path))}/in [[]2]/*.parquet"))[0][0] == {"a": 1}


def zipped(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(name, "a,b\n")
    return data.getvalue()


def as_parquet():
    parquet.write_table(pa.table({"a": [1]}), data := io.BytesIO())
    return data.getvalue()


KINDS = {
    "zip archive": zipped("in.csv"),
    "xlsx": zipped("xl/workbook.xml"),
    "ods": zipped("content.xml"),
    "xls": bytes.fromhex("d0cf11e0a1b11ae1") + bytes(600),
    "bz2": bz2.compress(b"a,b\n"),
    "xz": lzma.compress(b"a,b\n"),
    "gzip": gzip.compress(b"a,b\n"),
    "Parquet": as_parquet(),
    "PDF": b"%PDF-1.7\n1 0 obj\n",
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_not_text_is_called_what_it_is(tmp_path, kind):
    path = save(tmp_path, KINDS[kind])
    for reader in (
        CsvReader(path, encoding="latin-1"),
        JsonLinesReader(path),
        FixedWidthReader(path, columns={"a": 1}),
    ):
        with pytest.raises(InputError, match=rf"in\.csv is .*{kind}.*, not text"):
            read_all(reader)


def test_text_that_starts_like_a_signature_is_text(tmp_path):
    assert read_all(CsvReader(save(tmp_path, "PAR1,BZh9\nx,y\n"))) == [{"PAR1": "x", "BZh9": "y"}]


@pytest.mark.parametrize("kept", [0, 2])
@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        (JsonLinesWriter, JsonLinesReader),
        (CsvWriter, lambda path: CsvReader(path, {"a": str})),
        (CsvWriter, lambda path: ArrowCsvReader(path, {"a": pa.string()})),
        (lambda path: CsvWriter(path, ["a"]), ArrowCsvReader),
        (lambda path: CsvWriter(path, ["a"], header=False), lambda path: CsvReader(path, columns=["a"])),
        (
            lambda path: CsvWriter(path, ["a"], header=False, encoding="utf-8-sig"),
            lambda p: CsvReader(p, columns=["a"]),
        ),
        (
            lambda path: CsvWriter(path, ["a"], header=False, encoding="utf-16"),
            lambda path: ArrowCsvReader(path, columns=["a"], encoding="utf-16"),
        ),
    ],
)
def test_what_a_writer_left_for_an_empty_partition_is_zero_rows(sqlite_batch, tmp_path, writer, reader, kept):
    source, counts = save(tmp_path, "a\n" + "x\n" * kept + "drop\n" * 50), []
    pick = Chunk(
        "pick",
        reader=CsvReader(source),
        processor=lambda row: row if row["a"] == "x" else None,
        writer=writer(tmp_path / "out.txt"),
    )
    load = Chunk("load", reader=reader(tmp_path / "out-*.txt"), writer=lambda items, ctx: counts.append(len(items)))
    execution = sqlite_batch.job("two", Flow(Partitioned(pick, grid_size=2), Partitioned(load, grid_size=2))).run()
    assert (execution.status, sum(counts)) == ("COMPLETED", kept)
    assert outcomes(reader(max(tmp_path.glob("out-*.txt")))) == []


def test_a_gzip_file_of_no_bytes_is_cut_short(tmp_path):
    with pytest.raises(InputError, match="not a whole gzip file"):
        read_all(CsvReader(save(tmp_path, "", "in.csv.gz")))
