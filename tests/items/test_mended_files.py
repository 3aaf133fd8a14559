"""A job fails at a bad line, the file is mended, and the job is restarted."""

import gzip
import hashlib
from contextlib import closing
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest
import sqlalchemy as sa
from pyarrow import parquet

from batch_celery import Chunk, Flow, Param, Partitioned, Skip, Tasklet
from batch_celery.errors import InputError
from batch_celery.items import BadRecord, CsvReader, CsvWriter, TableWriter, byte_ranges, one_per_file
from batch_celery.items.arrow import ArrowCsvReader, ParquetReader
from batch_celery.model.item_protocols import StoredPartition
from tests.conftest import open_batch
from tests.items.file_support import context, opened, read_chunk, save
from tests.items.owners import execute, query

ROW = {"id": int, "name": str}
SPLITS = ["whole", "self", "byte_ranges", "one_per_file"]


def write_rows(path, ids, header="id,name"):
    """Saves as an editor does, under a new inode."""
    data = "".join([f"{header}\n", *(f"{each},row\n" for each in ids)]).encode()
    save(path.parent, gzip.compress(data) if path.suffix == ".gz" else data, "draft").replace(path)


def mended(ids, changes):
    return [new for each in ids for new in changes.get(each, [each])]


def define(batch, reader, writer, split, **options):
    if split == "one_per_file":
        pattern = reader.path
        step = Chunk(
            "load", reader=lambda ctx: CsvReader(ctx.partition["path"], ROW), writer=writer, size=10, **options
        )
        return batch.job("load", Partitioned(step, partitioner=one_per_file(pattern)))
    step = Chunk("load", reader=reader, writer=writer, size=10, **options)
    partitioner = byte_ranges(reader, size=200) if split == "byte_ranges" else None
    return batch.job("load", step if split == "whole" else Partitioned(step, partitioner=partitioner, grid_size=4))


def collect(loaded):
    return lambda items, ctx: loaded.extend(item["id"] for item in items)


def test_mending_and_appending_load_each_row_once(batch, db, tmp_path):
    execute(db, "CREATE TABLE loaded (id INT, name TEXT)")
    ids = mended(range(100, 300), {130: ["x"], 215: ["y"]})
    write_rows(path := tmp_path / "in.csv", ids)
    reader = ArrowCsvReader(path, {"id": pa.int64(), "name": pa.string()})
    job = define(batch, reader, TableWriter("loaded"), "self")
    assert job.run().status == "FAILED"

    write_rows(path, ids := mended(ids, {"x": [1, 2]}))
    assert f"line {ids.index('y') + 2}:" in str(job.run().error)
    write_rows(path, ids := [*mended(ids, {"y": []}), 3])
    execution = job.run()

    assert execution.status == "COMPLETED"
    assert [key for (key,) in query(db, "SELECT id FROM loaded ORDER BY id")] == sorted(ids)
    step = execution.steps["load"]
    assert (step.partition_statuses, step.totals.written) == ({"COMPLETED": 4}, len(ids))


