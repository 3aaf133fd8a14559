"""Every file reader gives the unbroken run's output, however it is split and wherever it is interrupted."""

import bz2
import csv
import gzip
import io
import lzma
import os
import random
import shutil
from datetime import date
from decimal import Decimal

import fsspec
import pytest

from batch_celery import Chunk, Param, Partitioned, Skip
from batch_celery.errors import InputError
from batch_celery.items import (
    BadRecord,
    CsvReader,
    ExcelReader,
    FixedWidthReader,
    JsonLinesReader,
    XmlReader,
    byte_ranges,
    one_per_file,
)
from tests.items.file_support import context, count_and_peak, opened, read_all, read_chunk, read_records, save
from tests.items.workbooks import workbook
from tests.storage.support import zipped

ROW = {"id": int, "name": str}
IDS = range(1, 24)
BAD = 5
EXPECTED = [{"id": n, "name": f"é{n}"} for n in IDS if n != BAD]


def lines(template, ids=IDS):
    ends = ["\n", "\r\n", "\r", "\n\n"]
    return "".join(template.format(id='"?"' if n == BAD else n, name=f"é{n}") + ends[n % 4] for n in ids)


def csv_text(ids=IDS):
    return "\ufeffid,name,note\r\n" + lines('{id},{name},"#a,\n""b"""', ids)


def many_files(folder):
    for name, ids in {"b.csv": IDS[9:], "a.csv": IDS[:9], "ab.csv": []}.items():
        save(folder, csv_text(ids), name)
    return CsvReader(folder / "*.csv", ROW)


def many_workbooks(folder):
    for name, ids in {"b.xlsx": IDS[9:], "a.xlsx": IDS[:9], "ab.xlsx": []}.items():
        rows = [row for n in ids for row in [["?" if n == BAD else n, f"é{n}", "a\nb"], []][: 1 + (n % 4 == 3)]]
        workbook(folder, [["Title"], ["id", "name", "note"], *rows, ["End"]], name)
    return ExcelReader(folder / "*.xlsx", ROW, header_line=2, footer=1)


def xml_text():
    return '<all xmlns="urn:a">' + lines("<row id='{id}'>\n<name>{name}</name></row>") + "</all>"


def in_memory(folder, content, name):
    fsspec.filesystem("memory").pipe_file(url := f"memory://{folder}/{name}".replace("///", "//"), content)
    return url


ZIP = zipped({"x/b.csv": csv_text(IDS[9:]), "x/a.csv": csv_text(IDS[:9]), "__MACOSX/x/._a.csv": "\0"})
ALIKE = ("bzip2", "xz", "zip", "url", "open file")
"""To a job, these are like "gzip" and the zip at a URL. So they are restarted only without one, which is quicker."""
READERS = {
    "bzip2": lambda folder: CsvReader(save(folder, bz2.compress(csv_text().encode()), "in.csv.bz2"), ROW),
    "xz": lambda folder: CsvReader(save(folder, lzma.compress(csv_text().encode()), "in.csv.xz"), ROW),
    "zip": lambda folder: CsvReader(save(folder, zipped({"in.csv": csv_text()}), "in.zip"), ROW),
    "url": lambda folder: CsvReader(in_memory(folder, csv_text().encode(), "in.csv"), ROW),
    "files in a zip at a url": lambda folder: CsvReader(in_memory(folder, ZIP, "in.zip") + "/*.csv", ROW),
    "open file": lambda folder: CsvReader(lambda ctx: io.BytesIO(csv_text().encode()), ROW),
    "excel": many_workbooks,
    "xml": lambda folder: XmlReader(save(folder, xml_text(), "in.xml"), "row", ROW),
    "csv": lambda folder: CsvReader(save(folder, csv_text()), ROW),
    "gzip": lambda folder: CsvReader(save(folder, gzip.compress(csv_text().encode()), "in.csv.gz"), ROW),
    "utf-16": lambda folder: CsvReader(save(folder, csv_text()[1:].encode("utf-16")), ROW, encoding="utf-16"),
    "footer": lambda folder: CsvReader(save(folder, csv_text() + "Total,,\n\n23 rows\n,,\n"), ROW, footer=2),
    "glob": many_files,
    "jsonl": lambda folder: JsonLinesReader(save(folder, lines('{{"id": {id}, "name": "{name}"}}')), ROW),
    "fixed": lambda folder: FixedWidthReader(
        save(folder, "ID NAME\n" + lines("{id:>3}{name:<5}")), ROW, columns={"id": 3, "name": 5}, header_lines=1
    ),
}


