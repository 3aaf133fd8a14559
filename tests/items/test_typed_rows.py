"""Rows typed by a dataclass, a model or a mapping, from each kind of file."""

import enum
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, NotRequired

import pydantic
import pytest

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items import CsvReader, FixedWidthReader, JsonLinesReader
from tests.items.file_support import read_all, save


class Kind(enum.Enum):
    CARD = "card"


@dataclass
class Payment:
    id: int
    kind: Kind
    amount: Annotated[Decimal, pydantic.Field(decimal_places=2)]
    day: date | None
    fee: int = 7
    tags: list[str] = field(default_factory=list)

    def __post_init__(self):
        if self.id < 0:
            raise ValueError("an id is never negative")
        self.share = 1 / self.id


def test_a_dataclass_gets_its_types_and_defaults_and_may_refuse_a_row(tmp_path):
    rows = ["1,card,1.50,2024-01-02,3", "2,card,2.00, ,", "3,cash,1,,", "4,card,1.505,,", ",card,1,,", "-6,card,1,,"]
    path = save(tmp_path, "id,kind,amount,day,fee\n" + "\n".join(rows))
    first, second, *bad = read_all(CsvReader(path, Payment))
    assert first == Payment(1, Kind.CARD, Decimal("1.50"), date(2024, 1, 2), 3)
    assert second == Payment(2, Kind.CARD, Decimal(2), None, 7)
    assert [message.removeprefix(f"{path}, ") for message in bad] == [
        "line 4: column 'kind': Input should be 'card': cash.",
        "line 5: column 'amount': Decimal input should have no more than 2 decimal places: 1.505.",
        "line 6: column 'id': a value is needed, but it is empty.",
        "line 7: an id is never negative.",
    ]


def test_a_bug_in_the_row_type_stops_the_step_and_keeps_its_cause(tmp_path):
    with pytest.raises(InputError, match="line 2: ZeroDivisionError") as caught:
        read_all(CsvReader(save(tmp_path, "id,kind,amount,day\n0,card,1,\n"), Payment))
    assert isinstance(caught.value.__cause__.__cause__, ZeroDivisionError)


def test_a_misspelt_optional_column_is_not_dropped_in_silence(tmp_path):
    path = save(tmp_path, "id,kind,amount,day,fees\n1,card,1,,3\n")
    with pytest.raises(InputError, match=r"line 1: there is no place for 'fees'.*ignore_extra=True"):
        read_all(CsvReader(path, Payment))
    assert read_all(CsvReader(path, Payment, ignore_extra=True))[0].fee == 7


def test_a_model_keeps_its_aliases_validators_and_limits(tmp_path):
    class Order(pydantic.BaseModel):
        id: int = pydantic.Field(alias="Order no", gt=0)
        price: Decimal
        day: date

        @pydantic.field_validator("price", mode="before")
        @classmethod
        def without_sign(cls, text):
            return text.removeprefix("$")

    path = save(tmp_path, "order no,price,day\n1,$2.50,31.01.2024\n0,$1,2024-01-01\n2,$1,86400\n")
    order, too_small, not_a_date = read_all(CsvReader(path, Order))
    assert (order.id, order.price, order.day) == (1, Decimal("2.50"), date(2024, 1, 31))
    assert "line 3: column 'Order no': Input should be greater than 0" in too_small
    assert "line 4: column 'day': '86400' is not a date" in not_a_date


def test_a_mapping_takes_types_functions_and_columns_that_may_be_absent(tmp_path):
    row = {
        "n": int | None,
        "text": str,
        "note": str | None,
        "tags": lambda text: text.split("+"),
        "x": NotRequired[int],
    }
    assert read_all(CsvReader(save(tmp_path, "n,text,note,tags\n,,,a+b\n1,t,u,\n"), row)) == [
        {"n": None, "text": "", "note": None, "tags": ["a", "b"]},
        {"n": 1, "text": "t", "note": "u", "tags": None},
    ]


def test_column_names_are_only_ever_text(tmp_path):
    names = ["a'}; 1/0 #", "{v0}", "lambda"]
    assert read_all(CsvReader(save(tmp_path, ",".join(names) + "\nx,x,x\n"))) == [dict.fromkeys(names, "x")]


def test_json_lines_keep_every_digit_and_change_no_type_in_silence(tmp_path):
    start = '{"ID": 1, "kind": "card", "day": "2024-01-02", "tags": ["a"], "amount": '
    ends = ["12345678901234567.89}", '"1.5"}', "true}", "null}"]
    lines = [start + end for end in ends] + [start.replace("1", "1.5", 1) + "1}", '{"id": 1}']
    exact, text, *bad = read_all(JsonLinesReader(save(tmp_path, "\n".join(lines)), Payment))
    assert exact == Payment(1, Kind.CARD, Decimal("12345678901234567.89"), date(2024, 1, 2), 7, ["a"])
    assert text.amount == Decimal("1.5")
    assert [message.partition(", ")[2] for message in bad] == [
        "line 3: column 'amount': true is not of the type Decimal.",
        "line 4: column 'amount': a value is needed, but it is empty.",
        "line 5: column 'ID': 1.5 is not of the type int.",
        "line 6: the object lacks 'kind', 'amount', 'day'.",
    ]


@pytest.mark.parametrize("line", ["null", "[1]", "{", '{"a": NaN}', '{"a": 1e999}', "{} {}", "[" * 99_999], ids=len)
def test_a_line_that_is_not_one_json_object_is_a_bad_record(tmp_path, line):
    first, bad, last = read_all(JsonLinesReader(save(tmp_path, f'\ufeff{{"a": "\u2028"}}\n\n{line}\n{{}}')))
    assert (first, last) == ({"a": "\u2028"}, {})
    assert "in.csv, line 3: " in bad


def test_fixed_width_counts_characters_and_notices_lines_that_do_not_fit(tmp_path):
    path = save(tmp_path, "Zoë  |  12\nAl   |  1\nBobby-|  12\nCy\n")
    options = {"row": {"name": str, "n": int | None}, "columns": {"name": 5, "n": (7, 10)}}
    whole, cut, shifted, empty = read_all(FixedWidthReader(path, **options))
    assert (whole, empty) == ({"name": "Zoë", "n": 12}, {"name": "Cy", "n": None})
    assert "line 2: column 'n': the line ends at position 9" in cut
    assert "line 3: the text goes on past position 10" in shifted
    assert read_all(FixedWidthReader(path, ragged=True, **options))[1] == {"name": "Al", "n": 1}
    with pytest.raises(DefinitionError, match="no place for 'n'"):
        FixedWidthReader(path, options["row"], columns={"name": 5})
