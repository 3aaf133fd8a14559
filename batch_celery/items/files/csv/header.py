"""Finds a CSV file's separator and header from its first rows. If they are ambiguous, the error names the option."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

from batch_celery.errors import InputError
from batch_celery.items.evidence import nearly_all
from batch_celery.items.files.csv.fields import Record
from batch_celery.items.files.csv.syntax import Syntax
from batch_celery.items.files.csv.titles import filled, has_names_below, is_below_title
from batch_celery.items.files.end_mark import Spelling, take_end_mark
from batch_celery.items.files.rows import RowSpec
from batch_celery.items.files.text_files import HEAD_SIZE, TextFile

DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 200
_TITLE_ROWS = 30
_FIGURE = re.compile(r"\s*[-+]?\d[\d.,/: -]*")
_FRACTION = re.compile(r"\s*[-+]?[\d.,]*\d[.,]\d{1,3}\s*")


@dataclass(frozen=True)
class HeaderOptions:
    delimiter: str | None
    quotechar: str
    escapechar: str | None
    null: str | None
    skip_spaces: bool | None
    trim: bool | None
    header_line: int | None
    columns: Sequence[str] | None
    footer: int


class _Fit(NamedTuple):
    """How well a separator fits the file. Earlier fields count for more when two are compared."""

    known_names: int
    splits: bool
    even_rows: int
    width: int


class Header:
    """What the head of a file shows: its `syntax`, the column `names`, and the header's `text`.

    `start` and `line` are the offset and the line after the header. An empty file has no names, unless the options give
    them.
    """

    def __init__(self, file: TextFile, options: HeaderOptions, row_spec: RowSpec | None) -> None:
        self.file, self._options, self._row_spec = file, options, row_spec
        bom, lines, self._is_all = file.head()
        if lines and lines[0].count("\0") * 3 > len(lines[0]):
            self._fail(1, f"the bytes are not {file.encoding} text. Set encoding, perhaps to 'utf-16-le'")
        # Excel reads a first line such as sep=; as the name of the separator.
        hint = re.fullmatch(r'"?sep=([^"\r\n])"?[,;\t]*\s*', lines[0]) if lines else None
        self._above = options.header_line - 1 if options.header_line else int(hint is not None)
        spelling = take_end_mark(file, lines, self._is_all)
        self.spelling = spelling or Spelling()
        self._text = "".join(lines[self._above :])

        self.syntax = self.find_syntax(options.delimiter or (hint[1] if hint else DELIMITERS))
        records = self._records(self.syntax)
        if not records and (bool(lines) if self._is_all else options.columns is None):
            limit = "" if self._is_all else f" in the first {HEAD_SIZE:,} bytes"
            self._fail(self._above + 1, f"there is no header{limit}. Check the file, its quotes, and header_line")
        index = self._find_header(records) if records else None
        header = None if index is None else records[index]
        records = records if index is None else records[index + 1 :]

        stop = self._above + (header.stop if header else 0)
        self.start, self.line = bom + len("".join(lines[:stop]).encode()), stop + 1
        self.text = "".join(lines[self._above + header.first : stop]).rstrip("\r\n") if header else None
        self.where = f"{file.path}, line {self._line(header) if header else self.line}"
        if header and self.syntax.open_quote("".join(lines[self._above : stop]).encode()) is not None:
            self._fail(self._line(header), "a quote opens here and is never closed. Mend it, or set quotechar=''")
        if header and header.fault:
            self._fail(self._line(header), str(header.fault))
        if options.footer and self._is_all and spelling is None and len(records) + (index or 0) + 1 < _SAMPLE_ROWS:
            records = records[: -options.footer]
        self.names = list(options.columns or (cell.strip() for cell in (header.cells if header else ())))
        if header and options.columns is None:
            self._check_names(header, records)
        self._fit_width(records)
        # Where most names are padded to line the columns up, so are the values.
        padded = [cell.endswith(" ") for cell in header.cells[:-1]] if header else []
        trim = sum(padded) * 2 > len(padded) if options.trim is None else options.trim
        self.syntax = replace(self.syntax, null=options.null, trim=trim)
        self.sample = {self._line(record): record.cells for record in records if len(record.cells) == len(self.names)}

    def find_syntax(self, delimiters: str) -> Syntax:
        """How the text is split into cells. The header of a sheet overrides this."""
        delimiter, options = self._find_delimiter(delimiters), self._options
        return Syntax(delimiter, options.quotechar, self._has_spaces(delimiter), options.escapechar)

    def _records(self, syntax: Syntax) -> list[Record]:
        records = syntax.records(self._text, _SAMPLE_ROWS)
        is_cut_short = not self._is_all and len(records) < _SAMPLE_ROWS
        return records[:-1] if is_cut_short and syntax.open_quote(self._text.encode()) is not None else records

    def _find_delimiter(self, candidates: str) -> str:
        fits = {delimiter: self._fit(delimiter) for delimiter in candidates}
        best = max(fits, key=fits.__getitem__)
        rivals = [delimiter for delimiter in fits if delimiter == best or _is_close(fits[delimiter], fits[best])]
        if len(rivals) > 1:
            choices = " or ".join(f"delimiter={delimiter!r}" for delimiter in rivals)
            misfits = "".join(map(self._first_misfit, rivals))
            self._fail(self._above + 1, f"the separator is ambiguous. Set {choices}{misfits}")
        return best

    def _split_by(self, delimiter: str) -> tuple[list[Record], int]:
        """The records under a separator, and the width that they should have."""
        options = self._options
        records = self._records(Syntax(delimiter, options.quotechar, delimiter != " ", options.escapechar))
        return records, len(options.columns or (records[0].cells if records else ()))

    def _fit(self, delimiter: str) -> _Fit:
        records, width = self._split_by(delimiter)
        titles = records[: 1 if self._options.header_line else _TITLE_ROWS]
        known = max((self._known(record.cells) for record in titles), default=0)
        # A trailing separator adds an empty cell. That row still counts as fitting.
        even = sum(len(each.cells) >= width and not "".join(each.cells[width:]).strip() for each in records)
        return _Fit(known, True, even, width) if width > 1 and even else _Fit(known, False, 0, 0)

    def _first_misfit(self, delimiter: str) -> str:
        records, width = self._split_by(delimiter)
        lines = [self._line(record) for record in records if len(record.cells) != width]
        return f". With {delimiter!r}, line {lines[0]} does not have {width} columns" if lines else ""

    def _known(self, cells: list[str]) -> int:
        if self._row_spec is None or self._options.columns is not None:
            return 0
        return len(self._row_spec.match([cell.strip() for cell in cells]))

    def _has_spaces(self, delimiter: str) -> bool:
        """Whether spaces belong to the separator: one follows each separator in the header, or in nearly all rows."""
        if self._options.skip_spaces is not None or delimiter == " ":
            return bool(self._options.skip_spaces) and delimiter != " "
        text = self._text
        if quote := re.escape(self._options.quotechar):
            text = re.sub(f"{quote}[^{quote}]*{quote}", "x", text[: 1 << 14])
        mark = re.escape(delimiter)
        lines = [line for line in text.splitlines()[:_TITLE_ROWS] if re.search(rf"{mark} *[^\s{mark}]", line)]
        spaced = [not re.search(rf"{mark}[^ {mark}]", line) for line in lines]
        has_header = self._options.columns is None or self._options.header_line is not None
        return (has_header and any(spaced[:1])) or (len(spaced) > 2 and nearly_all(sum(spaced[1:]), len(spaced) - 1))

    def _find_header(self, records: list[Record]) -> int | None:
        options = self._options
        if options.header_line is not None:
            return 0
        if options.columns is not None:
            first = [cell.strip().casefold() for cell in records[0].cells if cell.strip()]
            wanted = [name.casefold() for name in options.columns if name]
            if first != wanted and sorted(first) == sorted(wanted):
                self._fail(self._line(records[0]), "the header has another order than columns. Leave columns out")
            return 0 if first == wanted else None
        known = [self._known(record.cells) for record in records[:_TITLE_ROWS]]
        index = known.index(max(known))
        # A row above the column names counts as a title only if it has too few values to be a record.
        if any(filled(record) * 2 > filled(records[index]) for record in records[:index]):
            if is_below_title(records, index, has_names=True):
                self._ask_for_line(records[0], "this may be a title or a record", records[index])
            self._fail(
                self._line(records[0]),
                f"the column names are on line {self._line(records[index])}, below rows that look like records. Move "
                "the names to the top, and delete any line that is not a record",
            )
        if not known[index]:
            self._check_is_not_title(records[0])
            start, *others = records[0].cells
            # Years and days may be column names, but seldom of the first column. Amounts never are.
            for cell in [start] if _FIGURE.fullmatch(start) else filter(_FRACTION.fullmatch, others):
                self._fail(
                    self._line(records[0]),
                    f"the header {'starts with' if cell == start else 'holds'} {cell[:40]!r}, like a record. Give the "
                    f"names in columns or, if this is the header, set header_line={self._line(records[0])}",
                )
            if self._row_spec is None and has_names_below(records):
                top, second = map(self._line, records[:2])
                self._fail(
                    second,
                    f"this row has words where the later ones have values, like a header. If line {top} is a title, "
                    f"set header_line={second}. If both lines are the header, also give the names in columns. If this "
                    f"row is a record, set header_line={top}",
                )
        return index

    def _check_is_not_title(self, first: Record) -> None:
        """Fail if most rows are wider than the first, starting with one that could be a header."""
        for delimiter in self._options.delimiter or DELIMITERS:
            records = self._records(replace(self.syntax, delimiter=delimiter))
            widths = Counter(len(record.cells) for record in records[1:])
            for width, count in widths.most_common(1):
                wide = next(index for index, record in enumerate(records) if index and len(record.cells) == width)
                if width > len(first.cells) and count * 2 > len(records) - 1 and is_below_title(records, wide):
                    doubt = f"it has {len(first.cells)} of the {width} columns, like a title"
                    if len(first.cells) == 1:
                        unused = "|" if delimiter == "\t" else "\t"
                        doubt += f". If the file has just this one column, set delimiter={unused!r}"
                    self._ask_for_line(first, doubt, records[wide])

    def _check_names(self, header: Record, records: list[Record]) -> None:
        line = self._line(header)
        rename = f"or give all the names in columns, with header_line={line}"
        for index, name in enumerate(self.names):
            if not name and any(cell.strip() for record in records for cell in record.cells[index : index + 1]):
                fuller = max(records[:_TITLE_ROWS], key=filled)
                if is_below_title([header, *records], records.index(fuller) + 1):
                    self._ask_for_line(header, f"column {index + 1} has values but no name", fuller)
                self._fail(line, f"column {index + 1} has values but no name. Name it, {rename}")
        for name, count in Counter(filter(None, self.names)).most_common(1):
            if count > 1:
                self._fail(line, f"{count} columns are named {name[:40]!r}. Rename one, {rename}")

    def _fit_width(self, records: list[Record]) -> None:
        """Allow for a trailing separator on the header alone, or on the rows alone.

        An extra empty cell in just some rows stays an error: a stray separator may have shifted their values.
        """
        named = max((index + 1 for index, name in enumerate(self.names) if name), default=0)
        widths = Counter(len(record.cells) for record in records if not "".join(record.cells[named:]).strip())
        for width, count in widths.most_common(1):
            if width >= named and nearly_all(count, len(records)):
                self.names = self.names[:named] + [""] * (width - named)

    def _line(self, record: Record) -> int:
        return self._above + record.first + 1

    def _ask_for_line(self, first: Record, doubt: str, better: Record) -> NoReturn:
        line, names = self._line(better), ", ".join(repr(cell[:20]) for cell in better.cells[:3])
        advice = f"If the column names of every file are on line {line} ({names}), set header_line={line}"
        self._fail(self._line(first), f"{doubt}. {advice}")

    def _fail(self, line: int, problem: str) -> NoReturn:
        raise InputError(f"{self.file.path}, line {line}: {problem}.")


def _is_close(rival: _Fit, best: _Fit) -> bool:
    """Whether a few odd rows could be all that puts `best` ahead."""
    if not rival.splits or rival.known_names < best.known_names:
        return False
    lead = best.even_rows - rival.even_rows
    if rival.even_rows == 1:  # It fits the first row alone.
        return lead == 0
    return lead <= 1 or (rival.width >= best.width and rival.even_rows >= lead)