@pytest.fixture(params=READERS)
def reader(request, tmp_path):
    return READERS[request.param](tmp_path)


def comparable(records):
    return [(origin, str(item)) for origin, item in records]


@pytest.mark.parametrize("grid", [None, 2, 5, 100])
def test_a_restart_at_every_position_gives_the_unbroken_run(reader, grid):
    unbroken = read_records(reader)
    assert [item for _, item in unbroken if not isinstance(item, BadRecord)] == EXPECTED
    assert len(unbroken) == len(IDS)
    for size in (1, 7, 50):
        assert comparable(read_records(reader, size=size, grid=grid, restart=True)) == comparable(unbroken)


@pytest.mark.parametrize(("size", "grid"), [(1, None), (7, None), (50, None), (2, 3)])
@pytest.mark.parametrize("reader", [name for name in READERS if name not in ALIKE], indirect=True)
@pytest.mark.slow
def test_a_job_that_fails_at_every_item_writes_each_once(sqlite_batch, reader, size, grid):
    written, failed = [], set()

    def write(items, ctx):
        if new := {item["id"] for item in items} - failed:
            failed.update(new)
            raise RuntimeError("The writer is down.")
        written.extend(items)

    step = Chunk("load", reader=reader, writer=write, size=size, skip=Skip(BadRecord, limit=1))
    job = sqlite_batch.job("load", Partitioned(step, grid_size=grid) if grid else step)
    runs = [job.run()]
    while runs[-1].status == "FAILED" and len(runs) <= len(IDS):
        runs.append(job.run())

    assert runs[-1].status == "COMPLETED"
    assert len(runs) > 1
    assert sorted(written, key=lambda item: item["id"]) == EXPECTED
    (bad,) = [origin for origin, item in read_records(reader) if isinstance(item, BadRecord)]
    assert [(skip.source, skip.line, skip.record) for skip in runs[-1].skips()] == [(bad.source, bad.line, bad.record)]


def one_pass(text, **dialect):
    """What Python's csv module reads, as (first line, cells), without the header and blank rows."""
    reader, first, records = csv.reader(io.StringIO(text, newline=""), **dialect), 1, []
    for cells in reader:
        if "".join(cells).strip():
            records.append((first, cells))
        first = reader.line_num + 1
    return records[1:]


def without_text_after_quotes(text, **dialect):
    """The records that the csv module takes when it is strict, and any whose quote is never closed."""
    lines = io.StringIO(text, newline="").readlines()
    reader, first, kept = csv.reader(lines, **dialect), 0, []
    for _ in reader:
        record, first = lines[first : reader.line_num], reader.line_num
        try:
            list(csv.reader(record, strict=True, **dialect))
        except csv.Error as error:
            if "expected after" in str(error):
                continue
        kept += record
    return "".join(kept)


@pytest.mark.parametrize("seed", range(8))
def test_partitions_together_equal_one_pass_of_the_csv_module(tmp_path, seed):
    chance = random.Random(seed)
    pieces = ['"', '"', '""', ",", ",", ', "', ',"', '",', "\n", "\n", "\r\n", "\r", " ", "x", "é", "\x0b"]
    for _ in range(60):
        spaces = chance.random() < 0.3
        body = "".join(chance.choices(pieces, k=chance.randrange(150)))
        text = "a,b\nx,y,z\nx,y\n" + without_text_after_quotes(body, skipinitialspace=spaces)
        reader = CsvReader(save(tmp_path, text), header_line=1, delimiter=",", skip_spaces=spaces)
        if one_pass(text + "\nend", skipinitialspace=spaces)[-1][1] != ["end"]:
            with pytest.raises(InputError, match="a quote opens here and is never closed"):
                read_all(reader, grid=chance.randrange(9))
            continue
        expected = [
            (line, cells if len(cells) == 2 else None) for line, cells in one_pass(text, skipinitialspace=spaces)
        ]
        records = read_records(reader, grid=chance.randrange(20), size=chance.randint(1, 5), restart=True)
        assert [
            (at.line, None if isinstance(row, BadRecord) else list(row.values())) for at, row in records
        ] == expected


