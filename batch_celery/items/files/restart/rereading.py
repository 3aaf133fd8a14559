"""Reads rows with both the earlier and the current options, to refuse a restart that would change their values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import TypeAlias

from batch_celery.errors import InputError
from batch_celery.items.files.file_source import FileSource
from batch_celery.items.files.layouts import Faults
from batch_celery.items.files.spans import START_OVER, Span, framing
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.mappings import as_rows
from batch_celery.items.values import Formats
from batch_celery.model.stored import Format

Outcome: TypeAlias = tuple[int, object]
"""A record's line, with its item or else its error."""

_GUESSES = Format("guess at a file's spelling")
_WITH_GUESS: dict[str, Callable[[Span, str], Formats]] = {
    "date_format": lambda span, guess: Formats(guess, span.decimal),
    "decimal": lambda span, guess: Formats(span.date_format, guess),
}
"""For the first word of each key of `Span.guesses`, the formats that read the span as that guess did."""


def outcomes(reader: FileSource, spans: Sequence[Span]) -> Iterator[Outcome]:
    """Read the `spans` of one file."""
    with closing(reader.open_text(spans[0].path)) as file:
        layout = reader.layout(file)
        for span in spans:
            for block in reader.blocks_of(file, layout, span.start, span.line, span.end):
                faults: Faults = {}
                items = as_rows(layout.parse(block.data, faults))
                for index, (first, _) in enumerate(layout.extents(block.data)):
                    yield block.line + first, faults.get(index, items[index])


def check_formats(reader: FileSource, committed: Sequence[Span], guesses: Mapping[str, str] | None = None) -> None:
    """Fail unless the `committed` spans of one file give the same values now as when they were read.

    Pass `guesses` for a mended file. Its first rows may now suggest another decimal mark or date format.
    """
    by_formats = defaultdict(list)
    for span in committed:
        for formats in dict.fromkeys(_earlier_formats(span, reader.formats, guesses)):
            by_formats[formats].append(span)
    for before, spans in by_formats.items():
        if reader.files.named(spans[0].path).exists() and (
            line := first_change(*(outcomes(_with_formats(reader, each), spans) for each in (before, reader.formats)))
        ):
            raise InputError(
                f"{spans[0].path}, line {reader.source_line(spans[0].path, line)}: this row may already be loaded as "
                f"it read with date_format={before.date_format!r}, decimal={before.decimal!r}, and now it reads "
                f"otherwise. Restart with those options, or {START_OVER}."
            )


def readers_by_framing(reader: FileSource, file: TextFile) -> dict[str, FileSource]:
    """The readers that an earlier execution may have used, without `escapechar` or `null`, by their framing."""
    readers = {}
    for earlier in reader.with_fewer_markers():
        with suppress(InputError):
            readers[framing(file, earlier.layout(file))] = earlier
    return readers


def check_markers(reader: FileSource, committed: Sequence[Span], earlier: Mapping[str, FileSource]) -> None:
    """Fail if `committed` spans of one file were read by an `earlier` reader, and gave other values then."""
    by_options = defaultdict(list)
    for span in committed:
        if span.framing in earlier:
            by_options[span.framing, Formats(span.date_format, span.decimal)].append(span)
    for (before, formats), spans in by_options.items():
        readers = _with_formats(earlier[before], formats), _with_formats(reader, reader.formats)
        if line := first_change(*(outcomes(each, spans) for each in readers)):
            raise InputError(
                f"{spans[0].path}, line {line}: this row is already loaded, and reads otherwise with the new "
                f"escapechar or null. Restart with the earlier options, or {START_OVER}."
            )


def _earlier_formats(span: Span, now: Formats, guesses: Mapping[str, str] | None) -> Iterator[Formats]:
    if not span.has_formats(now):
        yield Formats(span.date_format, span.decimal)
    for key, value in (span.guesses or {}).items():
        if value and guesses is not None and guesses.get(key) != value:
            with_guess = _GUESSES.choose(key.split()[0], _WITH_GUESS)
            yield with_guess(span, value)


def _with_formats(reader: FileSource, formats: Formats) -> FileSource:
    """A copy that gives dicts, since two instances of the user's row type may not compare equal."""
    reader = reader.giving_dicts()
    reader.formats = formats
    return reader


def first_change(before: Iterator[Outcome], now: Iterator[Outcome]) -> int | None:
    """The first line that could be read before, and that now reads otherwise or not at all."""
    line, item = 0, None
    for old_line, old_item in _readable(before):
        while line < old_line:
            line, item = next(now, (old_line, None))
        if (line, item) != (old_line, old_item):
            return old_line
    return None


def _readable(outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
    with suppress(InputError):  # If the options did not fit the file at all, no row was loaded with them.
        yield from (outcome for outcome in outcomes if not isinstance(outcome[1], Exception))
