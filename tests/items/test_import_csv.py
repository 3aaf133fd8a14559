"""The `import_csv` job of the example app, on every database."""

import re
import zipfile
from datetime import date
from decimal import Decimal

import fsspec
import pytest
import sqlalchemy as sa

from batch_celery.errors import AlreadyComplete, InvalidParameters
from tests.items.file_support import save
from tests.items.workbooks import workbook
from workers.import_csv import ImportParams, flow

HEADER = "id,name,amount,paid_on,active\n"
only_sqlite = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def load(batch, tmp_path):
    job = batch.job("import_csv", flow, params=ImportParams)

    def load(content=None, table="payments", **options):
        if content is not None:
            save(tmp_path, content)
        return job.run({"path": str(tmp_path / "in.csv"), "table": table, **options})

    return load


@pytest.fixture
def payments(db):
    table = sa.Table(
        "payments",
        sa.MetaData(),
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("name", sa.String(20), nullable=False),
        sa.Column("amount", sa.Numeric(12, 2)),
        sa.Column("paid_on", sa.Date),
        sa.Column("active", sa.Boolean),
        sa.Column("source", sa.String(9), nullable=False, server_default="file"),
    )
    table.create(db)
    return table


def rows(db, table):
    with db.connect() as connection:
        return [tuple(row) for row in connection.execute(sa.select(table).order_by(table.columns[0]))]


def clean_rows(ids):
    return "".join(f"{n},n{n},1.50,2024-01-31,true\n" for n in ids)


def test_a_missing_table_is_created_and_names_stay_text(load, db):
    name, columns = 'a "b`; drop %s :c', ["id", "select", "50% (net) :x", "größe"]
    assert load(",".join(columns) + '\n007,"a\nb",,😀\n', table=name).status == "COMPLETED"
    table = sa.Table(name, sa.MetaData(), autoload_with=db)
    assert table.columns.keys() == columns
    assert rows(db, table) == [("007", "a\nb", None, "😀")]
    with pytest.raises(AlreadyComplete):
        load(table=name, footer=0)


def test_a_messy_file_is_converted_to_the_types_of_the_table(load, db, payments):
    text = "\ufeffMay\r\n\r\nActive;Paid On;Amount;Name;ID;\r\nTRUE;31.01.2024;1.234,50;Zoë;1;\r\n;;;;;\r\n;;;;2;\r\n"
    assert load(text).status == "COMPLETED"
    assert rows(db, payments) == [
        (1, "Zoë", Decimal("1234.50"), date(2024, 1, 31), True, "file"),
        (2, "", None, None, None, "file"),
    ]


@pytest.mark.parametrize(
    ("bad", "message"),
    [("1,again,1,,\n", "line 42"), ("41,x,1.505,,\n", "line 42: column 'amount'.*2 decimal places")],
)
def test_a_bad_row_stops_the_load_until_it_may_be_skipped(load, db, payments, bad, message):
    failed = load(HEADER + clean_rows(range(1, 41)) + bad + clean_rows(range(42, 60)))
    assert failed.status == "FAILED"
    assert re.search(rf"in\.csv, {message}", str(failed.error))
    assert "raise the parameter skip_bad" in str(failed.error)

    finished = load(skip_bad="true")
    assert (finished.status, finished.exit_code) == ("COMPLETED", "COMPLETED")
    assert [row[0] for row in rows(db, payments)] == [*range(1, 41), *range(42, 60)]
    assert [(skip.line, skip.header, skip.record) for skip in finished.skips()] == [(42, HEADER.strip(), bad.strip())]


@only_sqlite
def test_a_file_that_is_all_duplicates_fails_without_trying_every_row(load, db, payments):
    assert load(HEADER + clean_rows(range(1000))).status == "COMPLETED"
    errors = []

    def count(context):
        errors.append(context.original_exception)

    sa.event.listen(sa.Engine, "handle_error", count)
    try:
        failed = load(table="PAYMENTS")  # Another instance, but to SQLite the same table.
    finally:
        sa.event.remove(sa.Engine, "handle_error", count)
    assert "in.csv, line 2" in str(failed.error)
    assert 0 < len(errors) < 100


def load_until_an_ambiguous_date(load, db, payments):
    failed = load(HEADER + "0,a,1,31/12/2024,\n" + clean_rows(range(1, 10_500)) + "99999,z,1,01/02/2024,\n")
    assert "line 10502: column 'paid_on': '01/02/2024' is ambiguous" in str(failed.error)
    assert len(rows(db, payments)) > 0


@only_sqlite
def test_a_load_goes_on_with_the_option_it_asked_for_but_never_mixes_two_readings(load, db, payments):
    load_until_an_ambiguous_date(load, db, payments)
    for options in ({"date_format": "%m/%d/%Y"}, {"date_format": "%d/%m/%Y", "decimal": ","}):
        assert "may already be loaded" in str(load(**options).error)
    assert load(date_format="%d/%m/%Y").status == "COMPLETED"
    loaded = rows(db, payments)
    assert [row[0] for row in loaded] == [*range(10_500), 99999]
    assert (loaded[0][3], loaded[-1][3]) == (date(2024, 12, 31), date(2024, 2, 1))


