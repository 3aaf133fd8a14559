"""Skipped records are exported from Python, as text or as a workbook, and load again with the job's options."""

import gzip
import io
import tempfile
from datetime import date
from decimal import Decimal

import openpyxl
import pytest

from batch_celery import Chunk, Partitioned, Skip
from batch_celery.errors import InputError, InvalidAction
from batch_celery.items import CsvReader, ExcelReader, FixedWidthReader, Grouped, JsonLinesReader, XmlReader
from tests.items.file_support import read_all, save
from tests.items.workbooks import workbook


@pytest.fixture
def skip_all(sqlite_batch):
    def refuse(item):
        raise ValueError("not in '/srv/app/rates/eur.json' or s3://private/rates/usd.json on 31/01/2024")

    def run(reader):
        step = Chunk("load", reader=reader, processor=refuse, writer=print, skip=Skip(ValueError, limit=99))
        execution = sqlite_batch.job("load", Partitioned(step, grid_size=2)).run()
        assert execution.status == "COMPLETED", execution.error
        return execution

    return run


def export(execution, path, **options):
    with path.open("wb") as file:
        execution.export_skips(file, **options)
    return path


def test_a_workbook_of_skips_has_only_text_and_loads_unchanged(skip_all, tmp_path):
    notes = ["=1+1", "@SUM(A1)", "007", "#N/A", " a;\r\n\tb ", "\x01_x0041_x0042_é", "1/2", "TRUE"]
    text = "".join(f'r{n};"{note}"\n' for n, note in enumerate(notes))
    options = {"header_line": 3, "footer": 1, "null": "NULL"}
    reader = CsvReader(save(tmp_path, f"Notes\nMay\nid;note\n{text}none;NULL\nEnd\n"), **options)
    execution = skip_all(reader)

    path = export(execution, tmp_path / "bad.xlsx")

    assert read_all(ExcelReader(path, sheet="Any name", **options)) == read_all(reader)
    records, reasons = openpyxl.load_workbook(path)
    cells = [cell for sheet in (records, reasons) for row in sheet for cell in row if cell.value is not None]
    assert {(cell.data_type, cell.number_format) for cell in cells} == {("s", "@")}
    assert [*reasons.values][1] == ("4", "in.csv", "4", "not in 'eur.json' or usd.json on 31/01/2024")
    with pytest.raises(InvalidAction, match=r"of in\.csv:4 has '=1\+1'.*workbook.*verbatim=True"):
        execution.export_skips(text_file := io.BytesIO())
    assert text_file.getvalue() == b""


@pytest.mark.parametrize("decimal", [None, ","])
def test_the_values_of_a_sheet_survive_both_exports(skip_all, tmp_path, decimal):
    row = {"zip": str, "rate": Decimal, "weight": float, "day": date}
    rows = [["Title"], ["zip", "rate", "weight", "day"], [(501, "00000"), (0.075, "0.0%"), 1.234, date(2024, 1, 2)]]
    options = {"header_line": 2, "decimal": decimal}
    execution = skip_all(ExcelReader(workbook(tmp_path, rows), row, **options))

    expected = [{"zip": "00501", "rate": Decimal("0.075"), "weight": 1.234, "day": date(2024, 1, 2)}]
    assert read_all(ExcelReader(export(execution, tmp_path / "bad.xlsx"), row, **options)) == expected
    assert read_all(CsvReader(export(execution, tmp_path / "bad.csv"), row, **options)) == expected


@pytest.mark.parametrize("options", [{}, {"row": {"id": str, "card": Decimal}, "decimal": ","}])
def test_a_cell_that_has_lost_its_value_does_not_load_unmended(skip_all, tmp_path, options):
    path = workbook(tmp_path, [["id", "card"], ["a", "#N/A"], ["b", 4111111111111111]], maker="openpyxl")

    execution = skip_all(ExcelReader(path, **options))
    error, long = read_all(ExcelReader(export(execution, tmp_path / "bad.xlsx"), **options))

    assert "shows the error #N/A" in error
    assert "drops all digits after the 15th" in long
    with pytest.raises(InvalidAction, match=r"'#N/A', a cell that has lost its value.*workbook"):
        execution.export_skips(io.BytesIO())


