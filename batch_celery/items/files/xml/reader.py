"""Reads the records of XML files."""

from __future__ import annotations

import struct
import tempfile
from collections.abc import Mapping, Sequence
from typing import IO, NamedTuple, Self, Unpack
from xml.etree import ElementTree

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.control import Control
from batch_celery.items.files.file_reader import FileReader
from batch_celery.items.files.file_source import MAX_RECORD_SIZE
from batch_celery.items.files.layouts import Faults, Layout
from batch_celery.items.files.rendering import RenderedFile, Spool
from batch_celery.items.files.rows import RowType
from batch_celery.items.files.storage.base import OpenFile
from batch_celery.items.files.storage.settings import Paths, StorageOptions
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.files.xml.ancestors import targets_of
from batch_celery.items.files.xml.decoding import utf8_blocks
from batch_celery.items.files.xml.ends import EndElements, EndPaths, Place, StatedTotals
from batch_celery.items.files.xml.fields import Binding, Shape
from batch_celery.items.files.xml.names import Outline, RecordPath, show
from batch_celery.items.files.xml.splitting import LINE_END, Splitter
from batch_celery.items.files.xml.tags import end_tags
from batch_celery.items.values import Formats
from batch_celery.model.item_protocols import Late
from batch_celery.model.text import suggest

XML_FRAMING = "XML records"

_LINE = struct.Struct("Q")


class _Details(NamedTuple):
    outline: Outline
    lines: Spool
    """The line of each record in the file. They are not in the rendering, since a mend further up would change them."""
    stated: StatedTotals


class _Levels(NamedTuple):
    """The ancestors that the fields lead up to. Each line has its own, apart from the root, which is in the header."""

    in_line: int = 0
    has_root: bool = False


class XmlReader(FileReader):
    """Reads the elements named `record`, typed by `row`: a dataclass, a pydantic model or a mapping of names to types.

    A field is the child element or attribute of its name, or what a path such as "price/@currency" leads to. `paths`
    gives those by field. A path such as "../account" leads to what precedes the record in an ancestor. A name matches
    in any namespace, unless it has a prefix from `namespaces`. A list field collects repeated elements. A file with no
    records is refused unless `allow_empty` is set. `encoding` overrides what the file declares. The other options are
    those of `CsvReader`.
    """

    has_trailer_line = False

    def __init__(
        self,
        path: Late[Paths],
        record: str,
        row: RowType,
        *,
        paths: Mapping[str, str] | None = None,
        namespaces: Mapping[str, str] | None = None,
        allow_empty: bool = False,
        control: Control | None = None,
        encoding: str | None = None,
        ignore_extra: bool | None = None,
        date_format: str | None = None,
        decimal: str | None = None,
        max_record_size: int = MAX_RECORD_SIZE,
        **storage: Unpack[StorageOptions],
    ) -> None:
        # A line of the rendering is a little longer than its record. The splitter applies the user's limit.
        limit = max_record_size + MAX_RECORD_SIZE if max_record_size > 0 else max_record_size
        super().__init__(path, None, Formats(date_format, decimal), encoding or "utf-8", 0, limit, **storage)
        self.record = RecordPath.parse(record, namespaces or {})
        self.shape = Shape(row, paths or {}, namespaces or {})
        self.row_spec = self.shape.row_spec
        self._targets = targets_of((each.up, each.path) for each in self.shape.wanted if each.up)
        self._highest = max((each.up for each in self._targets), default=0)
        self.allow_empty, self.ignore_extra = allow_empty, ignore_extra
        self._given_encoding, self._longest_record = encoding, max_record_size
        self._use_control(control)
        self._ends = None if control is None else EndPaths(control, namespaces or {})
        self._places: tuple[Place, ...] = () if self._ends is None else tuple(dict.fromkeys(self._ends.places.values()))
        fields = [field.name for field in self.row_spec.fields]
        if control is not None and (unknown := [name for name in control.sums if name not in fields]):
            raise DefinitionError(f"control has a sum for {unknown[0]!r}, but the fields are {', '.join(fields)}.")

    def for_totals(self) -> Self:
        assert self.control is not None
        reader = super().for_totals()
        # A record that is bad in another field is still added up.
        reader.shape, reader.ignore_extra = self.shape.only(self.control.sums), True
        return reader

    def ends_of(self, file: TextFile, layout: Layout, end: int) -> EndElements:
        assert isinstance(file, RenderedFile) and self._ends is not None
        return EndElements(file.path, self._ends, file.details.outline, file.details.stated)

    def open_text(self, name: str) -> TextFile:
        options = self.record, self._given_encoding, self._longest_record, self._places, self._targets
        return RenderedFile(self.files.named(name), self._render, options)

    def layout(self, file: TextFile) -> Layout:
        assert isinstance(file, RenderedFile) and self.row_spec is not None
        framing = f"{XML_FRAMING} {self.record.text!r}, encoding={self._given_encoding!r}"
        if (outlines := self._outlines(file.path, file.details.outline)) is None:
            return _XmlLayout(None, framing, file.details.lines, None, _Levels())
        where = f"{file.path}: no <{self.record.steps[-1].local}>"
        binding = Binding(self.shape, outlines, self.formats, where, self.ignore_extra)
        binding.build = self.row_spec.build
        has_root = self._highest > 0 and self._highest == _record_depth(file.details.outline) - 1
        levels = _Levels(self._highest - has_root, has_root)
        return _XmlLayout(file.head()[1][0], framing, file.details.lines, binding, levels)

    def _render(self, source: OpenFile, out: IO[bytes]) -> _Details:
        with tempfile.TemporaryFile() as lines:
            stated = StatedTotals(self._places)

            def on_record(line: int) -> None:
                lines.write(_LINE.pack(line))

            splitter = Splitter(source.name, self.record, self._longest_record, out, on_record, stated, self._targets)
            splitter.split(utf8_blocks(source, self._given_encoding))
            return _Details(splitter.outline, Spool(lines), stated)

    def _outlines(self, path: str, document: Outline) -> list[Outline] | None:
        """What the records hold, then their parents, and so on. Fails unless `record` matches one kind of element."""
        elements = {place: below for place, below in document.walk() if not place[-1].is_attribute}
        found = {place: below for place, below in elements.items() if below.is_record}
        # A name that nearly matches shows that the file is not empty.
        if not found and self.allow_empty and not any(self.record.matches(each, loosely=True) for each in elements):
            return None
        if not found:
            likely = [place for place, below in elements.items() if below.children or below.attributes]
            hint = suggest(self.record.steps[-1].local, {place[-1].local for place in elements})
            uris = sorted({place[-1].namespace or "" for place in elements})
            spaces = f" Its namespaces are {uris[:5]}." if any(step.namespace for step in self.record.steps) else ""
            or_empty = "" if self.allow_empty else " or, if a file may have no records, set allow_empty=True"
            raise InputError(
                f"{path} has no element {self.record.text!r}.{hint} It has {show(likely or list(elements))}.{spaces} "
                f"Mend record{or_empty}."
            )
        is_nested = any(place[:length] in found for place in found for length in range(len(place)))
        if len(found) > 1 and (is_nested or not self.record.is_anywhere):
            everywhere = "" if is_nested else f" Or set record='//{self.record.text.lstrip('/')}' to read them all."
            raise InputError(
                f"{path} has elements {self.record.text!r} in several places: {show(list(found))}. Set record to the "
                f"path of one, with a / before it.{everywhere}"
            )
        levels = ({place[: len(place) - up]: None for place in found} for up in range(self._highest + 1))
        return [Outline.union(elements[place] for place in level) for level in levels]