@only_sqlite
def test_a_load_does_not_go_on_into_a_table_that_was_dropped(load, db, payments):
    load_until_an_ambiguous_date(load, db, payments)
    payments.drop(db)
    assert "--new" in str(load(date_format="%d/%m/%Y").error)


@only_sqlite
@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        ("a,b\nx,é\n".encode("cp1252"), "encoding", {"encoding": "cp1252"}),
        ("a,b\nx,é\nTotal,1\n", "footer=1", {"footer": "1"}),
        ("Title\na\tb\nx\té\n", "header_line=2", {"header_line": "2", "delimiter": "tab"}),
        ("a,A\nx,é\n", "cannot name a column", {"columns": "a, b", "header_line": "1"}),
    ],
)
def test_a_file_that_needs_an_option_leaves_no_table_until_it_has_it(load, db, content, message, options):
    assert message in str(load(content).error)
    assert not sa.inspect(db).has_table("payments")
    assert load(**options).status == "COMPLETED"
    assert rows(db, sa.Table("payments", sa.MetaData(), autoload_with=db)) == [("x", "é")]


@only_sqlite
def test_a_column_that_the_table_lacks_is_left_out_only_on_request(load, db, payments):
    assert "no place for 'amuont'" in str(load("id,name,amuont\n1,a,5\n").error)
    assert load(ignore_extra="true").status == "COMPLETED"
    assert rows(db, payments) == [(1, "a", None, None, None, "file")]


@only_sqlite
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "nowhere.csv"}, r"/nowhere\.csv does not exist"),
        ({"path": "."}, "not a regular file"),
        ({"table": "BATCH_unit"}, "reserved"),
        ({"table": "x" * 64}, "63 bytes"),
        ({"encoding": "klingon"}, "no encoding 'klingon'"),
    ],
)
def test_wrong_parameters_are_refused_at_launch(load, options, message):
    with pytest.raises(InvalidParameters, match=message):
        load("a\nx\n", **options)


def test_a_dump_is_loaded_with_its_escapes_and_nulls(load, db, payments):
    text = HEADER + '1,"a\\"\\\nb",\\N,\\N,\\N\n2,\\\\N,1.50,,\n3,\\N,1,,\n'
    finished = load(text, escapechar="\\", null="\\N", skip_bad="true")
    assert [row[:3] for row in rows(db, payments)] == [(1, 'a"\nb', None), (2, "\\N", Decimal("1.50"))]
    assert [skip.line for skip in finished.skips()] == [5]


def test_a_grouped_whole_amount_is_not_taken_for_cents(load, db, payments):
    assert "line 2: column 'amount': '-3.000' is ambiguous" in str(load("id,name,amount\n1,a,-3.000\n2,b,-20\n").error)
    assert load(decimal=",").status == "COMPLETED"
    assert [row[2] for row in rows(db, payments)] == [-3000, -20]


@only_sqlite
def test_an_empty_file_is_zero_rows_but_cannot_make_a_table(load, db, payments):
    assert load("").status == "COMPLETED"
    assert "is empty, so it gives no names" in str(load(table="other").error)


@only_sqlite
@pytest.mark.parametrize("name", ["in.xlsx", "upload", "csv.zip", "xlsx.zip", "memory://in.xlsx", "memory://csv.zip"])
def test_a_workbook_a_zip_and_a_url_load_like_a_csv_file(load, db, payments, tmp_path, name):
    book = workbook(tmp_path, [HEADER.strip().split(","), [1, "n1", 1.5, date(2024, 1, 31), True]])
    for archive, member in {"csv.zip": save(tmp_path, HEADER + clean_rows([1])), "xlsx.zip": book}.items():
        with zipfile.ZipFile(tmp_path / archive, "w") as packed:
            packed.write(member, member.name)
    save(tmp_path, book.read_bytes(), "upload")
    path = str(tmp_path / name.removeprefix("memory://"))
    if name.startswith("memory://"):
        fsspec.filesystem("memory").put(path, path := f"memory:/{path}")

    assert load(path=path).status == "COMPLETED"
    assert rows(db, payments) == [(1, "n1", Decimal("1.50"), date(2024, 1, 31), True, "file")]


@only_sqlite
def test_a_workbook_makes_a_table_once_it_has_the_sheet_that_it_asked_for(load, db, tmp_path):
    path = str(workbook(tmp_path, {"Notes": [["Hello"]], "May": [["zip", "day"], [(501, "00000"), date(2024, 5, 1)]]}))
    assert "Set sheet" in str(load(path=path).error)
    assert load(path=path, sheet="may").status == "COMPLETED"
    assert rows(db, sa.Table("payments", sa.MetaData(), autoload_with=db)) == [("00501", "2024-05-01")]