@pytest.mark.parametrize("split", SPLITS)
def test_files_of_a_pattern_are_mended_and_the_output_is_in_their_order(sqlite_batch, tmp_path, split):
    (folder := tmp_path / "in").mkdir()
    files = {"a.csv": range(100, 150), "b.csv.gz": [*range(200, 225), "x", "y", *range(225, 250)], "c.csv": ["z", 300]}
    files["d.csv"] = range(400, 430)
    for name, ids in files.items():
        write_rows(folder / name, ids)
    job = define(sqlite_batch, CsvReader(folder / "*", ROW), CsvWriter(tmp_path / "out.csv", header=False), split)
    assert job.run().status == "FAILED"

    files = {name: mended(ids, {"x": [], "y": [1, 2, 3], "z": [4]}) for name, ids in files.items()}
    files["d.csv"].append(5)
    for name, ids in files.items():
        write_rows(folder / name, ids)

    assert job.run().status == "COMPLETED"
    output = "".join(path.read_text() for path in sorted(tmp_path.glob("out*.csv")))
    assert output.split() == [f"{each},row" for ids in files.values() for each in ids]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(
    ("changes", "header", "where"),
    [
        ({112: [999]}, "id,name", "lines 12 to 21"),
        ({100: []}, "id,name", "lines 2 to 11"),
        ({}, "ID,name", "its header"),
    ],
)
def test_a_change_to_committed_rows_is_refused_until_it_is_undone(
    sqlite_batch, tmp_path, split, changes, header, where
):
    (folder := tmp_path / "in").mkdir()
    write_rows(folder / "a.csv", first := range(100, 200))
    write_rows(folder / "b.csv", [*range(200, 215), "x"])
    job = define(sqlite_batch, CsvReader(folder / "*", ROW), collect(loaded := []), split)
    assert job.run().status == "FAILED"

    write_rows(folder / "b.csv", range(200, 216))
    write_rows(folder / "a.csv", mended(first, changes), header)
    assert f"a.csv has changed in {where}" in str(job.run().error)
    assert len(loaded) == 110

    write_rows(folder / "a.csv", first)
    assert job.run().status == "COMPLETED"
    assert sorted(loaded) == list(range(100, 216))


def test_skips_after_a_mend_have_the_lines_of_the_mended_file(sqlite_batch, tmp_path):
    ids = mended(range(100, 300), {101: ["x"], 102: ["y"], 225: ["z"], 226: ["w"]})
    write_rows(path := tmp_path / "in.csv", ids)
    job = define(sqlite_batch, CsvReader(path, ROW), collect([]), "self", skip=Skip(BadRecord, limit=1))
    assert job.run().status == "FAILED"
    write_rows(path, ids := mended(ids, {"x": [1, 2, 3], "w": []}))
    assert sorted(skip.line for skip in job.run().skips()) == [ids.index("y") + 2, ids.index("z") + 2]


@pytest.mark.parametrize("split", ["whole", "one_per_file"])
def test_rows_are_not_added_ahead_of_committed_ones_where_order_counts(sqlite_batch, tmp_path, split):
    (folder := tmp_path / "in").mkdir()
    write_rows(folder / "a.csv", [1])
    write_rows(folder / "b.csv", [*range(10, 25), "x"])
    database = f"sqlite:///{tmp_path}/data.db"
    execute(db := sa.create_engine(database), "CREATE TABLE loaded (id INT PRIMARY KEY, name TEXT)")
    writer = TableWriter("loaded", upsert=True)
    job = define(sqlite_batch, CsvReader(folder / "*", ROW), writer, split, database=database)
    assert job.run().status == "FAILED"

    write_rows(folder / "a.csv", [1, 10])
    write_rows(folder / "b.csv", range(10, 25))
    assert "rows to the end of" in str(job.run().error)
    write_rows(folder / "a.csv", [1])
    write_rows(folder / "b.csv", [*range(10, 25), 10])
    assert job.run().status == "COMPLETED"
    assert query(db, "SELECT count(*) FROM loaded") == [(16,)]
    db.dispose()


def test_a_mended_file_does_not_count_as_replaced_when_a_later_step_restarts(sqlite_batch, tmp_path):
    def report(ctx):
        assert reports.pop()

    reports = [True, False]
    write_rows(path := tmp_path / "in.csv", ids := mended(range(100, 200), {150: ["x"]}))
    load = Chunk("load", reader=CsvReader(path, ROW), writer=collect(loaded := []), size=10)
    job = sqlite_batch.job("load", Flow(Partitioned(load, grid_size=4), Tasklet("report", report)))
    assert job.run().status == "FAILED"
    write_rows(path, mended(ids, {"x": [150]}))
    assert [job.run().status for _ in range(2)] == ["FAILED", "COMPLETED"]
    assert sorted(loaded) == list(range(100, 200))


