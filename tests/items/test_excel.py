"""A workbook gives the rows that its user sees, or an error that names the cause."""

import gzip
import io
import weakref
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pytest

from batch_celery import Chunk, Partitioned
from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import Control, CsvReader, ExcelReader, FromTrailer
from batch_celery.items.files import rendering
from batch_celery.items.files.excel import lines
from tests.items.file_support import count_and_peak, opened, read_all, read_chunk, read_records, save
from tests.items.workbooks import MAKERS, patched, workbook

each_maker = pytest.mark.parametrize("maker", MAKERS)
NOON = datetime(2024, 1, 31, 12, 30, 5)
ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'

# A cell, its text, and its value in a field of that value's type.
CELLS = [
    (42, "42", 42),
    ("007", "007", 7),
    ((501, "00000"), "00501", 501),
    ((1234567, "00000"), "1234567", 1234567),
    ((12345678, "000\\-00\\-0000"), "012-34-5678", 12345678),
    ((501, "[<=99999]00000;00000\\-0000"), "00501", 501),
    ((5011234, "[<=99999]00000;00000\\-0000"), "00501-1234", 5011234),
    ((42, '"INV-"0000'), "INV-0042", 42),
    ((42, '"No. 10-"0000'), "No. 10-0042", 42),
    ((612345678, '0#" "##" "##" "##" "##'), "06 12 34 56 78", 612345678),
    ((1234, "0#####"), "001234", 1234),
    ((12, "#0000"), "0012", 12),
    ((7, "[<=99]00;#,##0"), "07", 7),
    ((12, "#\\ ##0"), "12", 12),
    ((12.5, "0.00 USD"), "12.50", Decimal("12.50")),
    ((45000, "#,##0 CHF"), "45000", 45000),
    ((1000, "#,##0"), "1000", 1000),
    ((5, '0 "days"'), "5", 5),
    (123456789012345, "123456789012345", 123456789012345),
    ("12345678901234567890", "12345678901234567890", 12345678901234567890),
    (0.1 + 0.2, "0.3", Decimal("0.3")),
    (100.1 - 100, "0.1", Decimal("0.1")),
    ((0.1 + 0.2 - 0.3, "0.00"), "0.00", Decimal("0.00")),
    (1.0000000001, "1.0000000001", Decimal("1.0000000001")),
    (1 / 3, "0.333333333333333", 0.333333333333333),
    (1.234, "1.234", Decimal("1.234")),
    (0.00000012, "0.00000012", Decimal("0.00000012")),
    ((-1234.5, ACCOUNTING), "-1234.50", Decimal("-1234.50")),
    ((1.23456, "0.00"), "1.23456", Decimal("1.23456")),
    ((6.02e23, "0.00E+00"), "6.02E+23", 6.02e23),
    ((0.075, "0.00%"), "7.50%", Decimal("0.0750")),
    ((0.07, "0%"), "7%", 0.07),
    ((1.5, "0%"), "150%", Decimal("1.50")),
    (True, "TRUE", True),
    ((date(2024, 1, 2), "dd/mm/yy"), "2024-01-02", date(2024, 1, 2)),
    ((date(2024, 1, 2), "[$-407]mmmm"), "2024-01-02", datetime(2024, 1, 2)),
    (NOON, "2024-01-31 12:30:05", NOON),
    ((NOON, "m/d/yyyy"), "2024-01-31 12:30:05", NOON.date()),
    ((NOON, "h:mm"), "2024-01-31 12:30:05", NOON.time()),
    ((NOON.replace(microsecond=250_000), "d.m.yy h:mm:ss.00"), "2024-01-31 12:30:05.250", NOON + timedelta(0, 0.25)),
    ((0.333333, "h:mm AM/PM"), "08:00:00", time(8)),
    (time(0), "00:00:00", time(0)),
    (timedelta(hours=36, minutes=5), "36:05:00", "36:05:00"),
    ('a "b",\r\n\tc\x01 é😀 _x0041 ', 'a "b",\r\n\tc\x01 é😀 _x0041 ', None),
]


