"""Paths that lead out of an XML record, to the values of its ancestors."""

from decimal import Decimal

import pytest

from batch_celery import Chunk, Partitioned, Skip
from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import Control, FromHeader, XmlReader
from tests.items.file_support import count_and_peak, read_all, save

CAMT = """<Document xmlns="urn:camt" xmlns:x="urn:x" x:v="2"><Bk>
  <GrpHdr><MsgId>a &amp;
b</MsgId><Count>3</Count></GrpHdr>
  <Stmt xml:lang="de"><Acct><Id><IBAN>DE01</IBAN></Id><Ccy>EUR</Ccy></Acct>
    <Bal><Amt Ccy="EUR">1</Amt></Bal><Bal><Amt Ccy="USD">2</Amt></Bal><Note>old</Note>
    <Ntry><Amt>1.50</Amt><Acct><Id><IBAN>own</IBAN></Id></Acct></Ntry><Other/><Ntry><Amt>2</Amt></Ntry><Info/>
  </Stmt>
  <Stmt><Acct><Id><IBAN>empty</IBAN></Id></Acct></Stmt>
  <Stmt xml:lang="fr"><Acct><Id><IBAN>FR02</IBAN></Id><Ccy>CHF</Ccy></Acct><Ntry><Amt>3</Amt></Ntry></Stmt>
</Bk></Document>"""
FIELDS = {
    "amt": (Decimal, "Amt", [Decimal("1.5"), 2, 3]),
    "iban": (str, "../Acct/Id/IBAN", ["DE01", "DE01", "FR02"]),
    "account": ({"ccy": str}, "../acct", [{"ccy": "EUR"}, {"ccy": "EUR"}, {"ccy": "CHF"}]),
    "balances": (list[int], "../Bal/Amt", [[1, 2], [1, 2], []]),
    "currencies": (list[str], "../Bal/Amt/@Ccy", [["EUR", "USD"], ["EUR", "USD"], []]),
    "note": (str | None, "../Note", ["old", "old", None]),
    "language": (str, "../@xml:lang", ["de", "de", "fr"]),
    "message": (str, "../../GrpHdr/MsgId", ["a &\nb"] * 3),
    "version": (int, "../../../@v", [2] * 3),
    "count": (int, "../../../Bk/GrpHdr/Count", [3] * 3),
}


@pytest.mark.parametrize("names", [["amt", "iban"], ["amt", "message"], list(FIELDS)])
def test_records_get_the_values_of_their_own_ancestors_also_from_an_export(sqlite_batch, tmp_path, names):
    def reader(path):
        row, paths = ({name: FIELDS[name][part] for name in names} for part in (0, 1))
        control = Control(header="GrpHdr", count=FromHeader("Count"))
        return XmlReader(path, "Ntry", row, paths=paths, control=control, ignore_extra=True)

    def refuse(item):
        raise ValueError("refused")

    expected = [{name: FIELDS[name][2][index] for name in names} for index in range(3)]
    path = save(tmp_path, CAMT, "in.xml")
    assert read_all(reader(path)) == expected

    step = Chunk("load", reader=reader(path), processor=refuse, writer=print, skip=Skip(ValueError, limit=9))
    with (tmp_path / "bad.xml").open("wb") as file:
        sqlite_batch.job("load", Partitioned(step, grid_size=2)).run().export_skips(file)
    assert read_all(reader(tmp_path / "bad.xml")) == expected


@pytest.mark.parametrize(
    ("text", "path", "message"),
    [
        ("<a><s><r/>\n<v>1</v></s></a>", "../v", r"line 2: \.\./v comes after a record.* in <s>"),
        ("<a><v>1</v><r/><v>2</v><r/></a>", "../v", "comes after a record"),
        ("<a><s><r/></s><h><v>1</v></h></a>", "../../h/v", "comes after a record"),
        ("<a><r/></a>", "../../v", "leads above the root"),
        ("<a><r><v>1</v></r></a>", "../r/v", "leads back to the records"),
        ("<a><r/><s><r/></s></a>", "../v", "different depths"),
        ("<a><w>1</w><r><x/></r></a>", "../v", r"has '\.\./v'"),
        ("<a>" + "<v>1</v>" * 9000 + "<r/></a>", "../v", "more than 65,536 bytes"),
        ('<!DOCTYPE a SYSTEM "a.dtd"><a v="1&e;"><r/></a>', "../@v", "&e; is declared outside"),
    ],
    ids=range(9),
)
def test_a_value_that_is_out_of_reach_refuses_the_file(tmp_path, text, path, message):
    with pytest.raises(InputError, match=message):
        read_all(XmlReader(save(tmp_path, text, "in.xml"), "//r", {"v": int | None}, paths={"v": path}))


@pytest.mark.parametrize("paths", [{"v": ".."}, {"v": "../"}, {"v": "../."}, {"v.w": "../w"}])
def test_a_path_to_no_value_or_out_of_a_nested_row_is_refused_at_once(paths):
    with pytest.raises(DefinitionError):
        XmlReader("in.xml", "r", {"v": {"w": int}}, paths=paths)


def test_a_restart_takes_a_mended_ancestor_unless_its_records_are_committed(sqlite_batch, tmp_path):
    def run(first, second):
        save(tmp_path, f'<a><s n="{first}"><r/><r/></s><s n="{second}"><r/></s></a>', "in.xml")
        return job.run()

    items, reader = [], XmlReader(tmp_path / "in.xml", "r", {"n": int}, paths={"n": "../@n"})
    job = sqlite_batch.job("load", Chunk("load", reader=reader, writer=lambda rows, ctx: items.extend(rows), size=1))
    assert "'?' is not a number" in str(run(1, "?").error)
    assert "has changed" in str(run(7, 2).error)
    assert (run(1, 2).status, items) == ("COMPLETED", [{"n": 1}, {"n": 1}, {"n": 2}])


def test_memory_does_not_grow_with_the_ancestors(tmp_path):
    value = f"<v>{'x' * 10_000}</v>"
    path = save(tmp_path, f"<a><other>{value * 1000}</other>{f'<s>{value}<r/></s>' * 1000}</a>", "in.xml")
    count, peak = count_and_peak(XmlReader(path, "r", {"v": str}, paths={"v": "../v"}), 20)
    assert count == 1000 and peak < 8_000_000  # The file has 20 MB.
