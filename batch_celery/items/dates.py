"""Dates and times as people write them. Day against month is never guessed, and neither is the century."""

from __future__ import annotations

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time
from functools import lru_cache

from batch_celery.items.numbers import AmbiguousValue

_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: number for number, name in enumerate(_NAMES.split(), 1) for size in (3, 4, 9)}
_TIME = (
    r"(?P<hour>\d\d?):(?P<rest>\d\d(?::\d\d(?:[.,]\d{1,6}0*)?)?)"
    r"\s?(?:(?P<half>[ap])\.?m\.?)?\s?(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?"
)
_TIME_ALONE = re.compile(_TIME, re.IGNORECASE)
_DATE_AND_TIME = re.compile(rf"(?P<date>.{{6,40}}?)(?:T|,?\s+)(?P<time>{_TIME})", re.IGNORECASE)
_THREE_PARTS = re.compile(
    r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?([-/., ]{1,2})(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?([-/., ]{1,2})(\d{1,4})",
    re.IGNORECASE | re.ASCII,
)


def is_complete(date_format: str) -> bool:
    """Whether the format gives a whole date; `strptime` would fill in what is missing from 1900-01-01."""
    probe = datetime(2013, 11, 22, tzinfo=UTC)
    try:
        return datetime.strptime(probe.strftime(date_format), date_format).date() == probe.date()
    except (ValueError, re.error):
        return False


def admits_iso(date_format: str | None) -> bool:
    """Whether 2024-01-02 still means January 2 beside this format."""
    return date_format is None or not date_format.startswith("%Y-%d")


def orders(text: str) -> dict[str, date]:
    """The date under each format that fits, if the text is like 31/01/2024 or 01/31/2024."""
    text = text.strip()
    if text[:4].isdigit():  # The year comes first, as in most files. Returning early is faster.
        return {}
    readings = _readings(match["date"] if (match := _DATE_AND_TIME.fullmatch(text)) else text[:60])
    return {spelling: day for spelling, day in readings.items() if re.fullmatch(r"%[dm]\W+%[dm]\W+%Y", spelling)}


def parse_date(text: str, date_format: str | None, shown: tuple[str, ...] = ()) -> date:
    moment = parse_datetime(text, date_format, shown)
    if moment.timetz() != time():
        raise ValueError(f"{text!r} has a time of day or a time zone, which a date would lose")
    return moment.date()


def parse_datetime(text: str, date_format: str | None, shown: tuple[str, ...] = ()) -> datetime:
    """`date_format` is what the user stated. `shown` has the formats that other dates of the column prove."""
    text = text.strip()
    if date_format is not None and re.search("%[HIc]", date_format):
        with suppress(ValueError):
            return datetime.strptime(text, date_format)
    if match := _DATE_AND_TIME.fullmatch(text):
        return datetime.combine(_day(match["date"], date_format, shown), parse_time(match["time"]))
    return datetime.combine(_day(text[:60], date_format, shown), time())


def parse_time(text: str) -> time:
    if match := _TIME_ALONE.fullmatch(text.strip()):
        hour, half, zone = int(match["hour"]), match["half"], match["zone"] or ""
        if not half or 1 <= hour <= 12:
            hour = hour % 12 + 12 * (half in "pP") if half else hour
            with suppress(ValueError):
                return time.fromisoformat(f"{hour:02}:{match['rest']}{'Z' if zone.isalpha() else zone}")
    raise ValueError(f"{text[:60]!r} is not a time of day such as 17:30 or 17:30:00.123456")


@lru_cache(4096)
def _day(text: str, date_format: str | None, shown: tuple[str, ...]) -> date:
    if date_format is not None:
        with suppress(ValueError):
            return datetime.strptime(text, date_format).date()
        if admits_iso(date_format) and re.fullmatch(r"\d{4}-\d\d-\d\d", text):
            with suppress(ValueError):
                return date.fromisoformat(text)
        raise ValueError(f"{text!r} is not a date with date_format={date_format!r}")
    if re.fullmatch(r"(19|20)\d{6}", text):
        with suppress(ValueError):
            return date.fromisoformat(text)
    readings = _readings(text)
    if not readings:
        raise ValueError(f"{text!r} is not a date. If it is one in another spelling, set date_format")
    for spelling in shown:
        if spelling in readings:
            return readings[spelling]
        if (swapped := spelling.translate(str.maketrans("dm", "md"))) in readings:
            raise AmbiguousValue(
                f"{text!r} needs date_format={swapped!r}, but the first rows need date_format={spelling!r}. Set the "
                "one that is right, and mend the values that do not fit it"
            )
    if len(set(readings.values())) > 1 or any("%y" in spelling for spelling in readings):
        choices = ", or ".join(f"date_format={spelling!r} for {day}" for spelling, day in readings.items())
        raise AmbiguousValue(f"{text!r} is ambiguous. Set {choices}")
    return next(iter(readings.values()))


def _readings(text: str) -> dict[str, date]:
    """The date under each format that fits. Month names are English, whatever the process's locale."""
    readings: dict[str, date] = {}
    if match := _THREE_PARTS.fullmatch(text):
        parts = match[1], match[3], match[5]
        for order in ("dmy", "mdy", "ymd"):
            day, month, year = (parts[order.index(letter)] for letter in "dmy")
            if len(day) > 2 or len(year) not in (2, 4):
                continue
            codes = {"d": "%d", "m": "%m" if month.isdigit() else "%b" if len(month) == 3 else "%B"}
            codes["y"] = "%Y" if len(year) == 4 else "%y"
            spelling = codes[order[0]] + match[2] + codes[order[1]] + match[4] + codes[order[2]]
            with suppress(ValueError):
                full_year = int(year) if len(year) == 4 else datetime.strptime(year, "%y").year
                readings[spelling] = date(full_year, _MONTHS.get(month.lower()) or int(month), int(day))
    return readings
