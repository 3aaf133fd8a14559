"""Making text from outside safe to store and show."""

import csv
import difflib
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import SecretBytes, SecretStr

HIDDEN = "***"

# How the name of a secret ends. So `token_count` and `password_file` are harmless, and so is a cursor's token.
_NAME = (
    r"(?i:(?:passw(?:or)?ds?|pwd|passphrase|secrets?|credentials?|authorization"
    r"|(?<!page)(?<!page_)(?<!next)(?<!next_)token|(?:api|secret|private|access|signing|encryption)[_-]?keys?)\d?)"
)
_SECRET_NAME = re.compile(rf"{_NAME}\Z")
_QUOTED_VALUES = re.compile(rf"""({_NAME}(?:['"]\s?:|\s?=)\s?b?(['"]))(?:\\.|(?!\2)[^\\\n])+""")
_BARE_VALUES = re.compile(
    rf"""({_NAME}=)(?!=|b?['"]|(?:True|False|None|true|false|null)\b|Secret(?:Str|Bytes)\()[^&\s'"]+"""
    rf"""|({_NAME}['"]\s?:\s?)\d+|((?i:authorization: (?:basic|bearer) ))[^\s'"]+"""
    rf"""|({_NAME}>)[^<>\s][^<>]*(?=</)"""
)
# Digits before a path or a query are a port. A password may hold a slash or an @ that was not escaped, so it is taken
# to reach the last @ before the URL's query or the next value.
_URL_PASSWORDS = re.compile(
    r"""(://[^/\s:@\[?]{0,256}:)(?!\d{1,5}(?:[/?]|['"]?,))(?:(?!\?[\w.%-]+=|://|['"],)\S){1,512}(?=@)"""
)
# The path of a database or a broker holds no @. So there, digits and a slash begin a password if an @ follows.
_SERVER_PASSWORDS = re.compile(
    r"((?:postgres|postgresql|mysql|mariadb|mssql|oracle|mongodb|rediss?|sentinel|amqps?)(?:\+\w{1,30})?"
    r"""://[^/\s:@\[?]{0,256}:)\d{1,5}/(?:(?!\?[\w.%-]+=|://)[^\s,;'"]){0,512}(?=@)"""
)
# Elsewhere a path may hold an @, so `_is_port` decides.
_PORT_OR_PASSWORD = re.compile(
    r"""://(?P<name>[^/\s:@\[?]{0,256}):(?P<number>\d{1,5})/(?P<path>(?:(?!\?[\w.%-]+=|://)[^\s,;'"]){0,512})(?=@)"""
)
_USUAL_PORTS = {21, 22, 80, 443, 990}
_SIGNATURES = re.compile(r"(?i)([?&](?:sig|[\w-]{0,20}(?:signature|accesskeyid))=)[^&\s'\"]+")
# A part of each pattern above. Every cell of a page and every skipped item is searched, and this is far quicker.
_MAY_HOLD_ONE = re.compile("://|pass|pwd|secret|credential|authorization|token|key|sig")


def redact(text: str) -> str:
    """Hide the passwords and signatures of any URLs in `text`, and the values that follow the name of a secret."""
    if not _MAY_HOLD_ONE.search(text.lower()):
        return text
    for pattern in (_URL_PASSWORDS, _SERVER_PASSWORDS, _QUOTED_VALUES):
        text = pattern.sub(rf"\1{HIDDEN}", text)
    text = hide_numeric_passwords(text)
    return _SIGNATURES.sub(rf"\1{HIDDEN}", _BARE_VALUES.sub(rf"\1\2\3\4{HIDDEN}", text))


def hide_numeric_passwords(text: str) -> str:
    """Hide passwords such as that of `sftp://user:123/abc@host`, which a parser takes for a port and a path."""
    return _PORT_OR_PASSWORD.sub(lambda found: found[0] if _is_port(found) else f"://{found['name']}:{HIDDEN}", text)


def _is_port(found: re.Match[str]) -> bool:
    name, number, has_folder = found["name"], int(found["number"]), "/" in found["path"].partition("@")[0]
    looks_like_address = "." in name or name == "localhost" or has_folder
    return bool(name) and (number in _USUAL_PORTS or (1024 <= number <= 65_535 and looks_like_address))


def is_found_only_in_secrets(wanted: str, stored: Sequence[str], shown: Sequence[str]) -> bool:
    """For texts in which a search has found `wanted`. Such a match would let a viewer confirm a guess."""
    return stored != shown and not any(wanted.casefold() in text.casefold() for text in shown)


def redact_record(record: str, header: str | None) -> str:
    """Also hide the cells under the name of a secret. If the cells do not match the header, any of them may be one."""
    if not header or not _MAY_HOLD_ONE.search(header.lower()):
        return redact(record)
    delimiter = max(",;\t|", key=header.count)
    secret = [is_secret_name(name.strip().replace(" ", "_")) for name in _cells(header, delimiter)]
    if not any(secret):
        return redact(record)
    if len(cells := _cells(record, delimiter)) != len(secret):
        return HIDDEN
    shown = [HIDDEN if hides and cell else redact(cell) for hides, cell in zip(secret, cells, strict=True)]
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerow(shown)
    return record if shown == cells else buffer.getvalue().removesuffix("\r\n")


def _cells(text: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return [cell for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter) for cell in row]
    return []


def is_secret_name(name: object) -> bool:
    return _SECRET_NAME.search(str(name)) is not None


def without_secrets(value: object, name: object = "") -> Any:
    """A copy to show. It hides what is secret by its name or type, however deep, and the secrets inside text."""
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return value
    if isinstance(value, SecretStr | SecretBytes) or is_secret_name(name):
        return HIDDEN
    if isinstance(value, Mapping):
        return {key: without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def storable(text: str, limit: int) -> str:
    """Cut the middle out of long text, and spell out NUL and lone surrogates, which databases refuse."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters cut ...] {text[-half:]}"
    return text.replace("\0", "\\x00").encode("utf-8", "backslashreplace").decode()


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of the known names, or nothing."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
