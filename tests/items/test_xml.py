"""XML records: where their fields are, and which files are refused."""

import gzip
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import NotRequired

import pydantic
import pytest

from batch_celery import Chunk, Partitioned
from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import XmlReader
from tests.items.file_support import count_and_peak, opened, read_all, read_records, save

ID = {"id": int}
ORDERS = """<?xml version="1.0"?>
<o:orders xmlns:o="urn:orders" xmlns="urn:plain" xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance">
  <o:order ID="1">
    <Total currency="EUR">12.50</Total><placed-on>2024-01-31</placed-on>
    <tag>a &amp; b</tag><!-- </o:order> --><tag><![CDATA[</o:order>]]></tag>
    <lines><line sku="007"><count>2</count></line><line sku="a>b"><count> 3 </count></line></lines>
  </o:order>
  <o:order ID="2"><Total currency="USD">7</Total><placed-on xsi:nil="true"/></o:order>
</o:orders>"""


@pytest.fixture
def read(tmp_path):
    def read(text, record="r", row=ID, **options):
        return read_all(XmlReader(save(tmp_path, text, "in.xml"), record, row, **options))

    return read


@dataclass
class Line:
    sku: str
    quantity: int


@dataclass
class Order:
    id: int
    total: Decimal
    currency: str
    placed_on: date | None
    tags: list[str]
    lines: list[Line] = field(default_factory=list)


def test_fields_are_elements_attributes_paths_and_lists(read):
    paths = {"currency": "Total/@currency", "tags": "tag", "lines": "lines/line", "lines.quantity": "count"}
    assert read(ORDERS, "order", Order, paths=paths) == [
        Order(1, Decimal("12.50"), "EUR", date(2024, 1, 31), ["a & b", "</o:order>"], [Line("007", 2), Line("a>b", 3)]),
        Order(2, Decimal(7), "USD", None, [], []),
    ]


def test_a_key_or_an_alias_may_be_the_path(read):
    class Money(pydantic.BaseModel):
        amount: Decimal = pydantic.Field(alias=".")
        currency: str

    class Model(pydantic.BaseModel):
        total: Money
        counts: list[int] = pydantic.Field(alias="lines/line/count")

    first = read(ORDERS, "order", Model)[0]
    assert (first.total.amount, first.total.currency, first.counts) == (Decimal("12.50"), "EUR", [2, 3])
    assert read(ORDERS, "orders/order", {"@ID": int, "lines/line/@sku": list[str]}) == [
        {"@ID": 1, "lines/line/@sku": ["007", "a>b"]},
        {"@ID": 2, "lines/line/@sku": []},
    ]


def test_namespaces_are_needed_only_to_tell_names_apart(read):
    text = '<all xmlns:a="urn:a" xmlns:b="urn:b"><a:r><a:id>1</a:id><b:id>2</b:id></a:r><b:r id="3"/></all>'
    with pytest.raises(InputError, match=r"several places: '\{\}all/\{urn:a\}r', '\{\}all/\{urn:b\}r'"):
        read(text)
    with pytest.raises(InputError, match=r"which is 'id': '\{urn:a\}id', '\{urn:b\}id'"):
        read(text, "{urn:a}r")
    assert read(text, "x:r", paths={"id": "y:id"}, namespaces={"x": "urn:a", "y": "urn:b"}) == [{"id": 2}]
    assert read(text, "/{}all/{urn:b}r") == [{"id": 3}]
    with pytest.raises(InputError, match=r"Its namespaces are .*urn:a"):
        read(text, "{urn:c}r")


def test_a_name_that_is_both_an_attribute_and_an_element_needs_a_path(read):
    text = '<all><r id="1"><id>2</id></r></all>'
    with pytest.raises(InputError, match="which is 'id': 'id', '@id'"):
        read(text)
    assert [read(text, paths={"id": path}) for path in ("@id", "./id")] == [[{"id": 1}], [{"id": 2}]]


def test_records_in_several_places_are_read_only_on_request(read):
    text = '<all><old><r id="1"/></old><r id="2"/></all>'
    with pytest.raises(InputError, match=r"'all/old/r', 'all/r'.*'//r'"):
        read(text)
    assert (read(text, "//r"), read(text, "/all/r")) == ([{"id": 1}, {"id": 2}], [{"id": 2}])
    with pytest.raises(InputError, match="several places"):
        read('<all><r id="1"><r id="2"/></r></all>', "//r")
    assert read('<r id="1">a/></r>') == [{"id": 1}]