@pytest.mark.parametrize("split", ["self", "one_per_file"])
def test_a_change_to_a_completed_file_can_be_accepted_once_and_for_all(sqlite_batch, tmp_path, split):
    (folder := tmp_path / "in").mkdir()
    write_rows(folder / "a.csv", range(100, 200))
    write_rows(folder / "b.csv", ["x"])
    job = define(sqlite_batch, CsvReader(folder / "*", ROW), collect(loaded := []), split)
    job.run()
    write_rows(folder / "a.csv", [7])
    assert "--accept-changed-files" in str((refused := job.run()).error)
    assert "'x' is not a number" in str(refused.restart(here=True, accept_changed_files=True).error)
    write_rows(folder / "b.csv", [200])
    assert job.run().status == "COMPLETED"
    assert sorted(loaded) == list(range(100, 201))


def test_a_restart_may_name_a_mended_copy(tmp_path):
    write_rows(first := tmp_path / "in.csv", [1, 2, "x", 4])
    write_rows(copy := tmp_path / "copy.csv", [1, 2, 33, 4])
    reader = CsvReader(Param("path"), ROW)
    with opened(reader, path=first) as running:
        read_chunk(running, 2)
        checkpoint = running.checkpoint()
    with opened(reader, checkpoint, path=copy) as running:
        assert [(origin.source, item["id"]) for origin, item in read_chunk(running, 9)] == [
            (str(copy), 33),
            (str(copy), 4),
        ]


def test_a_takeover_does_not_go_on_with_a_changed_file(tmp_path):
    write_rows(path := tmp_path / "in.csv", [1, 2, 3, 4])
    ctx, reader = context(), CsvReader(path, ROW)
    with closing(reader):
        reader.open(ctx, None)
        read_chunk(reader, 2)
        checkpoint = reader.checkpoint()
        write_rows(path, [1, 2, 3])
        with pytest.raises(InputError, match="has changed"):
            reader.open(ctx, checkpoint)


def test_committed_rows_are_not_looked_for_inside_a_quoted_value(tmp_path):
    reader = CsvReader(path := save(tmp_path, "id,name\nx,first\n2,b\n"), ROW)
    plan = [StoredPartition(name, values, None, False) for name, values in reader.partitions(context(), 9).items()]
    with opened(reader, partition=plan[-1].values) as running:
        assert [item for _, item in read_chunk(running, 9)] == [{"id": 2, "name": "b"}]
        plan[-1] = plan[-1]._replace(checkpoint=running.checkpoint(), is_completed=True)
    path.write_text('id,name\n1,"a\n2,b\n"\n')
    with pytest.raises(InputError, match="has changed in what was line 3"):
        reader.replan(context(), plan)


@pytest.mark.parametrize(
    ("kind", "doubtful", "before", "after", "advice"),
    [
        (Decimal, "1.200", "2,5", "2.5", "decimal=','"),
        (date, "01/02/2024", "13/02/2024", "02/13/2024", "date_format='%d/%m/%Y'"),
    ],
)
def test_a_mend_may_not_change_how_committed_values_are_read(tmp_path, kind, doubtful, before, after, advice):
    reader = CsvReader(save(tmp_path, f"a;v\nx;{doubtful}\n" + f"x;{before}\n" * 9), {"v": kind}, footer=0)
    with opened(reader) as running:
        running.read()
        checkpoint = running.checkpoint()
    save(tmp_path, f"a;v\nx;{doubtful}\n" + f"x;{after}\n" * 9)
    with pytest.raises(InputError, match=f"line 2: .*{advice}"), opened(reader, checkpoint):
        pass


