"""The spans that file readers store have written-out keys, and the lists of version 0.1.0 still open."""

import pyarrow as pa
import pytest
from pyarrow import parquet

from batch_celery.errors import SchemaMismatch
from batch_celery.items import CsvReader
from batch_celery.items.arrow import ParquetReader
from batch_celery.items.files import spans
from tests.items.file_support import context, opened, save


@pytest.fixture
def parquet_reader(tmp_path):
    parquet.write_table(pa.table({"id": [1, 2, 3]}), tmp_path / "in.parquet")
    return ParquetReader(tmp_path / "in.parquet")


def test_the_keys_of_a_text_span_are_fixed_and_a_later_version_is_refused(tmp_path):
    reader = CsvReader(save(tmp_path, "a,b\nx,y\n"))
    span = reader.partitions(context(), 1)["part1"]["file_span"]
    assert span == {
        "v": 1,
        "path": str(tmp_path / "in.csv"),
        "start": 4,
        "line": 2,
        "end": 8,
        "fingerprint": span["fingerprint"],
        "framing": "utf-8, records from line 2, separated by ',', quoted by '\"'",
    }
    with pytest.raises(SchemaMismatch, match="version 2"), opened(reader, partition={"file_span": span | {"v": 2}}):
        pass


def test_a_parquet_span_of_version_0_1_0_is_resumed_and_stored_with_keys(parquet_reader):
    span = parquet_reader.partitions(context(), 1)["1"]["row_span"]
    old = [span["path"], 0, 3, span["fingerprint"]]
    for checkpoint, ids in ((None, [1, 2, 3]), ({"spans": [old], "at": [0, 2]}, [3])):
        with opened(parquet_reader, checkpoint, {"row_span": old}) as running:
            assert running.read_batch(9)["id"].to_pylist() == ids
            assert running.checkpoint()["spans"] == [
                {"v": 1, "path": old[0], "start": 0, "end": 3, "fingerprint": old[3]}
            ]


def test_a_checkpoint_of_lists_keeps_what_it_says_of_the_committed_records():
    stored = {"spans": [["in.csv", 4, 2, 8, "abc", "utf-8", 0, None, None]], "at": [0, 6, 3]}

    [span] = spans.from_checkpoint(stored | {"read": [["head", "digest", {"decimal": "."}]]})

    assert (span.header, span.digest, span.guesses) == ("head", "digest", {"decimal": "."})
    assert spans.from_checkpoint(stored) == [span._replace(header=None, digest=None, guesses=None)]