def test_a_file_of_many_blocks_is_split_evenly_and_keeps_its_line_numbers(tmp_path):
    text = "a,b\r\n" + "".join(f'{n},"{n} ""x""\r\n,y"\r\n' if n % 3 else f'{n},5" nail\r\n' for n in range(12_000))
    reader = CsvReader(save(tmp_path, text))
    records = read_records(reader, grid=3, size=777, restart=True)
    assert [(origin.line, list(row.values())) for origin, row in records] == one_pass(text)
    for partition in reader.partitions(context(), 3).values():
        with opened(reader, partition=partition) as running:
            assert running.progress() == 0
            read_chunk(running, 2000)
            assert 0.4 < running.progress() < 0.6
            assert 1500 < len(read_chunk(running, 9999)) < 2500
            assert running.progress() == 1


def test_an_origin_holds_the_record_and_header_as_they_stood(tmp_path):
    path = save(tmp_path, '\ufeffid;name\r\n1;"a\r\nb"\r\n\r\nx;"c"\r\n')
    assert [(at.source, at.line, at.record, at.header) for at, _ in read_records(CsvReader(path, ROW))] == [
        (str(path), 2, '1;"a\r\nb"', "id;name"),
        (str(path), 5, 'x;"c"', "id;name"),
    ]


def test_memory_does_not_grow_with_the_file(tmp_path):
    reader = CsvReader(save(tmp_path, "id,name\n" + f"1,{'x' * 500}\n" * 80_000), ROW)
    count, peak = count_and_peak(reader, 1000)
    assert count == 80_000 and peak < 10_000_000  # The file has 40 MB.


def checkpoint_after(reader, count):
    with opened(reader) as running:
        read_chunk(running, count)
        return running.checkpoint()


def change_keeping_size_and_time(path):
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"20,", b"99,"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_changed_file_is_refused_on_restart_and_between_partitions(tmp_path):
    reader = CsvReader(path := save(tmp_path, csv_text()))
    checkpoint, plan = checkpoint_after(reader, 21), reader.partitions(context(), 2)
    change_keeping_size_and_time(path)
    for start in ({"checkpoint": checkpoint}, *({"partition": partition} for partition in plan.values())):
        with pytest.raises(InputError, match=r"in\.csv has changed"), opened(reader, **start):
            pass


def test_a_file_that_changes_while_it_is_read_is_refused_for_good(tmp_path):
    path = save(tmp_path, "a,b\n" + "20,x\n" * 30_000)
    with opened(CsvReader(path)) as running:
        running.read_into(items := [], 10)
        path.write_bytes(path.read_bytes().replace(b"20,", b"999,"))
        for _ in range(2):
            with pytest.raises(InputError):
                running.read_into(items, 30_000)
    assert {item["a"] for item in items} == {"20"}


@pytest.mark.parametrize("how", ["touch", "copy", "move"])
def test_the_same_bytes_are_the_same_file(tmp_path, how):
    reader, path = CsvReader(Param("path"), ROW), save(tmp_path, csv_text())
    with opened(reader, path=path) as running:
        read_chunk(running, 20)
        checkpoint = running.checkpoint()
    if how == "touch":
        os.utime(path, (1, 1))
    elif how == "copy":
        os.replace(shutil.copy(path, tmp_path / "copy"), path)
    else:
        path = path.rename(tmp_path / "moved.csv")
    with opened(reader, checkpoint, path=path) as running:
        assert [item for _, item in read_chunk(running, 9)] == EXPECTED[-3:]


def test_a_restart_that_is_given_another_file_does_not_go_on_with_the_first(tmp_path):
    checkpoint = checkpoint_after(CsvReader(save(tmp_path, csv_text())), 3)
    other = CsvReader(save(tmp_path, csv_text(IDS[1:]), "other.csv"))
    with pytest.raises(InputError, match=r"other\.csv has changed"), opened(other, checkpoint):
        pass


