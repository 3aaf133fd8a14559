"""The URL of a file, with its credentials kept apart so that they are never stored or shown."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import unquote

_PARTS = re.compile(r"(?P<protocol>.*?)://(?:(?P<login>[^/]*)@)?(?P<host>[^/]*)(?P<path>.*)", re.DOTALL)


class Url(NamedTuple):
    protocol: str
    user: str
    password: str
    host: str
    path: str
    query: str
    """With its question mark. Any query counts as a secret, since a signature can have any name."""

    @classmethod
    def parse(cls, text: str, *, has_query: bool = True) -> Url:
        # Outside the web, a question mark is a wildcard, unless a `name=value` follows it.
        is_http = text.lower().startswith(("http://", "https://"))
        query = re.search(r"[?#].*" if is_http else r"\?[\w.-]+=.*", text, re.DOTALL) if has_query else None
        parts = _PARTS.fullmatch(text[: query.start()] if query else text)
        assert parts is not None
        user, _, password = (parts["login"] or "").partition(":")
        return cls(parts["protocol"].lower(), user, password, parts["host"], parts["path"], query[0] if query else "")

    @property
    def is_http(self) -> bool:
        return self.protocol in ("http", "https")

    @property
    def root(self) -> str:
        # On the web, a user's name may be a token. Elsewhere it is part of the address.
        return f"{self.protocol}://{f'{self.user}@' if self.user and not self.is_http else ''}{self.host}"

    @property
    def secrets(self) -> list[str]:
        found = [self.password, self.query[1:], self.user if self.is_http else ""]
        return [form for each in found if each for form in (each, unquote(each))]

    @property
    def with_secrets(self) -> str:
        login = f"{self.user}{f':{self.password}' if self.password else ''}"
        return f"{self.protocol}://{f'{login}@' if login else ''}{self.host}{self.path}{self.query}"

    def __truediv__(self, name: str) -> Url:
        return self._replace(path=f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.root + self.path

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"
