"""Making text from outside safe to store and show."""

import difflib
import re
from collections.abc import Iterable

_PASSWORDS = re.compile(r"(://[^/\s:@]{0,256}:)\S{1,512}(?=@)|((?i:passw(?:or)?d)=)[^&\s'\"]+")
_SIGNATURES = re.compile(r"(?i)([?&](?:sig|[\w-]{0,20}(?:signature|credential|token|accesskeyid))=)[^&\s'\"]+")


def redact(text: str) -> str:
    """Hide the passwords and signatures of any URLs in `text`."""
    return _SIGNATURES.sub(r"\1***", _PASSWORDS.sub(r"\1\2***", text))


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
