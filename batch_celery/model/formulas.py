"""Recognising text that a spreadsheet would run as a formula."""

import re
from collections.abc import Iterable

_NUMBER = r"(?:[0-9]+(?:[.,][0-9]+|[ '\xa0\u202f][0-9]{3})*[.,]?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?%?"
_SIGNS = r"\-=+@\uff0d\uff1d\uff0b\uff20"
# A sign, alone or before a number, is no formula.
_FORMULA = re.compile(rf"[\t\r]|\s*(?![-+](?:{_NUMBER})? *\Z)[{_SIGNS}]")
_START = re.compile(rf"\0[\s{_SIGNS}]")
_SEPARATORS = ",;\t|"

is_formula = _FORMULA.match


def may_hold_formula(texts: Iterable[str]) -> bool:
    """A quick test of many texts, by their first characters. If it fails, none of them is a formula."""
    return _START.search("\0" + "\0".join(texts)) is not None


def formula_in(record: str, header: str | None) -> str | None:
    """The first formula in a record's raw text. A spreadsheet may split it by another separator than the file's."""
    own = max(_SEPARATORS, key=(header or record).count)
    for separator in _SEPARATORS:
        for quoted, rest in re.findall(rf'(?:"((?:[^"]|"")*+)"?)?([^{separator}\r\n]*)', record):
            cell = f"{quoted}{rest}".lstrip("\t\r")
            # With another separator, `-5,abc` is one cell. That is harmless, because it only begins with a number.
            if is_formula(cell) and (separator == own or is_formula(cell.partition(own)[0].rstrip('"'))):
                return cell
    return None
