"""What a reader of batches holds at once is bounded in bytes, not only in rows."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from batch_celery.items.arrow import ArrowCsvReader, ParquetReader
from tests.items.file_support import opened, save

ROWS, WIDTH = 200, 1 << 19


def batch_sizes(reader):
    with opened(reader) as running:
        return [(len(batch), batch.get_total_buffer_size()) for batch in iter(lambda: running.read_batch(10**6), None)]


@pytest.mark.parametrize("kind", ["csv", "parquet", "parquet with a dictionary"])
def test_batches_of_large_rows_are_short(tmp_path, kind):
    if kind == "csv":
        reader = ArrowCsvReader(save(tmp_path, "id,text\n" + f"1,{'x' * WIDTH}\n" * ROWS), footer=0)
    else:
        table = pa.table({"text": ["x" * WIDTH] * ROWS})
        parquet.write_table(table, path := tmp_path / "in.parquet", use_dictionary="dictionary" in kind)
        reader = ParquetReader(path)
    sizes = batch_sizes(reader)
    assert sum(rows for rows, _ in sizes) == ROWS
    assert max(size for _, size in sizes) < 20 << 20


def test_parquet_batches_of_small_rows_grow_long(tmp_path):
    parquet.write_table(pa.table({"id": range(200_000)}), path := tmp_path / "in.parquet")
    assert max(rows for rows, _ in batch_sizes(ParquetReader(path))) == 50_000