def _record_depth(document: Outline) -> int:
    return next(len(place) for place, below in document.walk() if below.is_record)


class _XmlLayout(Layout):
    def __init__(
        self, header: str | None, framing: str, lines: Spool, binding: Binding | None, levels: _Levels
    ) -> None:
        super().__init__(len((header or "").encode()), 2, (header or "").rstrip("\n") or None)
        self._framing, self._lines, self._binding = framing, lines, binding
        self._enclosing = levels.in_line
        self._root = ElementTree.fromstring(header + end_tags(header)) if header and levels.has_root else None

    def framing(self) -> str:
        return self._framing

    def as_shown(self, data: bytes) -> str:
        return data.rstrip(b"\n").replace(LINE_END, b"\n").decode()

    def source_line(self, line: int) -> int:
        # A mended file may have lost the record that was on this line of the rendering. Its last one is then nearest.
        offset = min((line - self.line) * _LINE.size, self._lines.size - _LINE.size)
        return 1 if offset < 0 else int(_LINE.unpack(self._lines.read_at(offset, _LINE.size))[0])

    def place(self, line: int) -> str:
        # Many files are a single line.
        return f"line {self.source_line(line)}, record {line - self.line + 1}"

    def parse(self, data: bytes, faults: Faults) -> Sequence[object]:
        assert self._binding is not None
        elements = []
        for index, record in enumerate(data.splitlines()):
            try:
                elements.append(ElementTree.fromstring(record.replace(LINE_END, b"\n")))
            except ElementTree.ParseError:
                # The whole file is well formed. But in an attribute, Expat passes over an entity that it does not know.
                faults[index] = ValueError("an entity is declared outside the file. Write the character itself")
                elements.append(ElementTree.Element("bad"))
        return self._binding.items(self._levels(elements), faults)

    def _levels(self, lines: list[ElementTree.Element]) -> list[list[ElementTree.Element]]:
        """The records, then the parent of each, and so on. In a line, each is the last child of the one above."""
        levels = [lines]
        for _ in range(self._enclosing):
            levels.insert(0, [each[-1] if len(each) else each for each in levels[0]])
        return levels if self._root is None else [*levels, [self._root] * len(lines)]