@each_maker
@pytest.mark.parametrize("is_1904", [False, True])
def test_cells_read_as_the_user_sees_them(tmp_path, maker, is_1904):
    cases = CELLS[: -1 if maker == "openpyxl" else None]  # It cannot write control characters.
    names = [f"c{index}" for index in range(len(cases))]
    path = workbook(tmp_path, [names, [cell for cell, _, _ in cases]], maker=maker, is_1904=is_1904)
    assert [*read_all(ExcelReader(path))[0].values()] == [text for _, text, _ in cases]

    values = {name: value for name, (_, _, value) in zip(names, cases, strict=True) if value is not None}
    for decimal in (None, ","):
        (row,) = read_all(ExcelReader(path, {name: type(value) for name, value in values.items()}, decimal=decimal))
        assert repr(row) == repr(values)


def test_only_text_cells_follow_the_decimal_mark_and_date_order_of_the_file(tmp_path):
    rows = [["1,50", "31/01/2024"], ["2,25", "30/01/2024"], ["1.234", "01/02/2024"], [1.234, date(2024, 1, 2)]]
    row = {"fee": Decimal, "day": date}
    assert read_all(ExcelReader(workbook(tmp_path, [list(row), *rows]), row))[2:] == [
        {"fee": 1234, "day": date(2024, 2, 1)},
        {"fee": Decimal("1.234"), "day": date(2024, 1, 2)},
    ]
    with pytest.raises(InputError, match=r"line 4: column 'fee': '1\.234' is ambiguous"):
        read_all(ExcelReader(workbook(tmp_path, [["fee"], [1.5], [2.25], ["1.234"]]), {"fee": Decimal}))


def test_a_cell_without_a_true_value_is_a_bad_record_only_in_a_column_that_is_read(tmp_path):
    cells = ["#N/A", 4111111111111111111, (0, "yyyy-mm-dd"), (-5, "yyyy-mm-dd"), (60, "yyyy-mm-dd")]
    path = workbook(tmp_path, [["id", "value"], *[["a", cell] for cell in cells], ["b", "x"]], maker="openpyxl")
    *bad, good = read_all(ExcelReader(path))
    causes = ["shows the error #N/A", "drops all digits after the 15th", *["not one that Excel can show"] * 3]
    for line, (message, cause) in enumerate(zip(bad, causes, strict=True), 2):
        assert f"in.xlsx, line {line}: column 'value'" in message and cause in message
    assert good == {"id": "b", "value": "x"}
    assert read_all(ExcelReader(path, {"id": str})) == [{"id": "a"}] * 5 + [{"id": "b"}]
    assert read_all(ExcelReader(path, {"value": float}))[1] == {"value": 4.11111111111111e18}


@each_maker
def test_a_formula_that_was_never_calculated_is_refused_before_any_row(tmp_path, maker):
    path = workbook(tmp_path, [["a", "b"], [1, 2], [7, "=A3*2"]], maker=maker)
    with pytest.raises(InputError, match="cell B3 has a formula that was never calculated"), opened(ExcelReader(path)):
        pass
    assert read_all(ExcelReader(path, {"a": int})) == [{"a": 1}, {"a": 7}]


def test_a_text_formula_without_a_value_is_not_taken_for_empty_text(tmp_path):
    path = patched(workbook(tmp_path, [["a", "b"], ["x", "=A2"]]), "><f>A2</f><v>0</v>", ' t="str"><f>A2</f>')
    with pytest.raises(InputError, match="never calculated"):
        read_all(ExcelReader(patched(path, ' fullCalcOnLoad="1"', "", "xl/workbook.xml")))


@pytest.mark.parametrize(("stored", "text"), [("><f>A2</f><v>0</v>", "0"), (' t="str"><f>A2</f><v></v>', "")])
def test_a_calculated_formula_gives_its_value(tmp_path, stored, text):
    path = patched(workbook(tmp_path, [["a", "b"], ["x", "=A2"]]), "><f>A2</f><v>0</v>", stored)
    patched(path, ' fullCalcOnLoad="1"', "", "xl/workbook.xml")
    assert read_all(ExcelReader(path)) == [{"a": "x", "b": text}]