def test_a_pattern_keeps_the_files_that_it_first_matched(tmp_path):
    reader = many_files(tmp_path)
    checkpoint = checkpoint_after(reader, 20)
    save(tmp_path, csv_text(), "0.csv")
    save(tmp_path, csv_text(), "z.csv")
    with opened(reader, checkpoint) as running:
        assert [item for _, item in read_chunk(running, 99)] == EXPECTED[-3:]
    save(tmp_path, csv_text(), "a.csv")
    with pytest.raises(InputError, match=r"a\.csv has changed"), opened(reader, checkpoint):
        pass


@pytest.mark.parametrize("options", [{"delimiter": ";"}, {"encoding": "cp1252"}, {"header_line": 2}, {"footer": 2}])
def test_a_restart_with_options_that_move_the_records_is_refused(tmp_path, options):
    path = save(tmp_path, "a,b\nc,d\ne,f\ng,h\n")
    checkpoint = checkpoint_after(CsvReader(path), 2)
    with pytest.raises(InputError, match="earlier options"), opened(CsvReader(path, **options), checkpoint):
        pass


def test_a_restart_may_leave_out_a_footer_that_is_still_unread(tmp_path):
    path = save(tmp_path, "id,name\n1,a\n2,b\nthat is all\n")
    with opened(CsvReader(path, ROW, footer=1), checkpoint_after(CsvReader(path, ROW), 1)) as running:
        assert [item for _, item in read_chunk(running, 9)] == [{"id": 2, "name": "b"}]


@pytest.mark.parametrize("split", ["one_per_file", "one_per_file of the same pattern", "byte_ranges"])
def test_file_partitioners_cover_every_row(sqlite_batch, tmp_path, split):
    whole, written = many_files(tmp_path), {}
    reader, partitioner = whole, byte_ranges(whole, size=100)
    if split == "one_per_file":
        reader, partitioner = CsvReader(Param("path"), ROW), one_per_file(Param("path"))
    elif split != "byte_ranges":
        partitioner = one_per_file(whole.path)
    step = Chunk(
        "load",
        reader=reader,
        writer=lambda items, ctx: written.setdefault(ctx.partition_name, []).extend(items),
        skip=Skip(BadRecord, limit=1),
    )
    job = sqlite_batch.job("load", Partitioned(step, partitioner=partitioner))
    assert job.run({"path": str(tmp_path / "*.csv")}).status == "COMPLETED"
    assert [item for name in sorted(written) for item in written[name]] == EXPECTED
    if split != "byte_ranges":
        assert sorted(written) == ["a.csv", "b.csv"]
    else:
        assert abs(len(written) - sum(path.stat().st_size for path in tmp_path.glob("*.csv")) / 100) <= 1


@pytest.mark.parametrize(
    ("kind", "values", "before", "now", "last"),
    [
        (Decimal, ["7", "1.200", "2,5"], {"decimal": "."}, {"decimal": ","}, Decimal("2.5")),
        (
            date,
            ["2024-01-01", "01/02/2024", "01/13/2024"],
            {"date_format": "%d/%m/%Y"},
            {"date_format": "%m/%d/%Y"},
            date(2024, 1, 13),
        ),
    ],
)
def test_a_restart_may_spell_values_otherwise_only_if_the_rows_read_so_far_stay_the_same(
    tmp_path, kind, values, before, now, last
):
    path = save(tmp_path, "a;v\n" + "".join(f"x;{value}\n" for value in values))
    first, second = (CsvReader(path, {"v": kind}, **options) for options in (before, now))
    *_, partition = first.partitions(context(), 3).values()
    for start in ({"checkpoint": checkpoint_after(first, 2)}, {"partition": partition}):
        with pytest.raises(InputError, match="line 3: this row may already be loaded"), opened(second, **start):
            pass
    with opened(second, checkpoint_after(first, 1)) as running:
        read_chunk(running, 1)
        checkpoint = running.checkpoint()
    with opened(second, checkpoint) as running:
        assert running.read() == {"v": last}
