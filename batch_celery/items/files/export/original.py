"""What the file of some skipped records looked like, so that their export loads with the same options."""

from __future__ import annotations

import ast
import codecs
import re
from collections.abc import Sequence
from typing import IO

from batch_celery.items import dates
from batch_celery.items.files.csv.header import DELIMITERS
from batch_celery.items.files.csv.syntax import Syntax
from batch_celery.items.files.end_mark import END_MARK, UNCLEAR_DECIMAL, Spelling, end_mark
from batch_celery.items.files.excel.layout import SHEET_FRAMING
from batch_celery.items.files.layouts import NULL
from batch_celery.items.files.spans import Span
from batch_celery.items.files.xml.reader import XML_FRAMING
from batch_celery.items.files.xml.tags import end_tags
from batch_celery.items.numbers import could_be_grouped
from batch_celery.model.results import SkippedItem

_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_CSV_FRAMING = re.compile(
    rf"separated by (?P<delimiter>{_TEXT})(?P<spaces> and spaces)?, quoted by (?P<quotechar>{_TEXT})"
    rf"(?:, escapechar=(?P<escapechar>{_TEXT}))?(?:, null=(?P<null>{_TEXT}))?"
)
# The columns of a fixed-width record are not known here, and one may follow another without a gap.
_DOUBTFUL_IN_LINE = re.compile(r"\d[.,]\d{3}|\d[-/. ]\d\d?[-/. ]\d{4}")
_ERROR = re.compile(r"#(N/A|NAME\?|GETTING_DATA|[A-Z]{3,}(/0)?!)")
_LONG_NUMBER = re.compile(r"-?[1-9]([.,][0-9]{1,14})?E\+(1[5-9]|[2-9][0-9]|[1-3][0-9]{2})")


class Original:
    """It is known from one skip, and from the spans that its reader stored. A reader of the user's own stores none."""

    def __init__(self, skip: SkippedItem, spans: Sequence[Span]) -> None:
        framing = spans[0].framing if spans else ""
        self.header = skip.header
        self.is_xml = XML_FRAMING in framing if spans else bool(re.fullmatch(r"(?s)<.*>", skip.record or ""))
        self.is_sheet = is_sheet = SHEET_FRAMING in framing
        self._syntax = Syntax(",", '"', skip_spaces=False) if is_sheet else _syntax(framing)
        if not spans and self.header and not self.is_xml:
            self._syntax = Syntax(max(DELIMITERS, key=self.header.count), '"', skip_spaces=False)
        self.title_lines = 0
        """How many empty lines stand for the title, so that the job's `header_line` also fits the export."""
        if spans and self.header and not self.is_xml:
            header_lines = 1 if is_sheet else len(f"{self.header}\n".encode().splitlines())
            self.title_lines = min(span.line for span in spans) - 1 - header_lines
        self._has_footer = any(span.footer for span in spans)
        self.has_spelling = self.is_table or any(span.guesses for span in spans)
        """Whether its reader goes by the first records to tell how values are spelt."""
        self.spelling = Spelling()

    @property
    def footer(self) -> list[str]:
        return [end_mark(self.spelling)] if self._has_footer or self.spelling != Spelling() else []

    @property
    def is_table(self) -> bool:
        return self._syntax is not None

    def cells(self, record: str) -> list[str]:
        assert self._syntax is not None
        cells = [cell for each in self._syntax.records(record) for cell in each.cells]
        return [self._syntax.null or "" if cell == NULL else cell for cell in cells]

    def is_doubtful(self, record: str) -> bool:
        """Whether it has a cell such as 1.234 or 01/02/2024, whose value depends on the file's spelling."""
        if not self.is_table:
            return bool(_DOUBTFUL_IN_LINE.search(record))
        return any(could_be_grouped(cell) or len(set(dates.orders(cell).values())) > 1 for cell in self.cells(record))

    def has_lost_value(self, cell: str) -> bool:
        """Whether it stands for a sheet's error or its number with lost digits. As text, it would load unmended."""
        return self.is_sheet and bool(_ERROR.fullmatch(cell) or _LONG_NUMBER.fullmatch(cell))

    def write_text(self, file: IO[bytes], records: Sequence[str]) -> None:
        if self.is_xml:
            header = self.header or "<records>"
            lines = ['<?xml version="1.0" encoding="UTF-8"?>', header, *records, end_tags(header), f"<!--{END_MARK}-->"]
        else:
            lines = [*[""] * self.title_lines, *filter(None, [self.header]), *records, *self.footer]
            # Without a byte order mark, Excel reads the file in the local code page.
            if self.header and not all(line.isascii() for line in lines):
                file.write(codecs.BOM_UTF8)
        for line in lines:
            file.write(f"{line}\n".encode())


def spelling_of(spans: Sequence[Span]) -> Spelling:
    """The options and the guesses with which the spans of one file were read. They may disagree."""
    guesses = {each for span in spans for each in (span.guesses or {}).items()}
    given = {span.decimal for span in spans if span.decimal}
    shown = given or {mark for key, mark in guesses if key == "decimal shown"}
    marks = shown or {mark for key, mark in guesses if key == "decimal"}
    formats = {(0, span.date_format) for span in spans if span.date_format} | {
        (int(key.split()[1]) + 1, date_format) for key, date_format in guesses if key.startswith("date_format")
    }
    swapped = {(column, each.translate(str.maketrans("dm", "md"))) for column, each in formats}
    is_unclear = len(marks) > 1 or (not given and (UNCLEAR_DECIMAL, "") in guesses)
    mark = None if is_unclear else next(iter(marks), None)
    return Spelling(mark, bool(mark) and not shown, frozenset(formats - swapped), is_unclear)


def _syntax(framing: str) -> Syntax | None:
    """Read `CsvLayout.framing`, whose wording is fixed."""
    if not (match := _CSV_FRAMING.search(framing)):
        return None
    options = {name: ast.literal_eval(text) for name, text in match.groupdict().items() if text and name != "spaces"}
    return Syntax(skip_spaces=bool(match["spaces"]), **options)
