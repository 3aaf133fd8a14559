"""Files with several kinds of record or no line ends, and control totals."""

import gzip
import io
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest

from batch_celery import Chunk, Param, Partitioned, Skip
from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import (
    BadRecord,
    Control,
    CsvReader,
    ExcelReader,
    FixedWidthReader,
    FixedWidthWriter,
    FromHeader,
    FromTrailer,
    Grouped,
    JsonLinesReader,
    RecordLayout,
    XmlReader,
    one_per_file,
)
from batch_celery.items.arrow import ArrowCsvReader, ParquetReader
from tests.items.file_support import opened, read_all, read_chunk, read_records, save


@dataclass
class Payment:
    id: int
    name: str
    amount: Decimal


LAYOUTS = {
    "H": RecordLayout({"day": (2, 9)}, formats={"day": "%Y%m%d"}),
    "D": RecordLayout({"id": (2, 4), "name": 3, "amount": 6}, Payment, implied_decimals={"amount": 2}),
    "N": None,
    "T": RecordLayout({"count": (2, 4), "total": 8}, implied_decimals={"total": 2}),
}
TOTALS = {"count": FromTrailer("count"), "sums": {"amount": FromTrailer("total")}}
CONTROL = Control(header="H", trailer="T", **TOTALS)
LINES = [
    "H20260102",
    "D001ab 000150",
    "Na note",
    "D002é  -00025",
    "D003   00100-",
    "D004abc001000",
    "N",
    "T00400001025",
]
PAYMENTS = [
    Payment(1, "ab", Decimal("1.50")),
    Payment(2, "é", Decimal("-0.25")),
    Payment(3, "", Decimal("-1.00")),
    Payment(4, "abc", Decimal("10.00")),
]


def text(lines=LINES, end="\n", width=0):
    return "".join(line.ljust(width) + end for line in lines)


def replaced(old, new):
    assert old in text()
    return text().replace(old, new)


def reader_of(path, **options):
    return FixedWidthReader(path, **({"layouts": LAYOUTS, "control": CONTROL} | options))


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (text().encode(), {}),
        (b"\xef\xbb\xbf" + text(end="\r\n", width=20).encode() + b"\r\n", {}),
        (text().rstrip().encode("utf-16"), {"encoding": "utf-16"}),
        (text(end="", width=13).encode("cp037"), {"encoding": "cp037", "record_length": 13}),
        (text(end="", width=15).encode("cp1252") + b"\r\n\x1a", {"encoding": "cp1252", "record_length": 15}),
        (text(end="", width=13).encode("utf-8-sig"), {"unit": "characters", "record_length": 13}),
        (text(end="", width=13).replace("é ", "é").encode(), {"unit": "bytes", "record_length": 13}),
        (text(end="", width=13).encode("utf-16"), {"encoding": "utf-16", "record_length": 13}),
        (text(width=13).encode(), {"record_length": 13}),
    ],
)
def test_a_restart_at_every_position_and_any_partitions_give_the_same_records(tmp_path, content, options):
    for path in (save(tmp_path, content, "in.txt"), save(tmp_path, gzip.compress(content), "in.txt.gz")):
        reader = reader_of(path, **options)
        for reader.block_size, size, grid in [(1, 1, None), (30, 1, 2), (1 << 15, 3, 9)]:
            records = read_records(reader, size=size, grid=grid, restart=True)
            assert [(origin.line, item) for origin, item in records] == list(zip([2, 4, 5, 6], PAYMENTS, strict=True))


def test_with_no_control_every_record_is_an_item_that_shows_its_kind(tmp_path):
    layouts = {"01": {"a": (1, 2)}, "02": {"a": 2, "kind": 2, "b": 1}}
    found = read_all(FixedWidthReader(save(tmp_path, "xy01\nzz02b\nzz03b\n"), layouts=layouts, code_at=3))
    assert found[:2] == [{"record_type": "01", "a": "xy"}, {"a": "zz", "kind": "02", "b": "b"}]
    assert "line 3: the record's code is '03', and layouts has '01', '02'" in found[2]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (text(LINES[:-1]), {}, "has no trailer 'T': it ends with 'D004abc001000'"),
        (text(LINES[:1]), {}, "has no trailer 'T'"),
        ("", {}, "has fewer lines than its header"),
        (text(LINES[1:]), {}, "has no header 'H': it begins with 'D001"),
        (text()[:-3], {}, "the trailer 'T004000010' cannot be read"),
        (text() * 2, {}, "line 8: a trailer 'T' stands among the records"),
        (text() * 2, {"control": Control(header="H", trailer="T")}, "line 8: a trailer 'T' stands among the records"),
        (replaced("D001ab 000150\n", ""), {}, "has 3 records, but its trailer says 4"),
        (replaced("T004", "T006"), {}, "set counts='all'"),
        (replaced("000150", "000151"), {}, "has a sum of 10.26 in 'amount', but its trailer says 10.25"),
        (replaced("000150", "001.50"), {}, "line 2: column 'amount': '001.50' is not just digits"),
        (replaced("D001ab ", "D001ab"), {}, "line 2: column 'amount': the line ends at position 12"),
        (text(), {"control": Control(header="H", trailer="T", sums={"amout": 0})}, "no item of"),
        (text(end="", width=13), {}, "set record_length"),
        (text(end="", width=13), {"record_length": 13}, "record 4: it has characters of several bytes"),
        (text(end="", width=13)[:-1], {"record_length": 13, "unit": "characters"}, "record 8: the file ends after 12"),
    ],
)
@pytest.mark.parametrize("grid", [None, 3])
def test_a_file_that_is_not_whole_gives_no_item(tmp_path, content, options, message, grid):
    reader = reader_of(save(tmp_path, content), **options)
    with pytest.raises(InputError) as raised:
        read_all(reader, grid=grid) if grid else opened(reader).__enter__()
    assert message in str(raised.value)


