"""Zips as people make them, and the limit on what a file unpacks to."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

from batch_celery import Chunk, Flow, Partitioned, Tasklet
from batch_celery.errors import InputError
from batch_celery.items import CsvReader, one_per_file
from tests.items.file_support import read_all, read_records, save
from tests.storage.support import on, table, zipped

TEXT = table([1, 2])
ROWS = [{"id": "1"}, {"id": "2"}]
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zip": lambda data: zipped({"a.csv": data})}


@pytest.mark.parametrize(
    "members",
    [
        {"a.csv": TEXT, "__MACOSX/": "", "__MACOSX/._a.csv": b"\0\5\26\7"},
        {"März/": "", "März/.DS_Store": b"\0", "März/Übersicht.CSV": TEXT, "__MACOSX/März/._Übersicht.CSV": b"\0"},
        {"export\\": "", "export\\a.txt": TEXT, "export\\Thumbs.db": b"\0", "desktop.ini": "x"},
        {"./a.csv": "\ufeff" + TEXT},
    ],
)
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_clutter_and_folders_in_a_zip_are_passed_over(tmp_path, members, method):
    assert read_all(CsvReader(save(tmp_path, zipped(members, method), "IN.ZIP"))) == ROWS


@on("disk", "memory")
def test_the_files_of_a_zip_are_named_after_it(sqlite_batch, folder):
    path = folder.put("in.zip", zipped({"x/b.csv": table([2]), "x/a.csv": table([1]), "read me.txt": "Hello"}))
    with pytest.raises(InputError, match=r"holds 3 files: 'x/b.csv', 'x/a.csv', 'read me.txt'.* in\.zip/\*\.csv"):
        read_all(CsvReader(path))
    with pytest.raises(InputError, match=r"in\.zip/c\.csv does not exist.*'x/b.csv'"):
        read_all(CsvReader(f"{path}/c.csv"))
    assert read_all(CsvReader(f"{path}/x/b.csv")) == ROWS[1:]
    for pattern in (f"{path}/*.csv", folder / "*.zip/x/?.csv"):
        found = [(at.source, at.line, row) for at, row in read_records(CsvReader(pattern), size=1, restart=True)]
        assert found == [(f"{path}/x/a.csv", 2, ROWS[0]), (f"{path}/x/b.csv", 2, ROWS[1])]

    step = Chunk("load", reader=CsvReader(f"{path}/*.csv"), writer=lambda items, ctx: None)
    parts = Partitioned(step, partitioner=one_per_file(f"{path}/*.csv"))
    job = sqlite_batch.job("load", Flow(parts, Tasklet("next", lambda ctx: 1 / 0)))
    assert [(each.partition, each.counts.read) for each in job.run().steps["load"].partitions] == [
        ("a.csv", 1),
        ("b.csv", 1),
    ]
    folder.put("in.zip", zipped({"x/b.csv": table([3]), "x/a.csv": table([1])}))
    assert "has changed since step 'load'" in job.run().error.message


def test_a_folder_may_be_named_like_a_zip(tmp_path):
    (tmp_path / "in.zip").mkdir()
    assert read_all(CsvReader(save(tmp_path / "in.zip", TEXT))) == read_all(CsvReader(tmp_path / "in.zip/*")) == ROWS


def encrypted():
    data = bytearray(zipped({"a.csv": TEXT}))
    data[6] |= 1
    data[data.index(b"PK\1\2") + 8] |= 1
    return bytes(data)


def tarred():
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.zip", encrypted(), "is encrypted"),
        ("in.zip", zipped({"empty/": ""}), "holds no file"),
        ("in.zip", zipped({"a.csv": TEXT}, zipfile.ZIP_BZIP2), "packed with bzip2"),
        ("in.zip", zipped({"a.csv": TEXT}, zipfile.ZIP_STORED).replace(b"2\r\n", b"3\r\n"), "Bad CRC"),
        ("in.zip", zipped({"a.zip": zipped({"a.csv": TEXT})}), "holds is a zip archive"),
        ("in.zip", zipped({"xl/workbook.xml": "", "x": ""}), "Excel workbook"),
        ("in.tar.gz", tarred(), "holds is a tar archive"),
        *[(f"in.{kind}", pack(TEXT.encode())[:-6], "not a whole") for kind, pack in PACKERS.items()],
        *[(f"in.{kind}", content, "not a whole") for kind in PACKERS for content in (b"", TEXT)],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_all(CsvReader(save(tmp_path, content, name)))


@pytest.mark.parametrize("kind", PACKERS)
def test_unpacking_stops_at_the_limit(tmp_path, kind):
    path = save(tmp_path, PACKERS[kind](TEXT.encode()), f"in.{kind}")
    assert read_all(CsvReader(path, max_unpacked_size=len(TEXT))) == ROWS
    with pytest.raises(InputError, match=r"more than the limit of 9 bytes.*max_unpacked_size"):
        read_all(CsvReader(path, max_unpacked_size=len(TEXT) - 1))


def test_a_zip_is_refused_by_the_size_that_it_declares(tmp_path):
    data = bytearray(zipped({"a.csv": TEXT}))
    at = data.index(b"PK\1\2") + 24
    data[at : at + 4] = (1 << 30).to_bytes(4, "little")
    with pytest.raises(InputError, match="more than the limit of 268,435,456 bytes"):
        read_all(CsvReader(save(tmp_path, bytes(data), "in.zip")))


def test_the_limit_is_for_all_the_files_that_a_pattern_takes_from_a_zip(tmp_path):
    path = save(tmp_path, zipped({"a.csv": TEXT, "b.csv": TEXT, "c.txt": TEXT}), "in.zip") / "*.csv"
    assert read_all(CsvReader(path, max_unpacked_size=2 * len(TEXT))) == ROWS * 2
    with pytest.raises(InputError, match="more than the limit"):
        read_all(CsvReader(path, max_unpacked_size=2 * len(TEXT) - 1))
