"""What a number cell means under its number format: a date, a time, a percentage, a code or a plain number."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache, partial

from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import WINDOWS_EPOCH

from batch_celery.items.files.excel.lines import Cell, Flawed, Formatted, Number

_DIGITS = 15
"""Excel keeps and shows this many significant digits."""
_NOISE = 1e-9
_DAY = 86_400_000
_BRACKETS = re.compile(r"\[[^\]]*\]")
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')
_TOKEN = re.compile(f"{_LITERAL.pattern}|{_BRACKETS.pattern}|.")


@lru_cache(1024)
def cell_maker(number_format: str, epoch: datetime) -> Callable[[float], Cell]:
    """The function that turns a stored number into a cell."""
    signs = _BRACKETS.sub("", _LITERAL.sub("", number_format)).split(";")[0].lower()
    if is_timedelta_format(number_format):
        return partial(_duration, has_fraction=".0" in signs)
    # Programs write units without quotes, as in 0.00 USD, and openpyxl takes their letters for parts of a date.
    if is_date_format(number_format) and not re.search("[0#]", re.sub(r"s[.,]0+", "", signs)):
        has_time = bool(re.search("[hs]", signs))
        has_date = not has_time or bool(re.search("[dy]", signs))
        return partial(_moment, epoch=epoch, has_date=has_date, has_time=has_time, has_fraction="s.0" in signs)
    if re.search("e[-+]", signs):
        return _scientific
    places = len(match[1]) if (match := re.search(r"\.(0*)", signs)) else 0 if "0" in signs else None
    if "%" in signs:
        return partial(_percentage, places=places or 0)
    if masks := _masks(number_format):
        return partial(_code, masks=masks)
    return partial(_number, places=places)


def _number(value: float, places: int | None) -> Cell:
    """`places` is how many decimal places the format always shows, or None for General."""
    if not math.isfinite(value):
        return Flawed("#NUM!", "error")
    if abs(value) >= 10**_DIGITS:
        return Flawed(_scientific(value), "long")
    text = f"{value:.{_DIGITS}g}" if value else "0"
    if len(text) > _DIGITS - 2:
        text = _without_noise(value, places) or text
    if "e" in text:
        text = f"{Decimal(text):f}"
    if places:
        whole, _, fraction = text.partition(".")
        text = f"{whole}.{fraction:0<{places}}"
    return Number(text)


def _without_noise(value: float, places: int | None) -> str | None:
    """A subtraction leaves noise in fewer than 15 digits: 100.1 - 100 is 0.0999999999999943."""
    rounded = round(value, 4 if places is None else places)
    has_all_digits = len(f"{abs(value):.{_DIGITS - 1}e}".partition("e")[0].rstrip("0")) > _DIGITS - 2
    if has_all_digits and abs(value - rounded) < _NOISE and (rounded or places is not None):
        return f"{rounded:.{_DIGITS}g}" if rounded else "0"
    return None


def _scientific(value: float) -> str:
    return Number(f"{Decimal(f'{value:.{_DIGITS}g}').normalize():E}") if math.isfinite(value) else "#NUM!"


def _percentage(value: float, places: int) -> Cell:
    share = _number(value, places + 2)
    return Formatted(f"{Decimal(share).scaleb(2):f}%", share) if isinstance(share, Number) else share


def _masks(number_format: str) -> list[list[str]]:
    """For a format of codes, such as 00000 or "INV-"0000: the texts around its digits. The shortest mask is first."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        elif token[0] not in "[_*":
            sections[-1].append(token)
    # Excel's formats for postcodes have a section for each length, as in [<=99999]00000;00000-0000.
    masks = [_mask(tokens) for tokens in sections[: None if "[<" in number_format else 1]]
    return sorted(filter(None, masks), key=len) if masks[0] else []


def _mask(tokens: list[str]) -> list[str]:
    """Empty unless the section pads with zeros. After a 0, a # is padded too, as in 0#" "##" "## for a telephone."""
    while (digits := [token for token in tokens if token in ("0", "#")])[:1] == ["#"]:
        first = tokens.index("#")
        if tokens[first + 1 : first + 2] not in (["0"], ["#"]):
            return []
        tokens = tokens[:first] + tokens[first + 1 :]
    if len(digits) < 2 or tokens.count(".") == 1 or "?" in tokens or "," in tokens:
        return []
    mask = [""]
    for token in tokens:
        if token in ("0", "#"):
            mask.append("")
        else:
            mask[-1] += token[1:-1] if token[0] == '"' else token[-1]
    return mask


def _code(value: float, masks: list[list[str]]) -> Cell:
    number = _number(value, None)
    if not isinstance(number, Number) or not number.isdigit():
        return number
    start, *after_each = next((mask for mask in masks if len(mask) > len(number)), masks[-1])
    digits = number.zfill(len(after_each))
    extra = len(digits) - len(after_each)
    return Formatted(start + digits[:extra] + "".join(map(operator.add, digits[extra:], after_each)), number)


def _moment(value: float, epoch: datetime, has_date: bool, has_time: bool, has_fraction: bool) -> Cell:
    flawed = Flawed(f"{value:.{_DIGITS}g}", "date")
    if not 0 <= value < 3_000_000:
        return flawed
    days, rest = divmod(_milliseconds(value, has_fraction), _DAY)
    clock = _clock(rest)
    if not days and (rest or not has_date):
        return clock
    if epoch == WINDOWS_EPOCH and days <= 60:
        if days in (0, 60):  # Excel shows these as 0 January and 29 February 1900.
            return flawed
        days += 1
    try:
        day = (epoch + timedelta(days)).date().isoformat()
    except OverflowError:
        return flawed
    if has_date and has_time:
        return f"{day} {clock}"
    if has_date and not rest:
        return day
    # The format hides a part. Text keeps it, and a field of the type that the format shows gets what is shown.
    return Formatted(f"{day} {clock}", day if has_date else clock)


def _duration(value: float, has_fraction: bool) -> Cell:
    if not math.isfinite(value):
        return Flawed("#NUM!", "error")
    return "-" * (value < 0) + _clock(_milliseconds(abs(value), has_fraction))


def _milliseconds(days: float, has_fraction: bool) -> int:
    return round(days * _DAY) if has_fraction else round(days * _DAY / 1000) * 1000


def _clock(milliseconds: int) -> str:
    seconds, fraction = divmod(milliseconds, 1000)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}" + f".{fraction:03}" * bool(fraction)