def test_a_bad_record_is_in_the_totals_and_can_be_skipped(tmp_path):
    found = read_all(reader_of(save(tmp_path, replaced("D001", "D0x1"))))
    assert "line 2: column 'id'" in found[0]
    assert found[1:] == PAYMENTS[1:]


@pytest.mark.parametrize(("counts", "count"), [("all", 8), (["D", "N"], 6)])
def test_other_records_may_be_counted(tmp_path, counts, count):
    control = Control(header="H", trailer="T", counts=counts, **TOTALS)
    assert read_all(reader_of(save(tmp_path, replaced("T004", f"T00{count}")), control=control)) == PAYMENTS


BY_NAME = Control(trailer="TOTAL", sums={"amount": FromTrailer("amount")})
BY_PLACE = Control(header="H", trailer="T", count=FromHeader(3), sums={"amount": FromTrailer(2)})


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("id,amount\n1,1.5\n2,1.5\nTOTAL,3\n", {"control": BY_NAME}, None),
        ('id;amount\r\n1;1,50\r\n2;1,50\r\n"Total";3,00\r\n;\r\n\r\n', {"control": BY_NAME}, None),
        ("id,amount\n1,1.5\n2,1.5\n", {"control": BY_NAME}, "has no trailer 'TOTAL': it ends with '2,1.5'"),
        ("id,amount\n1,1.5\n2,1.5\nTOTAL,\n", {"control": BY_NAME}, "it has no value for 'amount'"),
        ("id,amount\n1,1.5\n2,1,5\nTOTAL,3\n", {"control": BY_NAME}, "line 3: the file has 2 columns"),
        ("id,a,amount\n1,,1.5\n2,,1.5\n,Total,3\n", {"control": BY_NAME}, None),
        ("id,a,amount\n1,,1.5\n2,,1.5\n2,Total,3\n", {"control": BY_NAME}, "the first cell that is not empty"),
        ("id,amount\n1,1.5\nEND\n2,1.5\nEND\n", {"control": Control(trailer="END")}, "line 3: a trailer 'END' stands"),
        ("id,amount,a\n1,1.5,END\n2,1.5,\nEND\n", {"control": Control(trailer="END")}, None),
        ("H,bank,2\nid,amount\n1,1.5\n2,1.5\nT,3.00\n", {"control": BY_PLACE}, None),
        ("H,bank,2\n1,1.5\n2,1.5\nT,3.00\n", {"control": BY_PLACE, "columns": ["id", "amount"]}, None),
        ("H,bank,3\nid,amount\n1,1.5\n2,1.5\nT,3.00\n", {"control": BY_PLACE}, "2 records, but its header says 3"),
        ("1,1.5\n2,1.5\nT,3.00\n", {"control": BY_PLACE, "columns": ["id", "amount"]}, "has no header 'H'"),
        ("id,amount\n1,1.5\n2,1.5\n", {"control": Control(count=2, sums={"amount": "3.0"})}, None),
        ("id,amount\n1,1.5\n2,1.5\n", {"control": Control(sums={"amount": 300})}, "only the decimal places differ"),
        ("id,amount\n1,1.5\n2,1.5\n", {"control": Control(count=lambda ctx: None)}, "None is not a number"),
    ],
)
def test_csv_has_control_totals_too(tmp_path, content, options, message):
    reader = CsvReader(save(tmp_path, content), {"id": int, "amount": Decimal}, **options)
    if message is None:
        assert read_all(reader, size=1, grid=2, restart=True) == [{"id": n, "amount": Decimal("1.5")} for n in (1, 2)]
    else:
        with pytest.raises(InputError) as raised:
            read_all(reader)
        assert message in str(raised.value)