@each_maker
def test_a_report_with_a_title_gaps_and_totals_needs_only_its_footer(tmp_path, maker):
    rows = [[], [None, "Fees for May"], [], [None, "Name", "Net\nFee"], [None, "a", 4], [" "], [None, "b", 9.5]]
    path = workbook(tmp_path, [*rows, [None, "Total", 13.5]], maker=maker, merged=["B2:F3"])
    row = {"name": str, "net_fee": Decimal}
    with pytest.raises(InputError, match=r"line 8: the row 'Total' holds the sums.*footer=1"):
        read_all(ExcelReader(path, row))
    with pytest.raises(InputError, match="set header_line=4"):
        read_all(ExcelReader(path, footer=1))
    assert [(at.line, at.header, at.record, item) for at, item in read_records(ExcelReader(path, row, footer=1))] == [
        (5, ',Name,"Net\nFee"', ",a,4", {"name": "a", "net_fee": 4}),
        (7, ',Name,"Net\nFee"', ",b,9.5", {"name": "b", "net_fee": Decimal("9.5")}),
    ]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ([["id", "id"], [1, 2]], {}),
        ([["id", "nmae"], [1, "a"]], {"row": {"id": int, "name": str}}),
        ([[1, "a"], [2, "b"]], {}),
        ([[1, "a"], [2, "b"]], {"columns": ["id", "name"]}),
        ([["id", "", "name"], [1, "x", "a"]], {}),
        ([["id", "name"], [1, "a"], [2, "b"], [7, "c"]], {"footer": 1}),
        ([["id", "name"], [1, "a"], ["id", "name"], ["x", "b"], ["", "c"]], {"row": {"id": int, "name": str}}),
        ([["name", "fee"], ["a", 5], ["b", 6], ["North Total", 11], ["c", 2], ["d", 7]], {}),
        ([["id", "name"], [1, "NULL"], [2, ""]], {"null": "NULL"}),
        ([["id", "name"]], {}),
    ],
)
def test_the_header_rules_and_errors_are_those_of_csv(tmp_path, rows, options):
    def outcome(reader):
        try:
            return repr(read_all(reader)).replace(reader.path.name, "")
        except InputError as error:
            return str(error).replace(reader.path.name, "")

    text = save(tmp_path, "".join(",".join(map(str, row)) + "\n" for row in rows))
    assert outcome(ExcelReader(workbook(tmp_path, rows), **options)) == outcome(CsvReader(text, **options))


def test_a_date_may_be_stored_in_iso_form_or_have_an_asian_format(tmp_path):
    path = workbook(tmp_path, [["a", "b"], [1, (45322, "0.00")]])
    patched(path, '<c r="A2"><v>1</v>', '<c r="A2" t="d"><v>2024-01-31T00:00:00</v>')
    patched(path, '<xf numFmtId="164"', '<xf numFmtId="31"', "xl/styles.xml")
    assert read_all(ExcelReader(path, {"a": date, "b": date})) == [dict.fromkeys("ab", date(2024, 1, 31))]


@pytest.mark.parametrize("decimal", [None, ","])
def test_control_totals_are_checked(tmp_path, decimal):
    def read(total):
        path = workbook(tmp_path, [["name", "fee"], ["a", 1.25], ["b", 2.125], ["T", total]])
        control = Control(trailer="T", sums={"fee": FromTrailer("fee")})
        return read_all(ExcelReader(path, {"fee": Decimal}, control=control, decimal=decimal))

    assert read(3.375) == [{"fee": Decimal("1.25")}, {"fee": Decimal("2.125")}]
    with pytest.raises(InputError, match=r"a sum of 3\.375 in 'fee', but its trailer says 9\.5"):
        read(9.5)


def test_a_value_beside_the_table_is_not_dropped(tmp_path):
    path = workbook(tmp_path, [["name"], *[["a"]] * 300, ["b", None, "check this"]])
    assert "line 302: column C has no name, but holds 'check this'" in read_all(ExcelReader(path))[-1]


@each_maker
def test_merged_cells_and_hidden_rows_among_the_records_need_an_option(tmp_path, maker):
    rows = [["region", "town"], ["north", "a"], [None, "b"], ["south", "c"]]
    path = workbook(tmp_path, rows, maker=maker, merged=["A2:A3"], hidden=[2])

    def read(**options):
        return ["/".join(row.values()) for row in read_all(ExcelReader(path, **options))]

    with pytest.raises(InputError, match=r"line 2: the row is hidden.*hidden_rows"):
        read()
    with pytest.raises(InputError, match=r"cell A3 is merged.*merged_cells"):
        read(hidden_rows="read")
    assert read(hidden_rows="read", merged_cells="first") == ["north/a", "/b", "south/c"]
    assert read(hidden_rows="skip", merged_cells="repeat") == ["north/b", "south/c"]
    assert read(row={"town": str}, hidden_rows="read") == ["a", "b", "c"]


