"""Readers and writers of Arrow batches. They need the `arrow` extra."""

from importlib.util import find_spec

if find_spec("pyarrow") is None:
    raise ImportError("batch_celery.items.arrow needs pyarrow. Install it with: pip install 'batch-celery[arrow]'")

from batch_celery.items.arrow.csv_reader import ArrowCsvReader
from batch_celery.items.arrow.parquet_reader import ParquetReader
from batch_celery.items.arrow.parquet_writer import ParquetWriter
from batch_celery.items.arrow.sql_reader import ArrowSqlReader

__all__ = ["ArrowCsvReader", "ArrowSqlReader", "ParquetReader", "ParquetWriter"]
