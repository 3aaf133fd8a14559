"""One quick pass over a file before any row is read. It checks the text, and finds where the file can be split."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Reversible

from batch_celery.errors import InputError
from batch_celery.items.files.checks.left_out import check_footer, is_end_mark
from batch_celery.items.files.checks.subtotals import check_for_subtotals
from batch_celery.items.files.checks.totals import MOST_ROWS, check_for_totals
from batch_celery.items.files.end_mark import END_MARK, read_end_mark
from batch_celery.items.files.layouts import Block, Layout, RecordIndex, count_lines, read_blocks
from batch_celery.items.files.spans import Span, framing
from batch_celery.items.files.text_files import TextFile

# A partition of a compressed or recoded file must read through all that lies before it.
_MOST_PARTS_WITHOUT_SEEK = 8
_END_SIZE = 1 << 13
_MARK_WITH_NOTES = f"{END_MARK} (".encode()
_WORD = re.compile(rb"[0-9A-Za-z]")


def scan(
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
    size = max(1, min(1 << 20, file.source.size // (parts * 32)))
    block_starts, end = [(layout.start, layout.line)], layout.start
    tail: deque[Block] = deque(maxlen=(footer or 0) + (MOST_ROWS if size < 1 << 16 else 2))
    file.source.begin_fingerprint()
    with file.translating_errors():
        for block in read_blocks(file, layout, layout.start, layout.line, end=None, size=size, limit=limit):
            if not block.data.isascii():
                block.data.decode()
            if b"(" in block.data and _MARK_WITH_NOTES in block.data:  # One byte is far quicker to look for.
                _check_spelling(file.path, layout, block)
            block_starts.append((block.offset, block.line))
            end = block.offset + len(block.data)
            if _WORD.search(block.data) or layout.extents(block.data):
                tail.append(block)
    fingerprint = file.source.fingerprint()
    if file.source.has_changed():
        raise InputError(f"{file.path} changed while it was being read. Restart once it is written in full.")

    last = _last_records(tail, layout, 1 if footer == 0 else (footer or 0) + MOST_ROWS)
    if last and is_end_mark(last[-1]):
        end, last = last[-1].offset, []
    elif footer == 0:
        last = []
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

    block_starts = block_starts[: max(1, bisect_left(block_starts, (end, 0)))]
    targets = (layout.start + (end - layout.start) * part // parts for part in range(parts))
    starts = sorted(
        {block_starts[min(bisect_left(block_starts, (target, 0)), len(block_starts) - 1)] for target in targets}
    )
    ends = [offset for offset, _ in starts[1:]] + [end]
    framed, rendering = framing(file, layout), file.rendering_digest()
    return [
        Span(file.path, start, line, stop, fingerprint, framed, footer or 0, rendering=rendering)
        for (start, line), stop in zip(starts, ends, strict=True)
    ]


def _check_spelling(path: str, layout: Layout, block: Block) -> None:
    """Fail if an export of skips states a spelling other than the one in which it would be read."""
    for number, line in enumerate(block.data.splitlines(), block.line):
        if read_end_mark(line.decode()) not in (None, layout.spelling):
            raise InputError(
                f"{path}, line {number}: this line says how the numbers and dates of skipped records are spelt. Make "
                "it the last line, and save the file unpacked and in UTF-8. Load each export by itself. Or set "
                "decimal and date_format as the line says, and remove its notes in brackets."
            )


def _last_records(blocks: Reversible[Block], layout: Layout, count: int) -> list[Block]:
    records: list[Block] = []
    for block in (piece for whole in reversed(blocks) for piece in _split_off_end(whole, layout)):
        if (wanted := count - len(records)) > 0:
            index_of_block = RecordIndex(block, layout)
            records[:0] = (
                index_of_block[index] for index in range(max(0, len(index_of_block) - wanted), len(index_of_block))
            )
    return records


def _split_off_end(block: Block, layout: Layout) -> tuple[Block, ...]:
    """Split a block into its last few records and the rest, in that order. The rest then seldom needs parsing."""
    if len(block.data) <= _END_SIZE or not (cut := layout.cut(block.data, len(block.data) - _END_SIZE)):
        return (block,)
    front = block._replace(data=block.data[:cut])
    return Block(block.data[cut:], block.offset + cut, block.line + count_lines(front.data)), front
