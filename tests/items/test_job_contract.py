"""In a real job, the SQL, paged and Arrow readers and every writer give the unbroken run's output after any failure."""

import itertools
import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import sqlalchemy as sa
from pyarrow import parquet
from sqlalchemy import orm

from batch_celery import Chunk, Param, Partitioned, Retry, Skip
from batch_celery.items import (
    BadRecord,
    CsvWriter,
    JsonLinesWriter,
    MultiWriter,
    OrmWriter,
    PagedReader,
    RoutingWriter,
    SqlReader,
    TableWriter,
    Writer,
    key_ranges,
)
from batch_celery.items.arrow import ArrowCsvReader, ArrowSqlReader, ParquetReader, ParquetWriter
from tests.items.owners import execute, query, write

ROWS = [(n * n, f"中文\n{n}") for n in range(1, 10)]
ITEMS = [{"id": key, "name": name} for key, name in ROWS]
SCHEMA = {"id": pa.int64(), "name": pa.string()}


class Base(orm.DeclarativeBase):
    pass


class Source(Base):
    __tablename__ = "source"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    name = orm.mapped_column(sa.String(9))
    mark = orm.mapped_column(sa.Integer, unique=True)


class Copy(Base):
    __tablename__ = "copies"
    id = orm.mapped_column(sa.Integer, primary_key=True)
    name = orm.mapped_column(sa.String(9))


@pytest.fixture
def tables(db):
    Base.metadata.create_all(db)
    write(db, TableWriter(Source), ITEMS)
    return db


def sql_reader(folder):
    return SqlReader(sa.select(Source.id, Source.name), page_size=4)


def arrow_sql_reader(folder):
    return ArrowSqlReader(sa.select(Source.id, Source.name), page_size=4)


def paged_reader(folder):
    return PagedReader(lambda start, ctx: (ITEMS[start : start + 4], start + 4 if start < 9 else None), start=0)


def arrow_csv_reader(folder):
    (folder / "in.csv").write_text("id,name\n" + "".join(f'{key},"{name}"\n' for key, name in ROWS))
    return ArrowCsvReader(folder / "in.csv", SCHEMA)


def parquet_reader(folder):
    for name, items in {"a": ITEMS[:7], "b": [], "c": ITEMS[7:]}.items():
        table = pa.Table.from_pylist(items, pa.schema(SCHEMA))
        parquet.write_table(table, folder / f"{name}.parquet", row_group_size=3)
    return ParquetReader(folder / "*.parquet")


class Saboteur(Writer):
    """Comes after the other writers, and fails once at each chunk's write or flush, and at each finish."""

    def __init__(self):
        self.seen = set()

    def open(self, ctx, checkpoint):
        self.partition, self.first = ctx.partition_name, None

    def write(self, items):
        self.first = (items.to_pylist() if isinstance(items, pa.RecordBatch) else items)[0]["id"]
        if self.first % 2:
            self.fail_once(self.first)

    def flush(self):
        if self.first:
            self.fail_once(self.first)

    def finish(self):
        self.fail_once("finish")

    def fail_once(self, place):
        if (self.partition, place) not in self.seen:
            self.seen.add((self.partition, place))
            raise RuntimeError(f"Sabotage at {place}")


def every_writer(*more):
    def file(name):
        return lambda ctx: f"{ctx.params['folder']}/{name}"

    routes = {0: CsvWriter(file("even.csv")), 1: JsonLinesWriter(file("odd.jsonl"))}
    return MultiWriter(
        CsvWriter(file("all.csv"), encoding="utf-8-sig"),
        ParquetWriter(file("all.parquet"), SCHEMA, merge=True),
        RoutingWriter(lambda item: item["id"] % 2, routes),
        TableWriter(Copy),
        *more,
    )


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".runs"}


def copies(db):
    return query(db, "SELECT id, name FROM copies ORDER BY id")


@pytest.mark.parametrize(
    ("make_reader", "database_url"),
    [
        *((sql_reader, database) for database in ("sqlite", "postgresql", "mysql")),
        (arrow_sql_reader, "postgresql"),
        (paged_reader, "sqlite"),
        (arrow_csv_reader, "postgresql"),
        (parquet_reader, "sqlite"),
    ],
    indirect=["database_url"],
)
@pytest.mark.slow
def test_a_job_that_fails_at_every_position_gives_the_unbroken_output(batch, tables, tmp_path, make_reader):
    reader = make_reader(tmp_path)
    for size, grid in [(1, None), (3, None), (50, None)] + ([] if make_reader is paged_reader else [(1, 2), (2, 4)]):
        outputs = []
        for extra in ([], [Saboteur()]):
            execute(tables, "DELETE FROM copies")
            folder = tmp_path / f"{size}-{grid}-{len(extra)}"
            step = Chunk("copy", reader=reader, writer=every_writer(*extra), size=size)
            job = batch.job(f"job-{folder.name}", Partitioned(step, grid_size=grid) if grid else step)
            for failures in itertools.count():
                execution = job.run({"folder": str(folder)})
                if execution.status == "COMPLETED":
                    break
                assert "Sabotage" in str(execution.error)
                assert failures < 12
            assert bool(failures) == bool(extra)
            assert copies(tables) == ROWS
            outputs.append(files(folder))
            # A restart may cut the same rows into other row groups.
            assert parquet.read_table(pa.BufferReader(outputs[-1].pop("all.parquet"))).to_pylist() == ITEMS
        assert outputs[0] == outputs[1]
        odd = b"".join(data for name, data in sorted(outputs[1].items()) if name.startswith("odd"))
        assert list(map(json.loads, odd.splitlines())) == ITEMS[::2]


