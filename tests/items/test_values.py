"""Text becomes the value that it means, or an error."""

import random
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pytest

from batch_celery.items.numbers import DecimalMark
from batch_celery.items.values import AmbiguousValue, Formats, column_parser, parser

COMMA, POINT, DAY_FIRST = Formats(decimal=","), Formats(decimal="."), Formats(date_format="%d/%m/%Y")
PLAIN = Formats()


@pytest.mark.parametrize(
    ("text", "formats", "value"),
    [
        (" +12 ", PLAIN, 12),
        ("12.0", PLAIN, 12),
        ("1.200E+03", PLAIN, 1200),
        ("1,234,567", PLAIN, 1234567),
        ("1,234", POINT, 1234),
        ("1.234", COMMA, 1234),
        ("1.234", PLAIN, 1.234),
        ("1e-3", PLAIN, 0.001),
        ("1,234", COMMA, Decimal("1.234")),
        ("\u22121\xa0234,50", COMMA, Decimal("-1234.50")),
        ("12,34,567.8", PLAIN, Decimal("1234567.8")),
        ("FALSE", PLAIN, False),
        ("01/02/2024", DAY_FIRST, date(2024, 2, 1)),
        ("2024-01-02", DAY_FIRST, date(2024, 1, 2)),
        ("2024-01-02", Formats(date_format="%Y-%d-%m"), date(2024, 2, 1)),
        ("2024/1/2", PLAIN, date(2024, 1, 2)),
        ("05.05.2024", PLAIN, date(2024, 5, 5)),
        ("Jan 2nd, 2024", PLAIN, date(2024, 1, 2)),
        ("2024-01-02 00:00:00", PLAIN, date(2024, 1, 2)),
        ("01/02/2024 12:05 AM", DAY_FIRST, datetime(2024, 2, 1, 0, 5)),
        ("2024-01-02T03:04:05.1230000Z", PLAIN, datetime(2024, 1, 2, 3, 4, 5, 123000, UTC)),
        ("5:30 pm", PLAIN, time(17, 30)),
        ("0" * 31 + "A", PLAIN, UUID(int=10)),
    ],
)
def test_a_value_with_one_meaning_is_read(text, formats, value):
    assert repr(parser(type(value), formats)(text)) == repr(value)


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        (int, ["", "1_0", "1.5", "1.23457E+11", "\uff11", "0x10", "1 2", "9" * 5000, "1\n2"]),
        (float, ["nan", "inf", "1e999", "1e-999", "1_0.5", "$5", "5%", "(5)", ".", "1,23,4"]),
        (Decimal, ["NaN", "Infinity", "1_0", "1e99999999", "1\n2"]),
        (bool, ["2", "maybe"]),
        (date, ["2024-02-30", "45000", "2024-W01-1", "2024-01-02 10:00", "13/13/2024"]),
        (datetime, ["2024-01-02+05:00", "2024-01-02 25:00", "2024-01-02 10:00:00.1234567"]),
        (time, ["12", "12.30", "13:00 pm"]),
        (UUID, ["1234", "1_" + "0" * 30]),
    ],
)
def test_a_bad_value_is_an_error_alone_and_in_a_column(kind, texts):
    for text in texts:
        for parse, given in ((parser(kind), text), (column_parser(kind, PLAIN), [text])):
            with pytest.raises(ValueError, match=r"is not|out of range|would lose") as caught:
                parse(given)
            assert not isinstance(caught.value, AmbiguousValue)


@pytest.mark.parametrize(
    ("kind", "text", "option"),
    [
        (date, "01/02/2024", "date_format='%m/%d/%Y' for 2024-01-02"),
        (date, "01.02.2024", "date_format='%d.%m.%Y' for 2024-02-01"),
        (date, "31/12/45", "date_format='%d/%m/%y' for 2045-12-31"),
        (datetime, "1/2/2024 10:00", "date_format"),
        (Decimal, "1,234", "decimal='.' to read it as 1234"),
        (float, "1,5", "decimal=','"),
        (int, "1.000", "decimal=',' for 1000"),
    ],
)
def test_an_ambiguous_value_names_its_option(kind, text, option):
    with pytest.raises(AmbiguousValue, match=option):
        parser(kind)(text)


@pytest.mark.parametrize("kind", [int, float, Decimal])
@pytest.mark.parametrize(
    "formats", [PLAIN, COMMA, POINT, Formats(usual_mark=DecimalMark(None)), Formats(has_thousandths=False)]
)
def test_the_shortcuts_for_clean_numbers_agree_with_the_careful_reading(kind, formats):
    def outcome(parse, text):
        try:
            return repr(parse(text))
        except ValueError as error:
            return type(error)

    chance, one, many = random.Random(1), parser(kind, formats), column_parser(kind, formats)
    for _ in range(1000):
        text = "".join(chance.choices("0011559.,-_e", k=chance.randint(1, 6)))
        careful = outcome(one, f" {text}")  # No shortcut takes a leading space.
        assert outcome(one, text) == outcome(lambda text: many([text])[0], text) == careful