def test_a_record_name_that_matches_nothing_is_refused(read):
    with pytest.raises(InputError, match=r"no element 'Order'. Did you mean 'order'\? It has 'orders', 'orders/order'"):
        read(ORDERS, "Order")
    with pytest.raises(InputError, match="allow_empty=True"):
        read("<all/>")
    assert read("<all/>", allow_empty=True) == []


def test_a_field_that_no_record_has_is_refused_if_it_may_be_misspelt(read):
    text = '<all><r id="1"><where><city>Oslo</city></where></r></all>'
    with pytest.raises(InputError, match=r"no <r> has 'city'. They have '@id', 'where/city'"):
        read(text, row={"city": str})
    with pytest.raises(InputError, match="no <r> has 'city', and there is no field for 'where/city'"):
        read(text, row=ID | {"city": str | None})
    assert read(text, row=ID | {"city": str | None, "zip": NotRequired[str]}, ignore_extra=True) == [
        {"id": 1, "city": None}
    ]


def test_a_bad_record_has_its_line_and_its_text(tmp_path):
    records = ["<r><id>1</id></r>", "<r>\n<id>x</id></r>", "<r/>", "<r><id>1</id><id>2</id></r>"]
    records += ["<r><id><n>1</n></id></r>", "<r><id>6</id></r>"]
    path = save(tmp_path, "<all>\r\n\r\n" + "\r\n".join(records) + "</all>", "in.xml")
    found = read_records(XmlReader(path, "r", ID))
    assert [(at.line, at.record) for at, _ in found] == list(zip([3, 4, 6, 7, 8, 9], records, strict=True))
    assert [str(item).removeprefix(f"{path}, ") for _, item in found[1:]] == [
        "line 4, record 2: column 'id': 'x' is not a number.",
        "line 6, record 3: the record lacks 'id'.",
        "line 7, record 4: 'id' is there 2 times. Mend the record, or make the field a list.",
        "line 8, record 5: 'id' holds elements, not a value. Give the path of one.",
        "{'id': 6}",
    ]


@pytest.mark.parametrize(
    ("encoding", "declared", "word"),
    [
        ("utf-8-sig", "UTF-8", "Zoë"),
        ("utf-16", "UTF-16", "Zoë"),
        ("utf-16-be", "UTF-16", "Zoë"),
        ("cp1252", "windows-1252", "5 €"),
        ("shift_jis", "Shift_JIS", "東京"),
    ],
)
def test_the_encoding_is_the_one_that_the_file_declares(read, encoding, declared, word):
    text = f'<?xml version="1.0" encoding="{declared}"?><all><r name="{word}"/></all>'
    assert read(text.encode(encoding), row={"name": str}) == [{"name": word}]


def test_a_wrong_encoding_is_named_and_can_be_overridden(read):
    data = '<all>\n<r name="Zoë"/></all>'.encode("cp1252")
    with pytest.raises(InputError, match="line 2: the bytes are not utf-8 text"):
        read(data, row={"name": str})
    assert read(data, row={"name": str}, encoding="cp1252") == [{"name": "Zoë"}]


def test_a_file_that_is_cut_off_anywhere_gives_no_row(tmp_path):
    text = '<all>\n<r id="1"/>\n<r><id><![CDATA[2]]></id></r></all>'
    for length in range(len(text)):
        reader = XmlReader(save(tmp_path, text[:length], "in.xml"), "r", ID, allow_empty=True)
        with pytest.raises(InputError, match="cut off" if length > 4 else "no XML element"), opened(reader):
            pass


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('<all><r id="1"/>\n<r>A & B</r></all>', "line 2: the XML is not well formed at column 7"),
        ('<all><r id="1"/></all>\n<all/>', "line 2: .*junk after document element"),
        ('<?xml version="1.0" encoding="klingon"?><all/>', "unknown encoding 'klingon'"),
        ("id,name\n1,a\n", "line 1: the XML is not well formed"),
        ("%PDF-1.7", "a PDF document"),
        ("<a>" * 200, "nested more than 100 deep"),
        ("<all>\n<r>" + "x" * 300_000, "line 2: the record is longer than the limit of 1,000 bytes"),
    ],
    ids=range(7),
)
def test_a_file_that_is_not_sound_is_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text, max_record_size=1000)


