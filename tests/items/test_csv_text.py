"""`CsvWriter` gives the text that `csv.writer` would, from rows and from Arrow batches alike."""

import csv
import io
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa

from batch_celery.items import CsvWriter
from tests.items.owners import Owner

TEXTS = ["", " ", "a", "é中", "a,b", "a;b", 'a"b', '"', "a\nb", "a\rb", "\\", "\0", "-5", "-", "a=b", "\u2003x"]
FORMULAS = ["=1+1", "@x", "+a", "-a,b", "\tx", "\r", " =1", "\u2003=1", "\uff1d1", "\x1f=1"]
NOON = datetime(2026, 1, 2, 12)

# The text of each value, by its type.
CASES = {
    pa.string(): {each: each for each in TEXTS} | {each: f"'{each}" for each in FORMULAS},
    pa.large_string(): {"a,b": "a,b", "=1": "'=1"},
    pa.dictionary(pa.int8(), pa.string()): {"a,b": "a,b", "=1": "'=1"},
    pa.int64(): {0: "0", -(2**63): "-9223372036854775808"},
    pa.bool_(): {True: "true", False: "false"},
    pa.float64(): {1.0: "1.0", -1e-7: "-1e-07", 1e22: "1e+22", float("inf"): "inf", float("nan"): "nan"},
    pa.decimal128(38, 6): {Decimal(each): each for each in ["0.000000", "-0.000001", "9" * 32 + ".999999"]},
    pa.decimal128(12, 8): {Decimal(each): each for each in ["0.00000000", "0.00000001", "-1.50000000"]},
    pa.date32(): {date(1, 2, 3): "0001-02-03", date(9999, 12, 31): "9999-12-31"},
    pa.timestamp("us"): {NOON: "2026-01-02T12:00:00", datetime(1, 1, 1, 0, 0, 0, 500): "0001-01-01T00:00:00.000500"},
    pa.timestamp("us", "UTC"): {NOON.replace(tzinfo=UTC): "2026-01-02T12:00:00+00:00"},
    pa.time64("us"): {time(1, 2): "01:02:00"},
    pa.duration("us"): {timedelta(-1): "'-1 day, 0:00:00"},
    pa.binary(): {b"abc": "YWJj"},
    pa.list_(pa.int64()): {(1, 2): "[1,2]"},
    pa.null(): {},
}


def test_rows_and_batches_give_the_same_text(tmp_path):
    rng, path = random.Random(1), tmp_path / "out.csv"
    for _ in range(150):
        kinds = rng.choices([*CASES, *[pa.string()] * 5], k=rng.randint(1, 4))
        delimiter, encoding, count = rng.choice(",;\t-:§"), rng.choice(["utf-8", "utf-16"]), rng.randint(1, 5)
        pairs = [rng.choices([*CASES[kind].items(), (None, "")], k=count + 1) for kind in kinds]
        columns = {f"c{n}": [value for value, _ in each] for n, each in enumerate(pairs)}
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        batch = pa.RecordBatch.from_pydict(columns, pa.schema(zip(columns, kinds, strict=True)))
        wanted = io.StringIO()
        cells = list(zip(*([text for _, text in each] for each in pairs), strict=True))
        csv.writer(wanted, delimiter=delimiter).writerows([list(columns), *cells[1:]])

        for items in rows[1:], batch[1:], pa.Table.from_batches([batch[1:2], batch[2:]]):
            writer = Owner().open(CsvWriter(path, delimiter=delimiter, encoding=encoding))
            writer.write(items)
            writer.finish()
            writer.close()
            assert path.read_bytes() == wanted.getvalue().encode(encoding), batch