@each_maker
def test_a_sheet_must_be_named_unless_only_one_shows_rows(tmp_path, maker):
    sheets = {"Empty": [], "May": [["a"], ["x"]], "Lists": [["b"], ["y"]]}
    path = workbook(tmp_path, sheets, maker=maker, hidden=["Lists"])
    assert read_all(ExcelReader(path)) == [{"a": "x"}]
    assert read_all(ExcelReader(path, sheet="lists")) == [{"b": "y"}]
    with pytest.raises(InputError, match=r"no sheet 'June'.*'Empty', 'May', 'Lists' \(hidden\)"):
        read_all(ExcelReader(path, sheet="June"))
    with pytest.raises(InputError, match="the sheet 'Empty' is empty"):
        read_all(ExcelReader(path, sheet="Empty"))
    with pytest.raises(InputError, match="several sheets with rows: 'May', 'Lists'"):
        read_all(ExcelReader(workbook(tmp_path, sheets, maker=maker)))
    with pytest.raises(DefinitionError, match="name on the sheet's tab"):
        ExcelReader(path, sheet=0)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('ref="A1:B3"', 'ref="A1"'),
        ('ref="A1:B3"', 'ref="A1:XFD1048576"'),
        ('<row r="3" spans="1:2"><c r="A3"', "<row><c"),
        ('<c r="B3"><v>2</v>', '<c r="B3" t="inlineStr"><is><r><t>2</t></r><rPh sb="0" eb="1"><t>x</t></rPh></is>'),
        ('"B3"><v>2</v>', '"B3"><v>2.0</v>'),
    ],
)
def test_other_programs_store_the_same_rows_in_other_ways(tmp_path, old, new):
    path = patched(workbook(tmp_path, [["a", "b"], ["x", 1], ["y", 2]]), old, new)
    assert read_all(ExcelReader(path)) == [{"a": "x", "b": "1"}, {"a": "y", "b": "2"}]


def zipped(**members):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


OFFICE_FILE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1".ljust(1024, b"\0")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (OFFICE_FILE + "Workbook".encode("utf-16-le"), r"Excel 97-2003 workbook \(xls\)"),
        (OFFICE_FILE + "EncryptedPackage".encode("utf-16-le"), "encrypted workbook"),
        ("\ufeff\n<html><table><tr><td>1</td></tr></table></html>", r"web page \(HTML\)"),
        ('<?xml version="1.0"?><Workbook><Table/></Workbook>', "Excel 2003"),
        ("id;name\n1;é\n".encode("utf-16"), "CsvReader"),
        (zipped(**{"content.xml": ""}), r"\(ods\)"),
        (zipped(**{"[Content_Types].xml": "", "xl/workbook.bin": ""}), "xlsb"),
        (zipped(**{"a.csv": ""}), "a zip archive, not a workbook"),
        (zipped(**{"[Content_Types].xml": "<"}), "damaged workbook"),
        (zipped(**{"[Content_Types].xml": ""})[:-30], "cut off"),
        ("", "is empty"),
    ],
    ids=range(11),
)
def test_another_kind_of_file_is_named(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"in\.xlsx .*{cause.removeprefix('is ')}"):
        read_all(ExcelReader(save(tmp_path, content, "in.xlsx")))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("</sheetData>", "", "damaged"),
        ('<row r="3"', '<row r="2"', "row 2 follows row 2"),
        ("<worksheet", '<!DOCTYPE worksheet [<!ENTITY a "b">]><worksheet', "DOCTYPE"),
        ("<v>2</v>", "<v>99</v>", "text 99, which is missing"),
    ],
)
def test_a_damaged_sheet_gives_no_row(tmp_path, old, new, cause):
    path = patched(workbook(tmp_path, [["a"], ["x"], ["y"]]), old, new)
    with pytest.raises(InputError, match=cause), opened(ExcelReader(path)):
        pass


def test_a_pattern_passes_over_the_lock_file_of_an_open_workbook(tmp_path):
    workbook(tmp_path, [["a"], ["x"]])
    lock = save(tmp_path, b"\x04Name".ljust(165), "~$in.xlsx")
    assert read_all(ExcelReader(tmp_path / "*.xlsx")) == [{"a": "x"}]
    with pytest.raises(InputError, match="lock file"):
        read_all(ExcelReader(lock))


def test_a_workbook_may_be_packed_or_open(tmp_path):
    data = workbook(tmp_path, [["a"], ["x"]]).read_bytes()
    save(tmp_path, zipped(**{"in.xlsx": data, "notes.txt": ""}), "all.zip")
    for path in (
        tmp_path / "all.zip/*.xlsx",
        save(tmp_path, gzip.compress(data), "a.gz"),
        lambda ctx: io.BytesIO(data),
    ):
        assert read_all(ExcelReader(path)) == [{"a": "x"}]