def test_no_temporary_file_with_a_name_holds_the_records(skip_all, tmp_path, monkeypatch):
    execution, seen = skip_all(CsvReader(save(tmp_path, "id,note\n1,a\n"))), []
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))

    class Watching(io.BytesIO):
        def write(self, data):
            seen.append(list(folder.iterdir()))
            return super().write(data)

    execution.export_skips(Watching(), format="xlsx")
    assert seen and not any(seen)


def test_a_record_that_a_grouped_reader_skips_keeps_the_options_of_its_file(sqlite_batch, tmp_path):
    options = {"header_line": 2, "footer": 1}
    reader = CsvReader(save(tmp_path, "Title\nid;fee\na;1\nb;?\nc;5\nEnd\n"), {"id": str, "fee": int}, **options)
    step = Chunk("load", reader=Grouped(reader, by="id"), writer=print, skip=Skip(ValueError, limit=9))

    path = export(sqlite_batch.job("load", step).run(), tmp_path / "bad.xlsx")

    assert read_all(ExcelReader(path, **options)) == [{"id": "b", "fee": "?"}]


def test_xml_records_are_exported_as_a_document(skip_all, tmp_path):
    text = '<a xmlns="urn:a" xmlns:p="urn:p"><p:b><r p:id="1">\n<n>é,=1</n></r><r p:id="2"><n/></r></p:b></a>'

    def reader(path):
        return XmlReader(path, "/{urn:a}a/{urn:p}b/{urn:a}r", {"{urn:p}id": int, "n": str})

    execution = skip_all(reader(save(tmp_path, text, "in.xml")))
    assert read_all(reader(export(execution, tmp_path / "bad.xml"))) == [
        {"{urn:p}id": 1, "n": "é,=1"},
        {"{urn:p}id": 2, "n": ""},
    ]


def test_the_result_names_no_folder_and_lists_what_a_sheet_cannot_hold(skip_all, tmp_path):
    execution = skip_all(CsvReader(save(tmp_path, f"id,note\nx,a\n1,{'b' * 40_000}\n"), {"id": int}))

    (record,), (too_long,) = execution.export_skips(file := io.BytesIO(), format="xlsx", source="in.csv")

    assert (record.source, record.error) == ("in.csv", "in.csv, line 2: column 'id': 'x' is not a number.")
    assert (too_long.line, read_all(ExcelReader(lambda ctx: io.BytesIO(file.getvalue())))) == (
        3,
        [{"id": "x", "note": "a"}],
    )


def test_what_cannot_be_exported_is_refused(skip_all, tmp_path):
    execution = skip_all(JsonLinesReader(save(tmp_path, '{"a": 1}\n')))
    with pytest.raises(InvalidAction, match="Export as text"):
        execution.export_skips(io.BytesIO(), format="xlsx")
    with pytest.raises(InvalidAction, match="mode 'wb'"):
        execution.export_skips(io.StringIO())
    assert export(execution, tmp_path / "bad.jsonl").read_text() == '{"a": 1}\n'


def both_exports(execution, folder, row, **options):
    text, book = (export(execution, folder / name) for name in ("bad.csv", "bad.xlsx"))
    return [read_all(CsvReader(text, row, **options)), read_all(ExcelReader(book, row, **options))]


def skip_last(batch, reader):
    def check(item):
        if item["id"].startswith("last"):
            raise ValueError("refused")
        return item

    step = Chunk("load", reader=reader, processor=check, writer=print, skip=Skip(ValueError, limit=99))
    return batch.job("load", step).run()


@pytest.mark.parametrize(
    ("others", "last", "options", "fee", "day"),
    [
        ('"1,50",31/01/2024', "1.234,01/02/2024", {}, "1234", date(2024, 2, 1)),
        ("1.50,01/31/2024", '"1,234",01/02/2024', {"footer": 0}, "1234", date(2024, 1, 2)),
        ("1,2024-01-31", "1.234,2024-01-02", {}, "1.234", date(2024, 1, 2)),
        ("1,01.01.24", "1.234,01.02.24", {"decimal": ",", "date_format": "%d.%m.%y"}, "1234", date(2024, 2, 1)),
    ],
)
def test_skips_are_read_in_the_spelling_of_their_file(sqlite_batch, tmp_path, others, last, options, fee, day):
    row = {"id": str, "fee": Decimal, "day": date}
    path = save(tmp_path, f"id,fee,day\na,{others}\nb,{others}\nlast,{last}\n")
    execution = skip_last(sqlite_batch, CsvReader(path, row, **options))

    exports = both_exports(execution, tmp_path, row, footer=options.get("footer"))

    assert exports == [[{"id": "last", "fee": Decimal(fee), "day": day}]] * 2