def test_an_item_that_one_writer_refuses_is_kept_by_none(batch, tables, tmp_path):
    write(tables, TableWriter(Copy), [ITEMS[0], ITEMS[4]])
    step = Chunk("copy", reader=sql_reader(None), writer=every_writer(), skip=Skip(sa.exc.IntegrityError, limit=2))
    execution = batch.job("job", step).run({"folder": str(tmp_path / "out")})

    assert execution.status == "COMPLETED"
    assert [skip.source for skip in execution.skips()] == ["source.id=1", "source.id=25"]
    assert copies(tables) == ROWS
    kept = "".join(f'{key},"{name}"\r\n' for key, name in ROWS if key not in (1, 25))
    assert files(tmp_path / "out")["all.csv"] == f"\ufeffid,name\r\n{kept}".encode()
    assert parquet.read_table(tmp_path / "out" / "all.parquet").to_pylist() == ITEMS[1:4] + ITEMS[5:]


def test_bad_rows_of_a_batch_are_skipped_with_their_lines(batch, tables, tmp_path):
    path = tmp_path / "in.csv"
    path.write_text("id,name\n1,a\nx,b\n2,c\n1,d\n0,e\n3,f\n")

    def check(rows):
        pc.divide(1, rows["id"])
        return rows.set_column(1, "name", pc.utf8_upper(rows["name"]))

    skip = Skip(BadRecord, pa.ArrowInvalid, sa.exc.IntegrityError, limit=3)
    step = Chunk("load", reader=ArrowCsvReader(path, SCHEMA), processor=check, writer=TableWriter("copies"), skip=skip)
    execution = batch.job("job", step).run()

    assert copies(tables) == [(1, "A"), (2, "C"), (3, "F")]
    assert sorted((skip.line, skip.phase) for skip in execution.skips()) == [(3, "read"), (5, "write"), (6, "process")]


def test_changes_to_loaded_objects_survive_the_search_for_a_bad_one(batch, tables):
    def mark(row):
        row.mark = 1 if row.id == 25 else row.id
        execute(tables, f"UPDATE source SET name = 'other' WHERE id = {row.id}")
        return row

    reader = SqlReader(sa.select(Source).where(Source.mark.is_(None)), page_size=4)
    step = Chunk("mark", reader=reader, processor=mark, writer=OrmWriter(), skip=Skip(sa.exc.IntegrityError, limit=1))
    execution = batch.job("job", Partitioned(step, partitioner=key_ranges(Source.id), grid_size=1)).run()

    assert execution.status == "COMPLETED"
    wanted = [(key, "other", None if key == 25 else key) for key, _ in ROWS]
    assert query(tables, "SELECT id, name, mark FROM source ORDER BY id") == wanted


def test_an_object_that_was_deleted_after_it_was_read_is_not_brought_back(batch, tables):
    def delete(row):
        execute(tables, f"DELETE FROM source WHERE id = {row.id}")
        return row

    step = Chunk("save", reader=SqlReader(sa.select(Source)), processor=delete, writer=OrmWriter())
    assert "deleted after it was read" in str(batch.job("job", step).run().error)
    assert query(tables, "SELECT * FROM source") == []


@pytest.mark.parametrize("merge", [False, True])
def test_new_objects_are_written_once_across_retries_and_restarts(batch, tables, merge):
    write(tables, TableWriter(Copy), [{"id": 64, "name": "old"}])
    failures = [TimeoutError, RuntimeError, TimeoutError]

    def sabotage(items, ctx):
        if failures:
            raise failures.pop()

    step = Chunk(
        "copy",
        reader=sql_reader(None),
        processor=lambda item: Copy(**item),
        writer=MultiWriter(OrmWriter(merge=merge), sabotage),
        size=4,
        skip=Skip(sa.exc.IntegrityError, limit=1),
        retry=Retry(TimeoutError),
    )
    job = batch.job("job", step)
    assert [job.run().status for _ in range(2)] == ["FAILED", "COMPLETED"]
    assert copies(tables) == [(key, "old" if key == 64 and not merge else name) for key, name in ROWS]


def test_routes_share_a_writer_and_an_unknown_route_is_an_error(sqlite_batch, tmp_path):
    small = JsonLinesWriter(Param("small"))
    for name, default, status in [("strict", None, "FAILED"), ("lenient", lambda items, ctx: None, "COMPLETED")]:
        writer = RoutingWriter(lambda item: item["id"], {1: small, 4: small}, default=default)
        job = sqlite_batch.job(name, Chunk("route", reader=paged_reader(None), writer=writer))
        execution = job.run({"small": str(tmp_path / name)})
        assert execution.status == status
        assert default or "no writer for the route 9" in str(execution.error)
    assert list(map(json.loads, (tmp_path / "lenient").read_text().splitlines())) == ITEMS[:2]
    assert not (tmp_path / "strict").exists()
