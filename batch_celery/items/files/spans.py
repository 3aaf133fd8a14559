"""One quick pass over a file before any row is read: it checks the text, and finds where the file can be split."""

from __future__ import annotations

import codecs
import hashlib
import os
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Mapping, Reversible, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import Any, NamedTuple

from batch_celery.errors import InputError
from batch_celery.items.files.digests import Digest, with_plain_ends
from batch_celery.items.files.layouts import Block, Layout, Places, count_lines, read_blocks
from batch_celery.items.files.left_out import check_footer, is_end_mark
from batch_celery.items.files.subtotals import check_for_subtotals
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.files.totals import MOST_ROWS, check_for_totals
from batch_celery.items.values import Formats
from batch_celery.model import fingerprints

START_OVER = "remove what was loaded and launch with --new, which repeats the whole job"

# A partition of a compressed or recoded file must read through all that lies before it.
_MOST_PARTS_WITHOUT_SEEK = 8
_PLANNED_FIELDS = 9
_END_SIZE = 1 << 13
_WORD = re.compile(rb"[0-9A-Za-z]")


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
    """A digest of what stands above the file's records."""
    digest: str | None = None
    """A `Digest` of the committed records. None until the span is entered, and in what version 0.1.0 stored."""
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
    """Ignores the byte order mark and the kind of line end, which editors change."""
    file.seek(0)
    return hashlib.sha256(with_plain_ends(file.read(layout.start).removeprefix(codecs.BOM_UTF8))).hexdigest()[:16]


def survey(
    file: TextFile,
    layout: Layout,
    *,
    parts: int,
    footer: int | None,
    limit: int,
    allow_subtotals: bool,
    drop_records: bool,
) -> list[Span]:
    """Split the file's records, less the last `footer`, into at most `parts` spans of about equal size."""
    if not file.is_plain:
        parts = min(parts, _MOST_PARTS_WITHOUT_SEEK)
    size = max(1, min(1 << 20, os.fstat(file.fd).st_size // (parts * 32)))
    marks, end = [(layout.start, layout.line)], layout.start
    tail: deque[Block] = deque(maxlen=(footer or 0) + (MOST_ROWS if size < 1 << 16 else 2))
    before = fingerprints.stamp(file.fd)
    with file.explaining(), ThreadPoolExecutor(1) as pool:
        hashing = pool.submit(fingerprints.fingerprint, file.fd)  # Hashing frees the GIL, so it runs beside the scan.
        for block in read_blocks(file, layout, layout.start, layout.line, end=None, size=size, limit=limit):
            if not block.data.isascii():
                block.data.decode()
            marks.append((block.offset, block.line))
            end = block.offset + len(block.data)
            if _WORD.search(block.data) or layout.extents(block.data):
                tail.append(block)
        fingerprint = hashing.result()
    if fingerprints.stamp(file.fd) != before:
        raise InputError(f"{file.path} changed while it was being read. Restart once it is written in full.")

    last = [] if footer == 0 else _last_records(tail, layout, (footer or 0) + MOST_ROWS)
    if last and is_end_mark(last[-1]):
        end, last = last[-1].offset, []
    elif footer:
        if len(last) < footer:
            raise InputError(f"{file.path} has {len(last)} records, which is fewer than footer={footer}.")
        if not drop_records:
            check_footer(file.path, layout, last, footer)
        end, last = last[-footer].offset, last[:-footer]
    else:
        check_for_totals(file.path, layout, last)
    if last and not allow_subtotals:
        check_for_subtotals(file.path, layout, end, last, has_footer=bool(footer))

    marks = marks[: max(1, bisect_left(marks, (end, 0)))]
    targets = (layout.start + (end - layout.start) * part // parts for part in range(parts))
    starts = sorted({marks[min(bisect_left(marks, (target, 0)), len(marks) - 1)] for target in targets})
    ends = [offset for offset, _ in starts[1:]] + [end]
    return [
        Span(file.path, start, line, stop, fingerprint, framing(file, layout), footer or 0)
        for (start, line), stop in zip(starts, ends, strict=True)
    ]


def _last_records(blocks: Reversible[Block], layout: Layout, count: int) -> list[Block]:
    records: list[Block] = []
    for block in (piece for whole in reversed(blocks) for piece in _end_first(whole, layout)):
        if (wanted := count - len(records)) > 0:
            places = Places(block, layout)
            records[:0] = (places[index] for index in range(max(0, len(places) - wanted), len(places)))
    return records


def _end_first(block: Block, layout: Layout) -> tuple[Block, ...]:
    """Cut off a block's last few records, which usually saves parsing the rest of it."""
    if len(block.data) <= _END_SIZE or not (cut := layout.cut(block.data, len(block.data) - _END_SIZE)):
        return (block,)
    front = block._replace(data=block.data[:cut])
    return Block(block.data[cut:], block.offset + cut, block.line + count_lines(front.data)), front
