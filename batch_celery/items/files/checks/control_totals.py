"""Reads files once more before their first row is given, to compare them with their control totals."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from decimal import Decimal
from typing import Any, NoReturn, Protocol

from batch_celery.errors import InputError
from batch_celery.items.files.checks.ends import Ends
from batch_celery.items.files.control import Control, FromHeader, FromTrailer
from batch_celery.items.files.layouts import Block, Faults, Layout, RecordIndex
from batch_celery.items.files.spans import Span
from batch_celery.items.files.text_columns import BadValue
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.totals import Totals, exact_number, exact_sum
from batch_celery.items.values import Formats, parser
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import resolve


class _Reader(Protocol):
    """A `FileSource` that gives dicts."""

    formats: Formats

    def open_text(self, name: str) -> TextFile: ...
    def layout(self, file: TextFile) -> Layout: ...
    def blocks_of(self, file: TextFile, layout: Layout, offset: int, line: int, end: int | None) -> Iterator[Block]: ...
    def ends_of(self, file: TextFile, layout: Layout, end: int) -> Ends: ...


def check_control(reader: _Reader, control: Control, spans: Sequence[Span], ctx: StepContext | None) -> None:
    """`spans` cover whole files, less their headers and trailers. With no `ctx`, given totals are not checked."""
    ends = {span.path: span for span in spans}
    found = Totals.zero(control.sums)
    for last in ends.values():
        with closing(reader.open_text(last.path)) as file:
            file.expect(last.fingerprint)
            found += _FileCheck(reader, control, file).run(last.end)
    where = f"{spans[0].path} has" if len(ends) == 1 else f"{spans[0].path} and {len(ends) - 1} more files have"
    for name, expected in control.totals.items() if ctx is not None else ():
        if not isinstance(expected, FromHeader | FromTrailer):
            assert ctx is not None
            given: Any = resolve(expected, ctx)
            try:
                wanted = exact_number(given)
            except ValueError as error:
                raise InputError(f"The control total that is given for {name or 'the count'}: {error}.") from None
            _compare(where, name, found, wanted, "the control total is", control)


class _FileCheck:
    def __init__(self, reader: _Reader, control: Control, file: TextFile) -> None:
        self._reader, self._control, self._file = reader, control, file
        self._layout = layout = reader.layout(file)
        formats = replace(reader.formats, decimal=reader.formats.decimal or layout.guesses.get("decimal"))
        self._parse = parser(Decimal, formats)
        self._fields_seen: dict[str, None] = {}

    def run(self, end: int) -> Totals:
        """Check the totals that the file states, and return those that it has. Its items end at the offset `end`."""
        control, ends = self._control, self._reader.ends_of(self._file, self._layout, end)
        found = self._add_up(end)
        found = replace(found, count=ends.count(found.count))
        for name, expected in () if ends.is_export else control.totals.items():
            if isinstance(expected, FromHeader | FromTrailer):
                source = f"its {control.word_for(expected)} says"
                _compare(f"{self._file.path} has", name, found, ends.total(expected, self._number), source, control)
        return found

    def _add_up(self, end: int) -> Totals:
        layout, names = self._layout, list(self._control.sums)
        found = Totals.zero(names)
        for block in self._reader.blocks_of(self._file, layout, layout.start, layout.line, end):
            faults: Faults = {}
            items: Sequence[Any] = layout.parse(block.data, faults)
            for index, fault in sorted(faults.items()):
                # A bad record is still counted. It is in the sums too, if its amounts can be read.
                if isinstance(fault, InputError) or not all(_is_readable(name, fault) for name in names):
                    self._fail(block, index, fault)
            found += Totals(len(items), {name: self._sum(block, items, name) for name in names})
        if found.count and (missing := [name for name in names if name not in self._fields_seen]):
            raise InputError(f"control has a sum for {missing[0]!r}, but no item of {self._file.path} has that field.")
        return found

    def _sum(self, block: Block, items: Sequence[Any], name: str) -> int | Decimal:
        numbers = []
        for index, item in enumerate(items):
            if isinstance(item, Mapping) and name in item:
                self._fields_seen[name] = None
                try:
                    numbers.append(0 if item[name] is None or item[name] == "" else self._number(item[name]))
                except ValueError as error:
                    self._fail(block, index, ValueError(f"column {name!r}: {error}"))
        return exact_sum(numbers)

    def _number(self, value: object) -> int | Decimal:
        return exact_number(self._parse(value) if isinstance(value, str) else value)

    def _fail(self, block: Block, index: int, fault: Exception) -> NoReturn:
        raise InputError(
            f"{self._file.path}, {self._layout.place(RecordIndex(block, self._layout)[index].line)}: "
            f"{str(fault).rstrip('.')}. So the control totals cannot be checked. Mend the file, and restart."
        )


def _is_readable(name: str, fault: Exception) -> bool:
    if not (isinstance(fault, BadValue) and fault.fields):
        return False
    return fault.column != name and fault.fields.get(name, 0) is not None


def _compare(where: str, name: str | None, found: Totals, wanted: int | Decimal, source: str, control: Control) -> None:
    actual = found.count if name is None else found.sums[name]
    if actual == wanted:
        return
    advice = "Check that the file is complete and unchanged, and restart."
    if name is None and control.counts == "items" and control.codes and wanted - actual == len(control.codes):
        advice += " If its count always includes the header and the trailer, set counts='all'."
    elif name is not None and any(wanted * scale == actual or actual * scale == wanted for scale in (100, 1000)):
        advice += " If only the decimal places differ, give both numbers the same implied_decimals or type."
    what = f"{actual} records" if name is None else f"a sum of {actual} in {name!r}"
    raise InputError(f"{where} {what}, but {source} {wanted}. {advice}")