def test_arrow_batches_have_control_totals_too(tmp_path):
    schema = {"id": pa.int64(), "amount": pa.decimal128(9, 2)}
    reader = ArrowCsvReader(path := save(tmp_path, "id,amount\n1,0.1\n2,0.2\nTOTAL,0.3\n"), schema, control=BY_NAME)
    with opened(reader) as running:
        assert running.read_batch(9)["amount"].to_pylist() == [Decimal("0.1"), Decimal("0.2")]
    path.write_text("id,amount\n1,0.1\nTOTAL,0.3\n")
    with pytest.raises(InputError, match=r"a sum of 0\.1 in 'amount', but its trailer says 0\.3"):
        opened(reader).__enter__()


TRANSFERS = """<Document xmlns="urn:pain"><Head><Count> 3 </Count><Sum>3.<!-- -->75</Sum></Head>
<Batch size="2"><Tx><Id>1</Id><Amt>1.25</Amt></Tx><Tx><Id>x</Id><Amt>2</Amt></Tx></Batch>
<Batch size="1"><Tx><Id>3</Id><Amt>0.50</Amt></Tx></Batch><End/></Document>"""
IN_HEAD = Control(header="Head", trailer="End", count=FromHeader("Count"), sums={"amount": FromHeader("Sum")})


def transfers(path, control=IN_HEAD):
    return XmlReader(path, "Tx", {"id": int, "amount": Decimal}, paths={"amount": "Amt"}, control=control)


@pytest.mark.parametrize(
    ("old", "new", "control", "message"),
    [
        ("", "", IN_HEAD, None),
        ("", "", Control(header="Batch", count=FromHeader("@size"), sums={"amount": "3.75"}), None),
        ("", "", Control(count=4), "has 3 records, but the control total is 4"),
        (" 3 ", "4", IN_HEAD, "has 3 records, but its header says 4"),
        ("0.50", "0.51", IN_HEAD, "a sum of 3.76 in 'amount', but its header says 3.75"),
        ("0.50", "half", IN_HEAD, "line 3, record 3: column 'Amt': 'half' is not a number. So the control totals"),
        (" 3 ", "", IN_HEAD, "the header 'Head' cannot be read: 'Count'"),
        ("Count>", "Number>", IN_HEAD, "the header 'Head' has no 'Count'"),
        ("<End/>", "", IN_HEAD, "has no trailer 'End'. Outside its records it has 'Document', 'Document/Head'"),
    ],
)
def test_xml_has_control_totals_too(tmp_path, old, new, control, message):
    reader = transfers(save(tmp_path, TRANSFERS.replace(old, new), "in.xml"), control)
    if message is None:
        first, bad, last = read_all(reader, size=1, grid=2, restart=True)
        assert (first, last) == ({"id": 1, "amount": Decimal("1.25")}, {"id": 3, "amount": Decimal("0.50")})
        assert "record 2" in bad
    else:
        with pytest.raises(InputError) as raised:
            opened(reader).__enter__()
        assert message in str(raised.value)


def test_skipped_xml_records_load_again_with_no_header(sqlite_batch, tmp_path):
    reader = transfers(path := save(tmp_path, TRANSFERS, "in.xml"))
    step = Chunk("load", reader=reader, writer=lambda items, ctx: None, skip=Skip(BadRecord, limit=1))
    sqlite_batch.job("load", step).run().export_skips(exported := io.BytesIO())

    path.write_bytes(exported.getvalue().replace(b">x<", b">2<"))
    assert read_all(reader) == [{"id": 2, "amount": 2}]


def test_an_empty_amount_is_copied_as_spaces(sqlite_batch, tmp_path):
    layout, content = RecordLayout({"id": 1, "amount": 5}, implied_decimals={"amount": 3}), "A01234\nB     \nC-1000\n"
    reader, writer = FixedWidthReader(save(tmp_path, content), columns=layout), FixedWidthWriter(tmp_path / "o", layout)
    sqlite_batch.job("copy", Chunk("copy", reader=reader, writer=writer)).run()
    assert (tmp_path / "o").read_text() == content


def test_given_totals_cover_all_files(tmp_path):
    for name in "ab":
        save(tmp_path, '{"amount": 0.1}\n{"amount": 0.2}\n{"amount": null}\n', f"{name}.jsonl")
    reader = JsonLinesReader(tmp_path / "*.jsonl", control=Control(count=Param("rows"), sums={"amount": Param("sum")}))
    with opened(reader, rows=6, sum="0.6") as running:
        assert len(read_chunk(running, 9)) == 6
    with pytest.raises(InputError, match="and 1 more files have 6 records, but the control total is 3"):
        opened(reader, rows=3, sum="0.6").__enter__()


