"""The pause that a service asks for before a retry."""

import math
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime

from batch_celery.errors import StepError
from batch_celery.model.results import causes

_LONGEST = 86_400.0


def header_of(error: Exception) -> object:
    """The Retry-After header, where the errors of requests, HTTPX, aiohttp and urllib keep it."""
    for link in causes(error):
        for holder in (getattr(link, "response", None), link):
            headers = getattr(holder, "headers", None)
            for name, value in headers.items() if headers is not None and hasattr(headers, "items") else ():
                if str(name).lower() == "retry-after":
                    return str(value)
    return None


def seconds_until(value: object) -> float:
    """Read seconds, a timedelta, a datetime, or the text of the header. Text that is neither asks for no pause."""
    if isinstance(value, str):
        value = _parse(value)
    if isinstance(value, datetime):
        value = value.astimezone(UTC) - datetime.now(UTC)
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if not isinstance(value, int | float | None):
        raise StepError(
            f"Retry's after= gave {value!r:.80}. It must give seconds, a timedelta, a datetime, the text of a "
            "Retry-After header, or None."
        )
    return 0.0 if value is None or math.isnan(value) else min(max(value, 0.0), _LONGEST)


def _parse(text: str) -> float | datetime | None:
    with suppress(ValueError):
        return float(text)
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return None
