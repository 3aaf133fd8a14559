"""JSON in which dates, decimals, UUIDs and paths keep their type."""

import json
import math
from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

from pydantic import SecretBytes, SecretStr

from batch_celery.errors import NotStorable
from batch_celery.model.stored import Format

_TAG = "$type"
_MICROSECOND = timedelta(microseconds=1)
_MOST_ZEROS = 100

# By stored tag: the type, its encoder and its decoder. datetime must come before date, which is its base class.
_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "timedelta": (timedelta, lambda span: span // _MICROSECOND, lambda count: count * _MICROSECOND),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "path": (PurePath, str, Path),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "secret": (SecretStr, SecretStr.get_secret_value, SecretStr),
    "secret_bytes": (SecretBytes, lambda data: data.get_secret_value().hex(), lambda t: SecretBytes(bytes.fromhex(t))),
}
# The tag "dict" is for a user's dict that has the key "$type" itself.
_DECODERS: dict[str, Callable[[Any], object]] = {tag: decode for tag, (_, _, decode) in _TYPES.items()} | {"dict": dict}
_FORMAT = Format("value")


def dumps(value: object, what: str = "value", limit: int | None = None) -> str:
    """Encode `value`, which errors call `what`. The text is ASCII, so any database stores it."""
    try:
        plain = to_plain(value, what)
    except RecursionError:
        raise NotStorable(f"{what} contains itself or is nested too deeply. Store a flatter value.") from None
    text = _encode(plain)
    if limit is not None and len(text) > limit:
        raise NotStorable(
            f"{what} takes {len(text):,} bytes as JSON, and the limit is {limit:,}{_largest_key(plain)}. "
            "Keep bulky data in a table or file, and store only its name."
        )
    return text


def loads(text: str) -> Any:
    """Raises SchemaMismatch for a type that only a later release knows."""
    return _decode(text)


def canonical(values: Mapping[str, Any]) -> str:
    """Encode so that equal values give equal text: key order, time zone and trailing zeros make no difference.

    Types make none either, because a command line has only text: 1 is "1", and a date is its ISO form.
    """
    return json.dumps(to_plain(_normal(values), "params"), sort_keys=True)


def to_plain(value: object, what: str) -> Any:
    """Return `value` in JSON's own types, with the others tagged."""
    if isinstance(value, Enum):
        return to_plain(value.value, what)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list | tuple):
        return [to_plain(item, f"{what}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, Mapping):
        for key in value:
            if not isinstance(key, str):
                raise NotStorable(f"{what} has the key {key!r:.80}, but JSON keys are text. Use str(key).")
        plain = {key: to_plain(item, f"{what}[{key!r}]") for key, item in value.items()}
        return {_TAG: "dict", "value": list(plain.items())} if _TAG in plain else plain
    for tag, (kind, encode, _) in _TYPES.items():
        if isinstance(value, kind):
            return {_TAG: tag, "value": encode(value)}
    raise NotStorable(
        f"{what} is not JSON: {value!r:.80} ({type(value).__name__}). Use text, finite numbers, booleans, None, "
        "lists, dicts, dates, times, decimals, UUIDs, paths or bytes."
    )


def _revive(plain: dict[str, Any]) -> Any:
    if _TAG not in plain:
        return plain
    return _FORMAT.choose(plain[_TAG], _DECODERS)(plain["value"])


_encode = json.JSONEncoder(separators=(",", ":")).encode
_decode = json.JSONDecoder(object_hook=_revive).decode


def _normal(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _normal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normal(item) for item in value]
    if isinstance(value, Enum):
        return _normal(value.value)
    if isinstance(value, SecretStr | SecretBytes):
        return _normal(value.get_secret_value())
    if isinstance(value, bool) or value in ("True", "False"):
        return str(value).lower()
    if isinstance(value, datetime) and value.utcoffset() is not None:
        value = value.astimezone(UTC)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, float | Decimal):
        return _shortest(Decimal(str(value)))
    return str(value) if isinstance(value, int | UUID | PurePath) else value


def _shortest(number: Decimal) -> str:
    if not number.is_finite():
        return str(number)
    # Decimal.normalize would round to the context's precision.
    sign, digits, exponent = number.as_tuple()
    kept = "".join(map(str, digits)).rstrip("0")
    number = Decimal(f"{'-' * sign}{kept}E{int(exponent) + len(digits) - len(kept)}" if kept else 0)
    return f"{number:f}" if abs(number.adjusted()) < _MOST_ZEROS else str(number)


def _largest_key(plain: object) -> str:
    if not isinstance(plain, dict):
        return ""
    return f"; its largest key is {max(plain, key=lambda key: len(_encode(plain[key])))!r:.80}"