def test_files_of_different_spellings_are_exported_one_at_a_time(sqlite_batch, tmp_path):
    for name, day in {"a.csv": "31/01/2024", "b.csv": "01/31/2024"}.items():
        save(tmp_path, f"id,day\na,{day}\nb,{day}\nlast,01/02/2024\n", name)
    execution = skip_last(sqlite_batch, CsvReader(tmp_path / "*.csv", row := {"id": str, "day": date}))

    with pytest.raises(InvalidAction, match=r"differently: a\.csv, b\.csv.*source"):
        execution.export_skips(io.BytesIO())
    path = export(execution, tmp_path / "bad.txt", source="b.csv")
    assert read_all(CsvReader(path, row)) == [{"id": "last", "day": date(2024, 1, 2)}]


def test_the_skips_of_a_table_that_starts_in_column_b_need_no_footer_option(sqlite_batch, tmp_path):
    rows = [[None, "id", "fee"], [None, "a", 70], [None, "last", 31], [None, "Total", 101]]
    execution = skip_last(sqlite_batch, ExcelReader(workbook(tmp_path, rows), row := {"id": str, "fee": int}, footer=1))

    assert both_exports(execution, tmp_path, row) == [[{"id": "last", "fee": 31}]] * 2


def test_a_long_export_keeps_its_spelling_or_is_refused(sqlite_batch, tmp_path):
    row, rejects = {"id": str, "fee": Decimal}, f"last,1.234,{'x' * 9000}\n" * 30
    path = save(tmp_path, "id,fee,note\n" + 'a,"1,50",\n' * 300 + rejects)

    for items in both_exports(skip_last(sqlite_batch, CsvReader(path, row)), tmp_path, row):
        assert items == [{"id": "last", "fee": 1234}] * 30

    text = (tmp_path / "bad.csv").read_bytes()
    for name, data in {"bad.csv.gz": gzip.compress(text), "added.csv": text + b"late,1.234,\n"}.items():
        with pytest.raises(InputError, match=r"line 32: this line says how .* Make it the last line"):
            read_all(CsvReader(save(tmp_path, data, name), row))


COLUMNS = {"kind": 1, "id": 4, "fee": 6, "day": 10}


@pytest.mark.parametrize("options", [{"columns": COLUMNS}, {"layouts": {"A": COLUMNS, "B": COLUMNS}}])
def test_fixed_width_skips_are_read_in_the_spelling_of_their_file(sqlite_batch, tmp_path, options):
    row = {"kind": str, "id": str, "fee": Decimal, "day": date}
    path = save(tmp_path, "Aone   1,5031/01/2024\nAtwo   2,7030/01/2024\nAlast 1.23401/02/2024\n", "in.txt")

    path = export(skip_last(sqlite_batch, FixedWidthReader(path, row, **options)), tmp_path / "bad.txt")

    (item,) = read_all(FixedWidthReader(path, row, **options))
    assert (item["fee"], item["day"]) == (1234, date(2024, 2, 1))


def test_one_kind_of_record_assumes_no_point_where_another_shows_commas(tmp_path):
    path = save(tmp_path, "Aone   1,50\nAtwo   2,70\nBfee  1.234\n", "in.txt")
    layouts = {code: {"kind": 1, "id": 4, "fee": 6} for code in "AB"}
    with pytest.raises(InputError, match=r"'1\.234' is ambiguous"):
        read_all(FixedWidthReader(path, {"kind": str, "id": str, "fee": Decimal}, layouts=layouts))


def test_a_number_that_was_in_doubt_in_its_workbook_stays_in_doubt(skip_all, tmp_path):
    row = {"id": int, "fee": Decimal}
    execution = skip_all(ExcelReader(workbook(tmp_path, [["id", "fee"], [1, 2.5], [2, 7.5], ["?", "1.234"]]), row))

    mended = export(execution, tmp_path / "bad.csv").read_text().replace("?", "3")

    with pytest.raises(InputError, match=r"'1\.234' is ambiguous"):
        read_all(CsvReader(save(tmp_path, mended), row))
