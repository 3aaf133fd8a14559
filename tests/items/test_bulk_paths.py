"""Work that is done a whole column at a time gives what the same work gives one value at a time."""

import csv
import decimal
import gc
import io
import random
from dataclasses import InitVar, dataclass, field
from datetime import date
from decimal import Decimal

import pytest

from batch_celery.items import CsvReader, JsonLinesReader
from batch_celery.items.files.csv import syntax
from tests.items.file_support import read_all, save

CELLS = ["a", "é", "", " ", "1.5", "a,b", "a;b", "a\nb", "a\r\nb", "a\rb", "\\", "\t", "\x85", "\u2028"]
FLAWS = ['a"b', 'a"b"', '"a"b', '"a""b"', '""""', ' "a"', '"a" ', "a,b,c", "\n", "\n\n"]


def outcome(reader):
    try:
        return read_all(reader)
    except Exception as error:
        return repr(error)


def test_csv_is_split_as_the_csv_module_splits_it(tmp_path, monkeypatch):
    chance, readers = random.Random(1), []
    for number in range(250):
        width, delimiter = chance.randint(1, 4), chance.choice(",;\t")
        always_quoted = [chance.random() < 0.4 for _ in range(width)]
        text = delimiter.join("wxyz"[:width])
        for _ in range(chance.randint(1, 5)):
            cells = chance.choices(CELLS[: chance.choice([2, 5, None])], k=width)
            for index, cell in enumerate(cells):
                if chance.random() < 0.03:
                    cells[index] = chance.choice(FLAWS)
                elif always_quoted[index] or set(cell) & {delimiter, "\r", "\n"}:
                    cells[index] = f'"{cell}"'
            text += chance.choice(["\n", "\n", "\r\n", "\r"]) + delimiter.join(cells)
        path = save(tmp_path, text + chance.choice(["", "\n", "\r\n"]), f"{number}.csv")
        readers.append(CsvReader(path, delimiter=delimiter, header_line=1, footer=0, skip_spaces=False))
    found = list(map(outcome, readers))
    assert sum(isinstance(each, list) for each in found) > 190

    monkeypatch.setattr(syntax, "split_columns", lambda *arguments: None)
    assert found == list(map(outcome, readers))


def test_decimals_keep_every_digit_whatever_the_context(tmp_path):
    texts = ["1.50", "-0.00", "007.10", "9" * 99 + "." + "1" * 200, "0." + "0" * 500 + "1"]
    path = save(tmp_path, "amount\n" + "\n".join(texts))
    with decimal.localcontext(prec=2):
        rows = read_all(CsvReader(path, {"amount": Decimal}, decimal="."))
    assert [row["amount"].as_tuple() for row in rows] == [Decimal(text).as_tuple() for text in texts]


@pytest.mark.parametrize("odd", ["1_0", "١٢٣", "1\n0", "nan"])
def test_one_odd_number_among_others_of_its_length_is_refused(tmp_path, odd):
    text = io.StringIO()
    csv.writer(text).writerows([["n"], ["100"], [odd], ["200"]])
    first, bad, last = read_all(CsvReader(save(tmp_path, text.getvalue()), {"n": int}, footer=0))
    assert (first, last) == ({"n": 100}, {"n": 200})
    assert "is not a number" in bad


@dataclass
class Plain:
    a: int
    b: int = 7
    c: int = 8


@dataclass
class ByKeyword:
    a: int = field(kw_only=True)
    b: int = 7
    c: int = 8


@dataclass
class WithInitVar:
    a: int
    extra: InitVar[int] = 0
    b: int = 7
    c: int = 8


@pytest.mark.parametrize("row", [Plain, ByKeyword, WithInitVar])
@pytest.mark.parametrize("names", ["abc", "cba", "ab", "ac"])
def test_each_value_reaches_the_field_of_its_name(tmp_path, row, names):
    values = dict(zip(names, [1, 2, 3], strict=False))
    path = save(tmp_path, ",".join(values) + "\n" + ",".join(map(str, values.values())))
    assert read_all(CsvReader(path, row)) == [row(**values)]


def test_a_constructor_that_raises_loses_no_other_record(tmp_path):
    @dataclass
    class Picky:
        a: int

        def __setattr__(self, name, value):
            if value == 2:
                raise ValueError("not two")
            super().__setattr__(name, value)

    first, bad, last = read_all(CsvReader(save(tmp_path, "a\n1\n2\n4\n"), Picky))
    assert (first.a, bad.endswith("line 3: not two."), last.a) == (1, True, 4)


@pytest.mark.parametrize("switch", [gc.enable, gc.disable])
def test_the_garbage_collector_is_left_as_it_was(tmp_path, switch):
    switch()
    try:
        assert read_all(CsvReader(save(tmp_path, "a\n1\n"), {"a": int})) == [{"a": 1}]
        assert gc.isenabled() == (switch is gc.enable)
    finally:
        gc.enable()


def test_json_lines_are_typed_together_as_they_are_one_at_a_time(tmp_path):
    values = ["1", "0", "2.0", "0.10000000000000000001", "1e400", "true", "null", "[1.5]", '{"a": 1}', "9" * 30]
    values += [f'"{text}"' for text in ("", " ", "7", " 7", "1.50", "1,5", "1.000", "2026-01-31", "31 Jan 2026", "é")]
    kinds = [str, int, float, Decimal, bool, date, str | None, int | None, Decimal | None, list[float], len]
    chance = random.Random(2)
    for _ in range(300):
        row, usual = {"a": chance.choice(kinds), "b": Decimal}, chance.choice(values)
        lines = [f'{{"a": {usual if chance.random() < 0.8 else chance.choice(values)}, "b": 1.10}}' for _ in range(3)]
        reader = JsonLinesReader(save(tmp_path, "\n".join(lines), "in.jsonl"), row)
        together = repr(outcome(reader))
        save(tmp_path, "\n".join([*lines, "[]"]), "in.jsonl")  # A bad line has its whole block typed one at a time.
        apart = outcome(reader)
        assert together == repr(apart[:-1] if isinstance(apart, list) else apart)
