"""The URL of a file, with its credentials kept apart so that they are never stored or shown."""

from __future__ import annotations

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

# The second kind of login has a password in which a slash or the like was not escaped. It must stay secret too.
_START = re.compile(r"(?P<protocol>.*?)://(?:(?P<login>[^/?#]*|[^/?#:@\[]*:(?!\d*/)[^@]*)@)?", re.DOTALL)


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
        start = _START.match(text)
        assert start is not None
        protocol, rest = start["protocol"].lower(), text[start.end() :]
        user, _, password = (start["login"] or "").partition(":")
        # Outside the web, a question mark is a wildcard, unless a `name=value` follows it.
        query = re.search(r"[?#]" if protocol in ("http", "https") else r"\?[\w.-]+=", rest) if has_query else None
        end = query.start() if query else len(rest)
        host, slash, path = rest[:end].partition("/")
        return cls(protocol, user, password, host, slash + path, rest[end:])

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
        login = f"{self.user}:{quote(self.password, safe='%')}" if self.password else self.user
        return f"{self.protocol}://{f'{login}@' if login else ''}{self.host}{self.path}{self.query}"

    def __truediv__(self, name: str) -> Url:
        return self._replace(path=f"{self.path}/{name}")

    def __str__(self) -> str:
        return self.root + self.path

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"
