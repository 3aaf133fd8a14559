"""Fits the spans of a failed step to a file that has been mended since.

Every committed range must be in the new file, unchanged but for its line ends and in the same order. Whatever lies
between those ranges is still to be read. Where rows repeat, a range may fit in several places, but each leaves the same
rows to read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate, islice
from typing import NamedTuple, NoReturn

from batch_celery.errors import InputError
from batch_celery.items.files.digests import Digest, Mark, adler_joined
from batch_celery.items.files.restart.searching import Place, Search
from batch_celery.items.files.spans import START_OVER, Span


class Part(NamedTuple):
    """A span, and how far the step got in it."""

    span: Span
    digest: Digest
    is_finished: bool
    unread: int
    """The bytes that followed its committed records before the mend."""

    @property
    def is_closed(self) -> bool:
        """Whether the next part begins right where the committed records of this one end."""
        return self.is_finished and not self.unread and bool(self.digest.marks)


def fit(parts: Sequence[Part], whole: Span, search: Search) -> list[Part]:
    """Move all the `parts` of a file to where they now are. A finished one is unfinished if rows were added to it."""
    fitted: list[Part] = []
    place, waiting = search.start, list[Part]()
    for run in _runs(parts):
        if not run[0].digest.marks:
            waiting += run
            continue
        start = _find(run, place, whole, search, is_first=not waiting, is_last=run[-1] is parts[-1])
        fitted += _share_out(waiting, place, start.offset, search)
        place = start
        for part, end in zip(run, search.places_after(start, [each.digest.whole.lines for each in run]), strict=True):
            fitted.append(
                _moved(part._replace(digest=part.digest.resized(end.offset - place.offset)), place, end.offset)
            )
            place = end
        waiting = [fitted.pop()]
    return fitted + _share_out(waiting, place, search.end, search)


def refuse_change(path: str, where: str) -> NoReturn:
    raise InputError(
        f"{path} has changed in {where}, which this job has already read and committed. Going on could lose or repeat "
        f"rows. Undo that change and restart. Or {START_OVER}."
    )


def _runs(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """Group the parts whose committed ranges have nothing between them."""
    run: list[Part] = []
    for part in parts:
        if run and not (run[-1].is_closed and part.digest.marks):
            yield run
            run = []
        run.append(part)
    yield run


def _find(run: list[Part], after: Place, whole: Span, search: Search, *, is_first: bool, is_last: bool) -> Place:
    digests = [part.digest for part in run]
    if is_first:
        if lines := search.difference(after, digests):
            refuse_change(whole.path, _lines(lines))
        return after

    count, length = sum(each.whole.lines for each in digests), sum(each.whole.length for each in digests)
    if is_last and run[-1].is_finished and (spare := search.lines_left(after) - count) >= 0:
        # The end of the file is tried first, so that repeated rows do not look like added ones.
        (place,) = search.record_starts(after, [search.places_after(after, [spare])[0].offset])
        if not search.difference(place, digests):
            return place
    adler = reduce(lambda sum_, each: adler_joined(sum_, each.whole.adler, each.whole.length), digests, 1)
    # The first fit leaves the most room for the ranges that follow.
    for place in search.candidates(after, count, length, adler):
        if not search.difference(place, digests):
            return place
    refuse_change(whole.path, _where_changed(run, after, search))


def _where_changed(run: list[Part], after: Place, search: Search) -> str:
    digests, first, line = [part.digest for part in run], run[0].digest.marks[0], run[0].span.line
    beginnings = islice(search.candidates(after, first.lines, first.length, first.adler), 10)
    found = [(place, lines) for place in beginnings if (lines := search.difference(place, digests))]
    if found:
        return _lines(max(found, key=lambda each: each[1].start - each[0].line)[1])
    return f"what was {_lines(range(line, line + first.lines))}"


def _lines(lines: range) -> str:
    return f"line {lines[0]}" if len(lines) == 1 else f"lines {lines[0]} to {lines[-1]}"


def _share_out(parts: list[Part], start: Place, end: int, search: Search) -> list[Part]:
    """Give the unread records from `start` to `end` to the parts that lay there, in about their earlier sizes.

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
    ends = [*(place.offset for place in starts[1:]), end]
    moved = [
        _moved(part, _before(place, part.digest.whole), stop)
        for part, place, stop in zip(parts, starts, ends, strict=False)
    ]
    return moved + parts[last + 1 :]


def _before(place: Place, mark: Mark) -> Place:
    return Place(place.offset - mark.size, place.line - mark.lines)


def _moved(part: Part, start: Place, end: int) -> Part:
    return part._replace(span=part.span._replace(start=start.offset, line=start.line, end=end))