def test_what_version_0_1_0_stored_goes_on_with_an_unchanged_file(tmp_path):
    write_rows(path := tmp_path / "in.csv", [1, 2, "x", 4])
    fingerprint = hashlib.sha1(path.read_bytes()).hexdigest()[:24] + "/"
    framing = "utf-8, records from line 2, separated by ',', quoted by '\"'"
    span = [str(path), 8, 2, 32, fingerprint, framing, 0, None, None]
    old, values, reader = {"spans": [span], "at": [0, 14, 3]}, {"file_span": span, "first_of": 1}, CsvReader(path, ROW)

    assert reader.replan(context(), [StoredPartition("part1", values, old, False)]) == {}
    for partition in (values, None):
        with opened(reader, old, partition) as running:
            assert running.read() == {"id": 2, "name": "row"}
            new = running.checkpoint()

    write_rows(path, [1, 2, 33, 4])
    with pytest.raises(InputError, match="Put the earlier file back"), opened(reader, old):
        pass
    with opened(reader, new) as running:
        assert [item["id"] for _, item in read_chunk(running, 9)] == [33, 4]


def test_a_parquet_file_that_was_completed_may_not_change(sqlite_batch, tmp_path):
    def check(rows, ctx):
        assert rows["id"][0].as_py() > 0

    for name, key in {"a": 1, "b": 0}.items():
        parquet.write_table(pa.table({"id": [key]}), tmp_path / f"{name}.parquet")
    step = Chunk("load", reader=ParquetReader(Param("path")), writer=check)
    job = sqlite_batch.job("load", Partitioned(step, partitioner=one_per_file(tmp_path / "*.parquet")))
    assert job.run().status == "FAILED"
    for name in "ab":
        parquet.write_table(pa.table({"id": [2]}), tmp_path / f"{name}.parquet")
    assert "a.parquet has changed" in str(job.run().error)


@pytest.mark.parametrize("split", SPLITS)
def test_an_editor_may_change_the_line_ends_and_the_byte_order_mark(sqlite_batch, tmp_path, split):
    def write(ids, end, mark):
        save(tmp_path, mark + "".join(f"{line}{end}" for line in ["id,name", *(f"{each},row" for each in ids)]))

    loaded, ids = [], mended(range(100, 200), {135: ["x"], 190: ["y"]})
    job = define(sqlite_batch, CsvReader(tmp_path / "in.csv", ROW), collect(loaded), split)
    write(ids, "\r\n", "\ufeff")
    assert job.run().status == "FAILED"
    write(ids := mended(ids, {"x": [1]}), "\n", "")
    assert "line 92:" in str(job.run().error)
    write(ids := mended(ids, {"y": []}), "\r\n", "")
    assert (job.run().status, sorted(loaded)) == ("COMPLETED", sorted(ids))


@pytest.mark.parametrize("split", ["whole", "self"])
@pytest.mark.parametrize(
    ("row", "options", "item", "clash"),
    [
        ('150,"a \\"b\\" c"', {"escapechar": "\\"}, {"id": 150, "name": 'a "b" c'}, "a\\\\b"),
        ("NULL,row", {"null": "NULL"}, {"id": None, "name": "row"}, "NULL"),
    ],
)
@pytest.mark.parametrize("has_clash", [False, True])
def test_a_restart_may_add_a_marker_unless_a_committed_row_holds_it(
    sqlite_url, tmp_path, split, row, options, item, clash, has_clash
):
    def run(**options):
        with open_batch(sqlite_url) as batch:
            reader = CsvReader(path, {"id": int | None, "name": str | None}, **options)
            execution = define(batch, reader, lambda items, ctx: loaded.extend(items), split).run()
            return execution.status, str(execution.error)

    lines, loaded = [row if n == 150 else f"{n},row" for n in range(100, 200)], []
    lines[3] = f"103,{clash}" if has_clash else lines[3]
    path = save(tmp_path, "\n".join(["id,name", *lines]))
    assert run()[0] == "FAILED"
    assert loaded

    status, error = run(**options)

    if has_clash:
        assert "line 5: this row is already loaded" in error
    else:
        assert status == "COMPLETED"
        expected = [item if n == 150 else {"id": n, "name": "row"} for n in range(100, 200)]
        assert sorted(loaded, key=str) == sorted(expected, key=str)