def test_no_entity_is_expanded_and_no_other_file_is_read(read, tmp_path):
    private = save(tmp_path, "private", "private.txt").as_uri()
    definitions = save(tmp_path, '<!ENTITY e "private"><!ATTLIST r note CDATA "private">', "all.dtd").as_uri()
    row = {"note": str | None}
    for subset in ('<!ENTITY e "x">', f'<!ENTITY e SYSTEM "{private}">', f'<!ENTITY % p SYSTEM "{definitions}">%p;'):
        with pytest.raises(InputError, match="DOCTYPE has declarations"):
            read(f"<!DOCTYPE all [{subset}]><all><r><note>&e;</note></r></all>", row=row)
    doctype = f'<!DOCTYPE all SYSTEM "{definitions}">'
    with pytest.raises(InputError, match="&e; is declared outside the file"):
        read(f"{doctype}<all><r><note>&e;</note></r></all>", row=row)
    bad, plain = read(f'{doctype}<all><r note="&e;"/><r/></all>', row=row)
    assert ("entity is declared outside the file" in bad, plain) == (True, {"note": None})
    include = f'<include xmlns="http://www.w3.org/2001/XInclude" href="{private}" parse="text"/>'
    assert read(f"<all><r><note>see{include}</note></r></all>", row=row) == [{"note": "see"}]


@pytest.mark.parametrize(
    ("record", "options"),
    [("", {}), ("@id", {}), ("p:r", {}), ("r", {"paths": {"id": "a/../id"}}), ("r", {"paths": {"di": "id"}})],
)
def test_a_wrong_name_or_path_is_refused_at_once(record, options):
    with pytest.raises(DefinitionError):
        XmlReader("in.xml", record, ID, **options)


@pytest.mark.parametrize("wrap", [lambda step: step, lambda step: Partitioned(step, grid_size=3)])
def test_a_restart_takes_a_mended_file_but_not_changed_records(sqlite_batch, tmp_path, wrap):
    ids = []

    def run(changes):
        records = "".join(f"<r>\n<id>{changes.get(n, n)}</id>\n</r>\n" for n in range(60))
        save(tmp_path, gzip.compress(f'<all made="{len(ids)}">\n{records}</all>'.encode()), "in.xml.gz")
        return job.run()

    reader = XmlReader(tmp_path / "in.xml.gz", "r", ID)
    step = Chunk("load", reader=reader, writer=lambda rows, ctx: ids.extend(row["id"] for row in rows), size=4)
    job = sqlite_batch.job("load", wrap(step))
    assert "line 92, record 31" in str(run({30: "n/a"}).error)
    assert "has changed in lines 14 to 23" in str(run({5: 99}).error)
    assert (run({30: "\n\n30"}).status, sorted(ids)) == ("COMPLETED", list(range(60)))


def test_a_file_that_changes_while_it_is_read_is_refused(tmp_path):
    path = save(tmp_path, "<all>" + '<r id="1"/>' * 5000 + "</all>", "in.xml")
    with opened(XmlReader(path, "r", ID)) as running:
        running.read_into(items := [], 10)
        path.write_text(path.read_text().replace("1", "22"))
        with pytest.raises(InputError, match="has changed"):
            running.read_into(items, 5000)
    assert {item["id"] for item in items} == {1}


def test_memory_does_not_grow_with_the_file(tmp_path):
    text = "<all>" + f'<r id="1">{"x" * 5000}</r><other>{"y" * 5000}</other>' * 3000 + "</all>"
    count, peak = count_and_peak(XmlReader(save(tmp_path, text, "in.xml"), "r", ID), 100)
    assert count == 3000 and peak < 8_000_000  # The file has 30 MB.


@pytest.mark.parametrize("record", ["Order", "{urn:v1}order"])
def test_allow_empty_does_not_hide_a_name_that_nearly_matches(read, record):
    with pytest.raises(InputError, match=r"It has .*'orders/order'.*Mend record\.$"):
        read('<orders xmlns="urn:v2"><order id="1"/></orders>', record, allow_empty=True)


def test_an_optional_value_is_not_lost_to_a_second_spelling(read):
    text, row = "<a><r><Note>a</Note></r><r><note>b</note></r></a>", {"note": str | None}
    with pytest.raises(InputError, match="which is 'note': 'note', 'Note'"):
        read(text, row=row)
    assert read(text, row=row, ignore_extra=True) == [{"note": None}, {"note": "b"}]
