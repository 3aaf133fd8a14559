"""Spans: the ranges of a text file that a reader is to read, as plans and checkpoints store them."""

from __future__ import annotations

import codecs
import hashlib
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from batch_celery.errors import InputError
from batch_celery.items.files.digests import Digest, with_plain_ends
from batch_celery.items.files.layouts import Layout
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.values import Formats

START_OVER = "remove what was loaded and launch with --new, which repeats the whole job"

_PLANNED_FIELDS = 9


class Span(NamedTuple):
    """A run of whole records in one file. A plan stores its first fields as a list."""

    path: str
    start: int
    line: int
    end: int
    fingerprint: str
    framing: str
    footer: int
    date_format: str | None = None
    decimal: str | None = None
    header: str | None = None
    """A digest of the file's title and header."""
    digest: str | None = None
    """A `Digest` of the committed records. None until the reader reaches the span, and in checkpoints of 0.1.0."""
    guesses: Mapping[str, str] | None = None
    """The `Layout.guesses` with which the committed records were read."""

    def has_formats(self, formats: Formats) -> bool:
        return (self.date_format, self.decimal) == (formats.date_format, formats.decimal)

    def with_formats(self, formats: Formats) -> Span:
        return self._replace(date_format=formats.date_format, decimal=formats.decimal)

    @property
    def position(self) -> tuple[int, int]:
        """The offset and the line that follow the committed records."""
        committed = Digest(self.digest).whole
        return self.start + committed.size, self.line + committed.lines


def to_plan(span: Span) -> list[Any]:
    return list(span[:_PLANNED_FIELDS])


def to_checkpoint(spans: Sequence[Span], at: Sequence[int]) -> dict[str, Any]:
    """`at` is the index of a span, an offset and a line. Workers of version 0.1.0 ignore "read" in a rolling deploy."""
    read = [list(span[_PLANNED_FIELDS:]) for span in spans]
    return {"spans": list(map(to_plan, spans)), "at": list(at), "read": read}


def from_checkpoint(checkpoint: Mapping[str, Any]) -> list[Span]:
    return [
        Span(*span, *read) for span, read in zip_longest(checkpoint["spans"], checkpoint.get("read", ()), fillvalue=())
    ]


def framing(file: TextFile, layout: Layout) -> str:
    return f"{file.encoding}, {layout.framing()}"


def check_framing(span: Span, now: str, footer: int) -> None:
    if (now, footer) != (span.framing, span.footer):
        raise InputError(
            f"This job began to read {span.path} as [{span.framing}, footer={span.footer}] and cannot go on as "
            f"[{now}, footer={footer}]. Restart with the earlier options, or {START_OVER}."
        )


def header_digest(file: TextFile, layout: Layout) -> str:
    """A digest of all that precedes the records. It ignores the byte order mark and line ends, which editors change."""
    file.seek(0)
    return hashlib.sha256(with_plain_ends(file.read(layout.start).removeprefix(codecs.BOM_UTF8))).hexdigest()[:16]
