"""Fits the spans of a failed step to a file that has been mended since.

Every committed range must be in the new file, in the same order, and unchanged but for its line ends. Whatever lies
between those ranges is still to be read. If rows repeat, a range may match in several places. Each match leaves the
same rows to read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, islice
from typing import NamedTuple, NoReturn

from batch_celery.errors import InputError
from batch_celery.items.files.digests import Digest, Prefix, adler_joined
from batch_celery.items.files.restart.searching import Position, Search
from batch_celery.items.files.spans import START_OVER, Span


class SpanProgress(NamedTuple):
    """A span, and how far the step got in it."""

    span: Span
    digest: Digest
    is_finished: bool
    unread: int
    """The bytes that followed its committed records before the mend."""

    @property
    def is_closed(self) -> bool:
        """Whether the next part begins right where the committed records of this one end."""
        return self.is_finished and not self.unread and bool(self.digest.prefixes)


def fit(parts: Sequence[SpanProgress], whole: Span, search: Search) -> list[SpanProgress]:
    """Move the `parts` of a file to their new positions. A finished part is reopened if rows were added to it."""
    fitted: list[SpanProgress] = []
    position, waiting = search.start, list[SpanProgress]()
    for run in _runs(parts):
        if not run[0].digest.prefixes:
            waiting += run
            continue
        start = _find(run, position, whole, search, is_first=not waiting, is_last=run[-1] is parts[-1])
        fitted += _divide_unread(waiting, position, start.offset, search)
        position = start
        for part, end in zip(
            run, search.positions_after(start, [each.digest.whole.lines for each in run]), strict=True
        ):
            fitted.append(
                _moved(part._replace(digest=part.digest.resized(end.offset - position.offset)), position, end.offset)
            )
            position = end
        waiting = [fitted.pop()]
    return fitted + _divide_unread(waiting, position, search.end, search)


def refuse_change(path: str, where: str) -> NoReturn:
    raise InputError(
        f"{path} has changed in {where}, which this job has already read and committed. Going on could lose or repeat "
        f"rows. Undo that change and restart. Or {START_OVER}."
    )


def _runs(parts: Sequence[SpanProgress]) -> Iterator[list[SpanProgress]]:
    """Group the parts whose committed ranges have nothing between them."""
    run: list[SpanProgress] = []
    for part in parts:
        if run and not (run[-1].is_closed and part.digest.prefixes):
            yield run
            run = []
        run.append(part)
    yield run


def _find(
    run: list[SpanProgress], after: Position, whole: Span, search: Search, *, is_first: bool, is_last: bool
) -> Position:
    digests = [part.digest for part in run]
    if is_first:
        if lines := search.difference(after, digests):
            refuse_change(whole.path, _lines(lines, search))
        return after

    count, length = sum(each.whole.lines for each in digests), sum(each.whole.length for each in digests)
    if is_last and run[-1].is_finished and (spare := search.lines_left(after) - count) >= 0:
        # The end of the file is tried first, so that repeated rows do not look like added ones.
        (position,) = search.record_starts(after, [search.positions_after(after, [spare])[0].offset])
        if not search.difference(position, digests):
            return position
    adler = reduce(lambda sum_, each: adler_joined(sum_, each.whole.adler, each.whole.length), digests, 1)
    # The earliest match leaves the most room for the ranges that follow.
    for position in search.candidates(after, count, length, adler):
        if not search.difference(position, digests):
            return position
    refuse_change(whole.path, _where_changed(run, after, search))


def _where_changed(run: list[SpanProgress], after: Position, search: Search) -> str:
    digests, first, line = [part.digest for part in run], run[0].digest.prefixes[0], run[0].span.line
    beginnings = islice(search.candidates(after, first.lines, first.length, first.adler), 10)
    found = [(position, lines) for position in beginnings if (lines := search.difference(position, digests))]
    if found:
        return _lines(max(found, key=lambda each: each[1].start - each[0].line)[1], search)
    return f"what was {_lines(range(line, line + first.lines), search)}"


def _lines(lines: range, search: Search) -> str:
    first, last = search.source_line(lines[0]), search.source_line(lines[-1])
    return f"line {first}" if first == last else f"lines {first} to {last}"


def _divide_unread(parts: list[SpanProgress], start: Position, end: int, search: Search) -> list[SpanProgress]:
    """Divide the unread records from `start` to `end` among `parts`, in about their earlier sizes.

    Only the first part may have committed rows, and those end at `start`.
    """
    if not parts:
        return []
    end = max(end, start.offset)
    if all(part.is_finished for part in parts) and search.first_record(start, end) is not None:
        parts[-1] = parts[-1]._replace(is_finished=False)
    sizes = [0 if part.is_finished else part.unread for part in parts]
    last = max((index for index, part in enumerate(parts) if not part.is_finished), default=len(parts) - 1)
    offsets = (min(end, start.offset + size) for size in accumulate(sizes[:last]))
    starts = [start, *search.record_starts(start, offsets)]
    ends = [*(position.offset for position in starts[1:]), end]
    moved = [
        _moved(part, _before(position, part.digest.whole), stop)
        for part, position, stop in zip(parts, starts, ends, strict=False)
    ]
    return moved + parts[last + 1 :]


def _before(position: Position, prefix: Prefix) -> Position:
    return Position(position.offset - prefix.size, position.line - prefix.lines)


def _moved(part: SpanProgress, start: Position, end: int) -> SpanProgress:
    return part._replace(span=part.span._replace(start=start.offset, line=start.line, end=end))
