"""Spans: the ranges of a text file that a reader is to read, as plans and checkpoints store them."""

from __future__ import annotations

import codecs
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from batch_celery.errors import InputError
from batch_celery.items.files.digests import Digest, with_plain_ends
from batch_celery.items.files.layouts import Layout
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.values import Formats
from batch_celery.model.stored import Key, RecordFormat

START_OVER = "remove what was loaded and launch with --new, which repeats the whole job"

_FORMAT = RecordFormat(
    "span of a text file",
    keys={
        "path": Key("path"),
        "start": Key("start"),
        "line": Key("line"),
        "end": Key("end"),
        "fingerprint": Key("fingerprint"),
        "framing": Key("framing"),
        "footer": Key("footer", absent=0),
        "date_format": Key("date_format", absent=None),
        "decimal": Key("decimal", absent=None),
        "header": Key("header", absent=None),
        "digest": Key("digest", absent=None),
        "guesses": Key("guesses", absent=None),
        "rendering": Key("rendering", absent=None),
    },
)
_LIST_KEYS = ("path", "start", "line", "end", "fingerprint", "framing", "footer", "date_format", "decimal")
"""Version 0.1.0 stored a span as a list, in this order."""
_READ_KEYS = ("header", "digest", "guesses")
"""The same for the lists that a checkpoint with no version may have under "read", one for each span."""

StoredSpan: TypeAlias = Mapping[str, Any] | Sequence[Any]


class Span(NamedTuple):
    """A range of whole records in one file, from the offset `start` on line `line` to the offset `end`."""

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
    rendering: str | None = None
    """The `TextFile.rendering_digest` of the text to which the offsets refer."""

    def has_formats(self, formats: Formats) -> bool:
        return (self.date_format, self.decimal) == (formats.date_format, formats.decimal)

    def with_formats(self, formats: Formats) -> Span:
        return self._replace(date_format=formats.date_format, decimal=formats.decimal)

    @property
    def position(self) -> tuple[int, int]:
        """The offset and the line that follow the committed records."""
        committed = Digest(self.digest).whole
        return self.start + committed.size, self.line + committed.lines


def dump_span(span: Span) -> dict[str, object]:
    return _FORMAT.dump(span)


def load_span(stored: StoredSpan) -> Span:
    return Span(**_FORMAT.load(_with_keys(stored)))


def spans_of_file(stored: Iterable[StoredSpan], path: str | None) -> list[Span]:
    """The spans of one text file among those of a step. The spans of a Parquet file have no framing."""
    return [load_span(each) for each in map(_with_keys, stored) if each.get("path") == path and "framing" in each]


def _with_keys(stored: StoredSpan) -> Mapping[str, Any]:
    return stored if isinstance(stored, Mapping) else dict(zip(_LIST_KEYS, stored, strict=False))


def to_checkpoint(spans: Sequence[Span], at: Sequence[int]) -> dict[str, Any]:
    """`at` is where to go on: the index of a span, an offset and a line."""
    return {"spans": list(map(dump_span, spans)), "at": list(at)}


def from_checkpoint(checkpoint: Mapping[str, Any]) -> list[Span]:
    pairs = zip_longest(checkpoint["spans"], checkpoint.get("read", ()), fillvalue=())
    return [load_span({**_with_keys(span), **dict(zip(_READ_KEYS, read, strict=False))}) for span, read in pairs]


def framing(file: TextFile, layout: Layout) -> str:
    return f"{file.encoding}, {layout.framing()}"


def check_framing(span: Span, now: str, footer: int) -> None:
    if (now, footer) != (span.framing, span.footer):
        raise InputError(
            f"This job began to read {span.path} as [{span.framing}, footer={span.footer}] and cannot go on as "
            f"[{now}, footer={footer}]. Restart with the earlier options, or {START_OVER}."
        )


def check_rendering(span: Span, file: TextFile) -> None:
    if span.rendering != file.rendering_digest():
        raise InputError(
            f"{span.path} gives other records here than where this job began to read it, as it can after an upgrade. "
            "Give all workers the same versions, and restart. The job goes on only if the rows that it has committed "
            "are unchanged."
        )


def header_digest(file: TextFile, layout: Layout) -> str:
    """A digest of all that precedes the records. It ignores the byte order mark and line ends, which editors change."""
    file.seek(0)
    return hashlib.sha256(with_plain_ends(file.read(layout.start).removeprefix(codecs.BOM_UTF8))).hexdigest()[:16]
