"""Picks the skipped records that make up one file, checks that they are safe to open, and writes them."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO, Literal, TypeAlias

from batch_celery.errors import InvalidAction, NotFound
from batch_celery.items.files.end_mark import Spelling
from batch_celery.items.files.export.original import Original, spelling_of
from batch_celery.items.files.spans import StoredSpan, spans_of_file
from batch_celery.model import limits
from batch_celery.model.formulas import formula_in
from batch_celery.model.results import SkipExport, SkippedItem

ExportFormat: TypeAlias = Literal["text", "xlsx"]

_PATH = re.compile(r"""(?<![\w/.<])(?:[a-z][\w+.-]*://|/)(?:[^\s/'"<>]+/)+(?=[^\s/])""")
# PostgreSQL counts the lines of one COPY, and those are not the file's.
_COPY_CONTEXT = re.compile(r"\nCONTEXT:  COPY .*", re.DOTALL)


def sort_skips(skips: Iterable[SkippedItem]) -> list[SkippedItem]:
    return sorted(skips, key=lambda s: (s.step, s.source or "", s.line or 0, s.partition or "", s.position))


def from_source(skips: Sequence[SkippedItem], source: str | os.PathLike[str]) -> list[SkippedItem]:
    """The skips of one file, which is given by its path, its URL or its name alone."""
    wanted, sources = os.fspath(source), sorted({skip.source for skip in skips if skip.source})
    same = [each for each in sources if each == wanted or os.path.realpath(each) == os.path.realpath(wanted)]
    if not (same := same or [each for each in sources if _name(each) == wanted]):
        known = ", ".join(map(_name, sources)) or "none"
        raise NotFound(f"Nothing was skipped in {_name(wanted)}. The files with skips: {known}.")
    return [skip for skip in skips if skip.source in same]


def where(skip: SkippedItem) -> str:
    if skip.source is not None:
        return skip.source if skip.line is None else f"{skip.source}:{skip.line}"
    return f"item {skip.position}" + ("" if skip.partition is None else f" of partition {skip.partition}")


def reason(skip: SkippedItem) -> str:
    """The error without the place, with which a reader's message starts."""
    return skip.error.removeprefix(f"{skip.source}, line {skip.line}").lstrip(":, ")


@dataclass(frozen=True)
class Export:
    """`spans_of` gives the stored spans of a step. `option` spells an option of the caller's, for a message."""

    spans_of: Callable[[str], Iterable[StoredSpan]]
    format: ExportFormat
    verbatim: bool
    option: Callable[[str], str]

    def prepare(self, skips: Sequence[SkippedItem]) -> tuple[SkipExport, Callable[[IO[bytes]], None]]:
        """What the file will hold, and the function that writes it. Any refusal comes before a byte is written."""
        if self.format not in ("text", "xlsx"):
            raise InvalidAction(f"format must be 'text' or 'xlsx', not {self.format!r}.")
        whole = [skip for skip in skips if _is_whole(skip)]
        self._check_one_kind(whole)
        stored = list(self.spans_of(whole[0].step))
        spans = {source: spans_of_file(stored, source) for source in dict.fromkeys(skip.source for skip in whole)}
        original = Original(whole[0], spans[whole[0].source])
        if original.has_spelling:
            original.spelling = self._spelling(whole, original, {key: spelling_of(each) for key, each in spans.items()})
        fits: Callable[[SkippedItem], bool] = _is_whole
        if self.format == "xlsx":
            from batch_celery.items.files.export import workbook

            workbook.check_possible(original, len(whole))
            fits = lambda skip: _is_whole(skip) and workbook.fits(original, skip)  # noqa: E731
        shown = [(_without_paths(skip), fits(skip)) for skip in skips]
        result = SkipExport([skip for skip, fit in shown if fit], [skip for skip, fit in shown if not fit])
        if not self.verbatim:
            self._check_contents(result.records, original)
        if self.format == "xlsx":
            return result, lambda file: workbook.write(file, original, result, reason)
        return result, lambda file: original.write_text(file, [skip.record or "" for skip in result.records])

    def _check_one_kind(self, skips: Sequence[SkippedItem]) -> None:
        if not skips:
            raise InvalidAction("No record of a file was skipped and stored whole, so there is nothing to export.")
        # Two steps may have skipped the same record, and two headers may order the columns differently.
        if len(steps := sorted({skip.step for skip in skips})) > 1:
            raise InvalidAction(
                f"Several steps skipped records: {', '.join(steps)}. Export one at a time, with {self.option('step')}."
            )
        if len(headers := {skip.header: _name(str(skip.source)) for skip in skips}) > 1:
            raise InvalidAction(
                f"These files have different headers: {', '.join(headers.values())}. Export one at a time, with "
                f"{self.option('source')}."
            )

    def _spelling(
        self, skips: Sequence[SkippedItem], original: Original, by_source: Mapping[str | None, Spelling]
    ) -> Spelling:
        """What the export must say about the spelling of its values. Plain numbers and dates need nothing."""
        doubtful = next((skip for skip in skips if original.is_doubtful(skip.record or "")), None)
        if len(spellings := {each: _name(str(source)) for source, each in by_source.items()}) > 1:
            if not doubtful:
                return Spelling()
            raise InvalidAction(
                f"These files spell numbers or dates differently: {', '.join(spellings.values())}. In one file, the "
                f"record of {where(doubtful)} could be misread. Export one at a time, with "
                f"{self.option('source')}."
            )
        (spelling,) = spellings
        return spelling if doubtful or spelling.dates or spelling.decimal == "," else Spelling()

    def _check_contents(self, skips: Sequence[SkippedItem], original: Original) -> None:
        """Refuse records that are unsafe to export.

        A formula cannot be escaped with an apostrophe, since the apostrophe would be loaded as part of the value.
        """
        opens_in_spreadsheet = self.format == "text" and not original.is_xml
        as_workbook = "as a workbook (xlsx). Or export " if original.is_table else ""
        for skip in skips:
            for part, text in (("header", skip.header or ""), ("record", skip.record or "")):
                if opens_in_spreadsheet and (formula := formula_in(text, skip.header)) is not None:
                    raise InvalidAction(
                        f"The {part} of {where(skip)} has {formula!r:.80}, which a spreadsheet would run as a formula. "
                        f"Export {as_workbook}with {self.option('verbatim')}, and mend the file in a text editor."
                    )
                cells = original.cells(text) if opens_in_spreadsheet and original.is_sheet and part == "record" else ()
                if lost := next(filter(original.has_lost_value, cells), None):
                    raise InvalidAction(
                        f"The record of {where(skip)} has {lost!r}, a cell that has lost its value. In a text file, "
                        f"it would load unmended. Export {as_workbook}with {self.option('verbatim')}, and mend it."
                    )
                if "\\x00" in text:
                    raise InvalidAction(
                        f"The {part} of {where(skip)} has \\x00, which is how a NUL byte is stored. "
                        f"Export with {self.option('verbatim')}, and check that value before you load the file."
                    )


def _is_whole(skip: SkippedItem) -> bool:
    return skip.record is not None and max(len(skip.record), len(skip.header or "")) <= limits.RECORD_CHARACTERS


def _name(source: str) -> str:
    return source.rpartition("/")[2]


def _without_paths(skip: SkippedItem) -> SkippedItem:
    """The skip as a customer may see it. Each path is cut to its file's name, unless it is part of their own record."""
    source, error = skip.source, _COPY_CONTEXT.sub("", skip.error)
    if source is not None and skip.line is not None:
        error, source = error.replace(source, _name(source)), _name(source)
    error = _PATH.sub(lambda folder: folder[0] if folder[0] in (skip.record or "") else "", error)
    return replace(skip, source=source, error=error)
