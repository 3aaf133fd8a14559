from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

from batch_celery import Chunk, Partitioned, Skip
from batch_celery.errors import StepError
from batch_celery.items import CsvReader
from batch_celery.items.arrow import ArrowCsvReader, ParquetWriter
from batch_celery.items.sql.columns import UnfitValue
from tests.items.owners import Owner

SCHEMA = pa.schema(
    [
        pa.field("id", pa.int32(), nullable=False),
        ("amount", pa.decimal128(5, 2)),
        ("at", pa.timestamp("ms", "Europe/Paris")),
        ("note", pa.string()),
        ("tags", pa.list_(pa.int64())),
    ]
)
ROW = {"id": 1, "amount": Decimal("1.50"), "at": datetime(2026, 1, 2, tzinfo=UTC), "note": "", "tags": [1, None]}


def written(writer, *chunks):
    with closing(Owner().open(writer)) as opened:
        for chunk in chunks:
            opened.write(chunk)
        opened.finish()
    return parquet.read_table(writer.path, page_checksum_verification=True)


def test_many_writes_make_one_file_with_their_values_and_statistics(tmp_path):
    rows = [ROW | {"id": n, "note": [None, "", "中"][n // 20 % 3]} for n in range(200)]
    table = pa.Table.from_pylist(rows, SCHEMA)
    path = tmp_path / "out.parquet"

    assert written(ParquetWriter(path, compression="zstd"), *table.to_batches(10)) == table
    assert parquet.read_table(path, filters=[("id", "=", 173)]) == table[173:174]
    assert written(ParquetWriter(path, SCHEMA), rows[:50], pa.RecordBatch.from_pylist(rows[50:])) == table
    assert written(ParquetWriter(path, SCHEMA)) == table[:0]
    assert written(ParquetWriter(path)).shape == (0, 0)


@pytest.mark.parametrize(
    "change",
    [
        *({"id": value} for value in (None, 1.5, 2**31, "x")),
        *({"amount": value} for value in (Decimal("1.005"), Decimal(1000), 1.005, float("nan"))),
        *({"at": value} for value in (datetime(2026, 1, 2), datetime(2026, 1, 2, 0, 0, 0, 1, UTC))),
        {"tags": [0.5]},
    ],
)
def test_a_value_that_the_schema_would_change_is_refused(tmp_path, change):
    for items in [ROW | change], pa.RecordBatch.from_pylist([ROW | change]):
        with pytest.raises(UnfitValue, match=f"column '{next(iter(change))}'"):
            written(ParquetWriter(tmp_path / "out.parquet", SCHEMA), items)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (pa.array([20260102], pa.int32()), pa.date32()),
        (pa.array([datetime(2026, 1, 2)]), pa.int64()),
        (pa.array([[datetime(2026, 1, 2)]]), pa.list_(pa.timestamp("us", "UTC"))),
        (pa.array([1e300]), pa.float32()),
    ],
)
def test_a_cast_gives_no_value_another_meaning(tmp_path, values, kind):
    batch = pa.record_batch({"value": values})
    for items in batch, batch.to_pylist():
        with pytest.raises(UnfitValue, match="does not fit"):
            written(ParquetWriter(tmp_path / "out.parquet", {"value": kind}), items)


def test_columns_are_neither_guessed_nor_changed(tmp_path):
    path = tmp_path / "out.parquet"
    with pytest.raises(StepError, match="does not guess"):
        written(ParquetWriter(path), [ROW])
    with pytest.raises(StepError, match="names 'nmae'"):
        written(ParquetWriter(path, {"nmae": pa.string()}), [ROW])
    with pytest.raises(StepError, match=r"began with the columns \['id: int64'\], but a later batch"):
        written(ParquetWriter(path), pa.record_batch({"id": [1]}), pa.record_batch({"id": ["x"]}))
    assert not path.exists()


def test_a_damaged_unfinished_file_is_not_published(tmp_path):
    with closing(Owner().open(ParquetWriter(tmp_path / "out.parquet", SCHEMA))) as writer:
        writer.write([ROW])
        writer.flush()
        (staged,) = tmp_path.iterdir()
        staged.write_bytes(staged.read_bytes().replace(b"amount", b"AMOUNT"))
        with pytest.raises(StepError, match="or changed"):
            writer.finish()


@pytest.mark.parametrize("reader", [CsvReader, ArrowCsvReader])
def test_partitions_merge_without_their_skipped_rows(sqlite_batch, tmp_path, reader):
    source, path = tmp_path / "in.csv", tmp_path / "out.parquet"
    source.write_text("id\n" + "".join(f"{n}\n" for n in range(100, 130)))
    writer = ParquetWriter(path, {"id": pa.int8()}, merge=True)
    types = {"id": int if reader is CsvReader else pa.int64()}
    step = Chunk("copy", reader=reader(source, types), writer=writer, skip=Skip(UnfitValue, limit=2))
    execution = sqlite_batch.job("job", Partitioned(step, grid_size=3)).run()

    assert execution.status == "COMPLETED"
    assert parquet.read_table(path)["id"].to_pylist() == list(range(100, 128))