def test_a_workbook_that_unpacks_past_the_limit_is_refused(tmp_path):
    large = patched(workbook(tmp_path, [["a"], ["x"]], "large.xlsx"), "<sheetData>", "<sheetData>" + " " * 200_000)
    repeating = workbook(tmp_path, [["a"], *[["x" * 10_000]] * 20])
    for path in (large, repeating):
        with pytest.raises(InputError, match="more than the limit of 100,000 bytes"):
            read_all(ExcelReader(path, max_unpacked_size=100_000))


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: Partitioned(step, grid_size=3)])
def test_a_restart_takes_a_mended_workbook_but_not_changed_rows_or_another_sheet(sqlite_batch, tmp_path, wrap):
    ids, options = [], {"sheet": "A"}

    def run(changes, maker="openpyxl"):
        rows = [["id", "item"], *[[changes.get(n, n), "nails"] for n in range(60)]]
        path = workbook(tmp_path, {"A": rows, "B": rows}, maker=maker)
        return job.run({"path": str(path)})

    def reader(ctx):
        return ExcelReader(ctx.params.path, {"id": int}, **options)

    step = Chunk("load", reader=reader, writer=lambda rows, ctx: ids.extend(row["id"] for row in rows), size=4)
    job = sqlite_batch.job("load", wrap(step))
    assert "line 32: column 'id'" in str(run({30: "n/a"}, "xlsxwriter").error)
    assert "which this job has already read and committed" in str(run({1: 99}).error)
    options["sheet"] = "B"
    assert "Restart with the earlier options" in str(run({}).error)
    options["sheet"] = "A"
    assert (run({}).status, sorted(ids)) == ("COMPLETED", list(range(60)))


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: Partitioned(step, grid_size=2)])
def test_no_offset_is_used_in_the_rendering_of_another_version(sqlite_batch, tmp_path, monkeypatch, wrap):
    ids, stops, spell = [], [40], lines.spell
    reader = ExcelReader(workbook(tmp_path, [["id"], *[[n] for n in range(60)]]), {"id": int})

    def upgrade(changed):
        monkeypatch.setattr(rendering._recent, "renderings", {})
        monkeypatch.setattr(lines, "spell", lambda cells: spell(cells) + b"  " * (cells[0] in changed))

    def write(rows, ctx):
        assert rows[0]["id"] not in stops
        ids.extend(row["id"] for row in rows)

    job = sqlite_batch.job("load", wrap(Chunk("load", reader=reader, writer=write, size=1)))
    assert job.run().status == "FAILED"
    stops.clear()
    with opened(reader) as running:
        checkpoint = running.checkpoint()

    upgrade({"1"})
    assert "which this job has already read and committed" in str(job.run().error)
    with pytest.raises(InputError, match="Give all workers the same versions"):
        opened(reader, checkpoint, {"file_span": checkpoint["spans"][0]}).__enter__()
    upgrade({"50", "51"})
    assert (job.run().status, sorted(ids)) == ("COMPLETED", list(range(60)))


def test_a_process_renders_each_file_once_and_then_lets_go_of_it(tmp_path, monkeypatch):
    made, make = [], rendering.RenderedFile._make

    def note(file):
        made.append(weakref.ref((new := make(file)).text))
        return new

    monkeypatch.setattr(rendering.RenderedFile, "_make", note)
    for n in range(3):
        workbook(tmp_path, [["file"], [f"{tmp_path} {n}"]], f"{n}.xlsx")
    with opened(ExcelReader(tmp_path / "*.xlsx")) as running:
        assert len(read_chunk(running, 9)) == len(made) == 3
        monkeypatch.setattr(rendering, "_KEPT_FOR", 0)
    rendering._recent._timer.join()
    assert [each() for each in made] == [None] * 3


def test_memory_does_not_grow_with_the_rows_or_their_texts(tmp_path):
    read_all(ExcelReader(workbook(tmp_path, [["a"]], "loads-the-modules.xlsx")))
    reader = ExcelReader(workbook(tmp_path, [["a"], *[[f"x{n:03000}"] for n in range(4000)]]))
    count, peak = count_and_peak(reader, 100)
    assert count == 4000 and peak < 8_000_000  # The texts have 12 MB.
