"""Splits an XML file into its records, in one pass that also checks all of it.

The rendering has the tags that enclose the records on its first line. Each further line is one record as it stood in
the file, with the namespaces that it inherits, and within the ancestors that its fields lead up to. Checkpoints hold
offsets and digests of this text, so a job that has committed records cannot go on if their spelling changes.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import IO, NoReturn
from xml.parsers import expat

from batch_celery.errors import InputError
from batch_celery.items.files.xml.ancestors import Ancestors, Surroundings, Target
from batch_celery.items.files.xml.ends import StatedTotals
from batch_celery.items.files.xml.names import Outline, Path, RecordPath, found_name
from batch_celery.items.files.xml.tags import escaped, start_tags

LINE_END = b"\x1e"
"""Stands for a line end within a record. XML cannot hold this character."""

_MOST_NAMES = 100_000
_DEEPEST = 100
_TAG = re.compile(rb"""(<[^\s/>]+)(?:[^>"']|"[^"]*"|'[^']*')*+>""")
_ENTITY = re.compile(rb"&(?!#|(?:amp|lt|gt|quot|apos);)([^;]*);")
_CUT_OFF = {
    expat.errors.codes[each]
    for each in (
        expat.errors.XML_ERROR_NO_ELEMENTS,
        expat.errors.XML_ERROR_UNCLOSED_TOKEN,
        expat.errors.XML_ERROR_UNCLOSED_CDATA_SECTION,
    )
}


class Splitter:
    """Writes the rendering to `out`, and calls `on_record` with the line on which each record starts."""

    def __init__(
        self,
        path: str,
        record: RecordPath,
        limit: int,
        out: IO[bytes],
        on_record: Callable[[int], object],
        stated: StatedTotals,
        targets: frozenset[Target],
    ) -> None:
        self._ancestors = Ancestors(targets, self._fail) if targets else None
        self._stated = stated
        self._path, self._record, self._limit, self._out, self._on_record = path, record, limit, out, on_record
        self.outline = Outline()
        self._open = [self.outline]
        self._paths: dict[Outline, Path] = {self.outline: ()}
        self._names = 0
        self._namespaces: dict[str | None, list[tuple[str, int]]] = {}
        """For each prefix, the URIs that it has been given and the depths of the elements that gave them."""
        self._data, self._offset = b"", 0
        """The bytes that may still be needed, and where in the file they begin."""
        self._depth = self._start = self._line = 0
        """Those of the open record. The depth is 0 between records."""
        self._around: Surroundings | None = None
        self._default_above = ""
        """The namespace that the rendering gives the parent of the open record."""
        # Expat itself opens no file or URL, and no handler is set that would do so.
        parser = self._parser = expat.ParserCreate("utf-8", namespace_separator="}")
        parser.StartElementHandler, parser.EndElementHandler = self._enter, self._leave
        parser.StartNamespaceDeclHandler, parser.EndNamespaceDeclHandler = self._declare, self._undeclare
        parser.StartDoctypeDeclHandler, parser.SkippedEntityHandler = self._check_doctype, self._refuse_entity
        parser.CommentHandler = stated.add_comment

    def split(self, blocks: Iterable[bytes]) -> None:
        try:
            for block in blocks:
                self._data += block
                self._parser.Parse(block, False)
                needed = self._start if self._depth else max(self._offset, self._parser.CurrentByteIndex)
                self._data, self._offset = self._data[needed - self._offset :], needed
                if len(self._data) > self._limit + 2 * len(block):
                    self._refuse_size()
            self._parser.Parse(b"", True)
        except expat.ExpatError as error:
            raise InputError(f"{self._path}, line {error.lineno}: {self._explain(error)}.") from None

    def _explain(self, error: expat.ExpatError) -> str:
        inside = self._paths[self._open[-1]]
        if error.code in _CUT_OFF and inside:
            return f"the file ends inside <{inside[-1].local}>, so it is cut off. Fetch it again"
        if not self.outline.children and error.code in _CUT_OFF:
            return "the file has no XML element. Check the export that made it"
        problem = f"the XML is not well formed at column {error.offset + 1} ({expat.ErrorString(error.code)})"
        return f"{problem}. Mend the file. In text, & is written as &amp; and < as &lt;"

    def _enter(self, name: str, attributes: dict[str, str]) -> None:
        parent = self._open[-1]
        node = parent.children.get(name) or self._add(parent, name)
        if attributes and not node.attributes.issuperset(attributes):
            self._count_names(len(attributes.keys() - node.attributes))
            node.attributes.update(attributes)
        self._open.append(node)
        if self._depth:
            return
        parser = self._parser
        if node.is_record:
            self._depth, self._start, self._line = len(self._open), parser.CurrentByteIndex, parser.CurrentLineNumber
            parser.CharacterDataHandler = None
            return
        wants_text = self._stated.enter(self._paths[node], attributes)
        if self._ancestors is not None:
            if attributes:
                self._check_attributes()
            self._ancestors.enter(self._paths[node], attributes)
            wants_text |= self._ancestors.wants_text
        parser.CharacterDataHandler = self._add_text if wants_text else None

    def _leave(self, name: str) -> None:
        if len(self._open) == self._depth:
            self._write_record()
            self._depth = 0
        elif not self._depth:
            self._stated.leave()
            if (ancestors := self._ancestors) is not None:
                ancestors.leave()
            self._parser.CharacterDataHandler = self._add_text if ancestors and ancestors.wants_text else None
        self._open.pop()

    def _add_text(self, text: str) -> None:
        self._stated.add_text(text)
        if self._ancestors is not None:
            self._ancestors.add_text(text)

    def _check_attributes(self) -> None:
        """In an attribute, Expat passes over an entity that it does not know."""
        tag = _TAG.match(self._data, self._parser.CurrentByteIndex - self._offset)
        if tag and (entity := _ENTITY.search(tag[0])):
            self._refuse_entity(entity[1].decode(), False)

    def _add(self, parent: Outline, name: str) -> Outline:
        path = (*self._paths[parent], found_name(name))
        self._count_names(1)
        if len(path) > _DEEPEST:
            self._fail(f"elements are nested more than {_DEEPEST} deep. Check the export that made the file")
        node = parent.children[name] = Outline(self._record.matches(path))
        self._paths[node] = path
        return node

    def _count_names(self, more: int) -> None:
        self._names += more
        if self._names > _MOST_NAMES:
            self._fail(f"the file has more than {_MOST_NAMES:,} different names, so its records are not alike")

    def _write_record(self) -> None:
        data, start = self._data, self._start - self._offset
        tag = _TAG.match(data, start)
        assert tag is not None
        is_empty = tag[0].endswith(b"/>")
        end = tag.end() if is_empty else data.index(b">", self._parser.CurrentByteIndex - self._offset) + 1
        if end - start > self._limit:
            self._refuse_size()
        _, before, after = self._surroundings()
        inherited = self._inherited(data[start:end]) if self._namespaces else b""
        rest = data[tag.end(1) : end].replace(b"\n", LINE_END)
        self._out.write(b"".join((before, tag[1], inherited, rest, after, b"\n")))
        self._on_record(self._line)

    def _surroundings(self) -> Surroundings:
        """What encloses the open record. For the first record, this also writes the header."""
        if self._around is not None and self._ancestors is None:
            return self._around
        path = self._paths[self._open[-1]]
        if self._ancestors is None:
            around = Surroundings(start_tags(path[:-1], ""), b"", b"")
        else:
            around = self._ancestors.around(path)
        if self._around is None:
            self._out.write(f"{around.header}\n".encode())
        self._around, self._default_above = around, (path[-2].namespace or "") if path[:-1] else ""
        return around

    def _inherited(self, record: bytes) -> bytes:
        """The declarations that the record needs in order to stand alone, or below the header."""
        declarations = [] if self._namespaces.get(None) or not self._default_above else [' xmlns=""']
        for prefix, given in self._namespaces.items():
            if given and given[-1][1] < self._depth and (prefix is None or f"{prefix}:".encode() in record):
                declarations.append(f' xmlns{f":{prefix}" if prefix else ""}="{escaped(given[-1][0])}"')
        return "".join(declarations).encode()

    def _declare(self, prefix: str | None, uri: str | None) -> None:
        if prefix not in self._namespaces:
            self._count_names(1)
        self._namespaces.setdefault(prefix, []).append((uri or "", len(self._open) + 1))

    def _undeclare(self, prefix: str | None) -> None:
        self._namespaces[prefix].pop()

    def _check_doctype(self, name: str, system: str | None, public: str | None, has_declarations: bool) -> None:
        if has_declarations:
            self._fail(
                "the DOCTYPE has declarations of its own. They are never applied, since an entity can expand without "
                "limit or name a file on the worker. Ask for a file without them"
            )

    def _refuse_entity(self, name: str, is_parameter: bool) -> NoReturn:
        self._fail(f"&{name[:40]}; is declared outside the file, which is never read. Write the character itself")

    def _refuse_size(self) -> NoReturn:
        what = "the record" if self._depth else "a tag or comment"
        self._fail(
            f"{what} is longer than the limit of {self._limit:,} bytes. Check that record names the element that is "
            "repeated or, if it does, raise max_record_size",
            self._line if self._depth else None,
        )

    def _fail(self, problem: str, line: int | None = None) -> NoReturn:
        raise InputError(f"{self._path}, line {line or self._parser.CurrentLineNumber}: {problem}.")
