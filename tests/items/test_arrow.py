import random
import shutil
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
import sqlalchemy as sa
from pyarrow import parquet

from batch_celery.errors import DefinitionError, InputError, StepError
from batch_celery.items import BadRecord, BatchReader, CsvReader, TableWriter
from batch_celery.items.arrow import ArrowCsvReader, ParquetReader
from tests.items.owners import Owner, execute, query, write


def outcomes(reader, limit=100):
    """Every row and bad record with its origin, then the error that ended the reading, if any."""
    found = []
    try:
        opened = Owner().open(reader)
        while True:
            try:
                if isinstance(opened, BatchReader):
                    rows = (opened.read_batch(limit) or pa.table({})).to_pylist()
                else:
                    rows = list(filter(None, [opened.read()]))
            except BadRecord as error:
                found.append(("bad", error.origin))
                continue
            if not rows:
                opened.close()
                return found
            found += [(row, opened.locate(index)) for index, row in enumerate(rows)]
            opened.checkpoint()
    except InputError as error:
        return [*found, str(error)]


def test_any_text_reads_as_it_does_row_by_row(tmp_path):
    path, rng = tmp_path / "in.csv", random.Random(1)
    cells = ["a", "é", "", " ", '"a,b"', '"a\nb"', '"\r\n"', '"a""b"', 'a"b', '"a"b', '"a"b"c', ' "a"', '""', "\ufeffa"]
    cells += ["\\", "NULL", "\0", "\x1c", "#", '"a" ']
    for _ in range(250):
        end = rng.choice(["\n", "\r\n", "\r"])
        widths = rng.choices([2, 0, 3], [20, 1, 1], k=rng.randrange(5))
        rows = [",".join(rng.choices(cells, k=width)) for width in widths]
        path.write_bytes((end.join(["x,y", *rows]) + rng.choice(["", end])).encode())
        assert outcomes(ArrowCsvReader(path), 2) == outcomes(CsvReader(path)), path.read_bytes()


SPELLINGS = {
    (pa.int64(), int): ["1", "-07", "", "0x10", "+3", " 4 ", "1.0", "1.5", "1,000", "1e3", "-", "--1", "1-"],
    (pa.float64(), float): ["1.5", "-0.25", "nan", "inf", "1e3", "1,5", "1.234", ".", "1.2.3", "9" * 400, "5.", ".5"],
    (pa.decimal128(12, 3), Decimal): ["1.5", "1.234", "-1", "1e2", "1,5", ".", "-", "1.5000", "5.", "-.5"],
    (pa.bool_(), bool): ["true", "FALSE", "1", "yes", "", "tree", "10"],
    (pa.date32(), date): ["2026-01-02", "2026-02-30", "01/02/2026", "2 Jan 2026", "20260102", "0000-01-01", "26-01-02"],
    (pa.timestamp("us"), datetime): [
        *["2026-01-02 03:04:05.5", "2026-01-02", "2026-01-02T25:00", "2026-01-02T03", "0000-01-01 00:00"],
        *["2026-01-02 03:04:05.1234567", "2026-01-02 23:59:60", "2026-01-02 24:00:00"],
    ],
    (pa.time64("us"), time): ["03:04", "3 pm", "25:00"],
}


@pytest.mark.parametrize("options", [{}, {"decimal": ","}, {"date_format": "%Y-%d-%m"}], ids=str)
def test_every_spelling_is_typed_as_it_is_row_by_row(tmp_path, options):
    path = tmp_path / "in.csv"
    for (arrow_type, python_type), texts in SPELLINGS.items():
        for column in [texts, *([text] for text in texts)]:
            path.write_text("Other,The Value\n" + "".join(f'x,"{text}"\n' for text in column))
            wanted = outcomes(CsvReader(path, {"the_value": python_type | None}, **options))
            assert outcomes(ArrowCsvReader(path, {"the_value": arrow_type}, **options)) == wanted, column


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (pa.int8(), "127", "128"),
        (pa.uint8(), "0", "-1"),
        (pa.decimal128(5, 2), "1.25", "1.255"),
        (pa.decimal128(5, 2), "999.99", "1000"),
        (pa.decimal128(5, 2), "1", str(2**128 + 1)),
        (pa.decimal128(38, 30), "1", "340282367"),
        (pa.timestamp("us", "UTC"), "2026-01-02T03:04+01:00", "2026-01-02T03:04"),
        (pa.time64("us"), "03:04", "03:04+01:00"),
        (pa.int64(), "1", ""),
    ],
    ids=str,
)
def test_a_value_that_its_arrow_type_cannot_hold_is_a_bad_record(tmp_path, kind, good, bad):
    (tmp_path / "in.csv").write_text(f"k,v\nx,{good}\nx,{bad}\nx,{good}\n")
    found = outcomes(ArrowCsvReader(tmp_path / "in.csv", pa.schema([pa.field("v", kind, nullable=False)])))
    assert [(row == "bad", origin.line) for row, origin in found] == [(False, 2), (True, 3), (False, 4)]