@pytest.mark.parametrize("how", ["whole", "ranges", "keys"])
def test_a_mended_file_is_checked_again(sqlite_batch, tmp_path, how):
    written = []
    reader = reader_of(path := save(tmp_path, replaced("D004", "D0x4")))
    step = Chunk("load", reader=reader, writer=lambda items, ctx: written.extend(items), size=1)
    options = {"by": "id"} if how == "keys" else {}
    job = sqlite_batch.job("load", step if how == "whole" else Partitioned(step, grid_size=2, **options))
    assert "line 6" in str(job.run().error)

    path.write_text(replaced("D004abc001000\n", ""))
    assert "has 3 records, but its trailer says 4" in str(job.run().error)
    path.write_text(text())
    assert job.run().status == "COMPLETED"
    assert sorted(written, key=lambda payment: payment.id) == PAYMENTS


def test_one_bad_file_stops_all_partitions_before_they_begin(sqlite_batch, tmp_path):
    save(tmp_path, text(), "a.txt")
    save(tmp_path, text(LINES[:-1]), "b.txt")
    step = Chunk("load", reader=reader_of(Param("path")), writer=lambda items, ctx: None)
    execution = sqlite_batch.job("load", Partitioned(step, one_per_file(tmp_path / "*.txt"))).run()
    assert "b.txt has no trailer" in str(execution.error)
    assert execution.counts.read == 0


def test_what_the_writer_writes_the_reader_checks_and_reads(sqlite_batch, tmp_path):
    options = {"layouts": LAYOUTS, "encoding": "cp037"}
    writer = FixedWidthWriter(
        tmp_path / "out",
        line_end="",
        header=lambda ctx: {"day": date(2026, 1, 2)},
        trailer=lambda totals, ctx: {"count": totals.count, "total": totals.sums["amount"]},
        sums=["amount"],
        **options,
    )
    reader = reader_of(save(tmp_path, replaced("D001", "D0x1")))
    sqlite_batch.job("copy", Chunk("copy", reader=reader, writer=writer, skip=Skip(BadRecord, limit=1))).run()
    assert read_all(reader_of(tmp_path / "out", record_length=13, **options)) == PAYMENTS[1:]


def test_a_skipped_group_is_exported_whole_and_loads_again_with_no_trailer(sqlite_batch, tmp_path):
    path = save(tmp_path, replaced("D002é  ", "D0x2ab "))
    reader = Grouped(reader_of(path), by="name")
    step = Chunk("load", reader=reader, writer=lambda items, ctx: None, skip=Skip(BadRecord, limit=1))
    sqlite_batch.job("load", step).run().export_skips(exported := io.BytesIO())

    path.write_bytes(exported.getvalue().replace(b"D0x2ab ", "D002é  ".encode()))
    assert read_all(reader_of(path)) == PAYMENTS[:2]


@pytest.mark.parametrize(("total", "is_right"), [(0.1 + 1234.2, True), (1234.31, False)])
def test_a_workbook_has_control_totals_too(tmp_path, total, is_right):
    book = openpyxl.Workbook()
    for row in (["id", "amount"], [1, 0.1], [2, 1234.2], ["Total", total]):
        book.active.append(row)
    book.active["B4"].number_format = "#,##0.00"
    book.save(tmp_path / "in.xlsx")
    reader = ExcelReader(tmp_path / "in.xlsx", {"id": int, "amount": Decimal}, control=BY_NAME)
    with nullcontext() if is_right else pytest.raises(InputError, match=r"its trailer says 1234\.31"):
        assert [item["amount"] for item in read_all(reader)] == [Decimal("0.1"), Decimal("1234.2")]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Control(count=FromTrailer("count")), "as in trailer='T'"),
        (lambda: Control(), "nothing to check"),
        (lambda: reader_of("in", control=Control(trailer="Z")), "layouts needs an entry"),
        (lambda: reader_of("in", control=Control(trailer="T", count=FromTrailer("n"))), "needs a column of that name"),
        (lambda: reader_of("in", control=None, footer=1), "leave footer out"),
        (lambda: reader_of("in", control=None, row=Payment), "Name it in control"),
        (lambda: reader_of("in", record_length=12), "a column ends at position 13"),
        (lambda: JsonLinesReader("in", control=Control(trailer="T")), "no header or trailer"),
        (lambda: ParquetReader("in", control=Control(count=1)), "takes no control="),
        (lambda: transfers("in", Control(sums={"Amt": 1})), "the fields are id, amount"),
        (lambda: transfers("in", Control(header="Head", count=FromHeader(2))), "needs a path within <Head>"),
    ],
)
def test_a_control_that_cannot_work_is_refused(make, message):
    with pytest.raises(DefinitionError, match=message):
        make()