def test_a_schema_must_hold_arrow_types_that_text_can_fill():
    for schema in ({"a": pa.list_(pa.int8())}, {"a": Decimal}):
        with pytest.raises(DefinitionError):
            ArrowCsvReader("in.csv", schema)


def test_parquet_rows_are_located_and_faults_of_the_file_are_named(tmp_path):
    path = tmp_path / "in.parquet"
    parquet.write_table(pa.table({"a": range(5), "b": range(5)}), path, row_group_size=2)
    found = outcomes(ParquetReader(path, ["b"]))
    assert [(row, origin.line) for row, origin in found] == [({"b": n}, n + 1) for n in range(5)]
    assert "has no column 'c'" in outcomes(ParquetReader(path, ["c"]))[0]

    reader = Owner().open(ParquetReader(path))
    reader.read_batch(2)
    moved = shutil.copy(path, tmp_path / "moved.parquet")
    parquet.write_table(pa.table({"a": range(1, 6), "b": range(5)}), path, row_group_size=2)
    for each in (reader, Owner().open(ParquetReader(path), reader.checkpoint())):
        with pytest.raises(InputError, match="has changed"):
            each.read_batch(2)
    assert Owner().open(ParquetReader(moved), reader.checkpoint()).read_batch(1).to_pylist() == [{"a": 2, "b": 2}]
    path.write_bytes(path.read_bytes()[:-9])
    assert "not a whole Parquet file" in outcomes(ParquetReader(path))[0]


def test_a_batch_stores_what_its_rows_would(db):
    moment = datetime(2026, 2, 1, 23, 30, tzinfo=UTC)
    texts = ["", None, "\\.", '"a",\r\n\\N é']
    columns = [
        (sa.String(20), pa.array(texts)),
        (sa.String(20), pa.array(["\\N", "a\tb", '"1', "\\042"], pa.large_string())),
        (sa.String(20), pa.array(["\n", "", "a\r", "\\"])),
        (sa.String(20), pa.array([None] * 4, pa.string())),
        (sa.String(20), pa.array(texts).dictionary_encode()),
        (sa.String(20), pa.array([1.0, None, 1e20, 0.5])),
        (sa.BigInteger, pa.array([2**62, None, 0, -1])),
        (sa.Integer, pa.array([1.0, None, 2.0, 3.0])),
        (sa.Numeric(20, 10), pa.array([Decimal("1E-10"), None, Decimal(0), Decimal(-5)], pa.decimal128(20, 10))),
        (sa.Double, pa.array([0.1 + 0.2, None, 1e300, -0.5])),
        (sa.Double, pa.array([0.1, None, 1, 2], pa.float32())),
        (sa.Boolean, pa.array([True, None, False, True])),
        (sa.Date, pa.array([date(2026, 2, 1), None, date(1000, 1, 1), date(9999, 12, 31)])),
        (sa.Date, pa.array(["1 Feb 2026", None, "", "2026-02-01"])),
        (sa.DateTime, pa.array([moment, None] * 2, pa.timestamp("ms", "Asia/Tokyo"))),
        (sa.DateTime(timezone=True), pa.array([moment, None] * 2, pa.timestamp("ns", "Asia/Tokyo"))),
        (sa.DateTime(timezone=True), pa.array([moment.replace(tzinfo=None), None] * 2)),
        (sa.Integer, pa.nulls(4)),
    ]
    table = sa.Table(
        "t",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("source", sa.String(9), default="file"),
        sa.Column("document", sa.JSON),
        *(sa.Column(f"c{n}", kind) for n, (kind, _) in enumerate(columns)),
    )
    table.create(db)
    if db.name == "postgresql":
        execute(db, f"ALTER DATABASE {db.url.database} SET timezone = 'America/Lima'")
        db.dispose()
    plain = pa.record_batch({f"c{n}": array for n, (_, array) in enumerate(columns)})
    seen = []
    sa.event.listen(db, "before_cursor_execute", lambda *arguments: seen.append(arguments[2]))
    nested = plain.append_column("document", pa.array([{"a": 1}] * 4))
    for batch in (plain, nested, plain.append_column("id", pa.nulls(4, pa.int64()))):
        execute(db, "DELETE FROM t")
        for items in (batch, pa.Table.from_batches([batch[:1], batch[1:]]), batch.to_pylist()):
            write(db, TableWriter(table), items)
        rows = [row[1:] for row in query(db, sa.select(table).order_by(table.c.id))]
        assert rows[:4] == rows[4:8] == rows[8:]
    assert sum("ENCODING" in statement for statement in seen) == (2 if db.name == "postgresql" else 0)

    with pytest.raises(InputError, match="date_format"):
        write(db, TableWriter(table), pa.table({"c12": ["01/02/2026"]}))
    with pytest.raises(StepError, match="no column 'other'"):
        write(db, TableWriter(table), pa.table({"other": [1]}))
    with pytest.raises(StepError, match="twice"):
        write(db, TableWriter(table), pa.table([[1], [2]], names=["c3", "c3"]))
    with pytest.raises(sa.exc.IntegrityError):
        write(db, TableWriter(table), pa.table({"id": [99, 99]}))
