"""The settings of a reader of text files, and the work that needs no open reader."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Self, Unpack

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.checks.control_totals import check_control
from batch_celery.items.files.checks.ends import EndRecords, Ends, no_record
from batch_celery.items.files.checks.left_out import check_header
from batch_celery.items.files.checks.many_files import check_alike
from batch_celery.items.files.control import Control
from batch_celery.items.files.layouts import Block, Layout, read_blocks
from batch_celery.items.files.rows import RowSpec, RowType
from batch_celery.items.files.scanning import scan
from batch_celery.items.files.spans import Span
from batch_celery.items.files.storage.finding import InputFiles
from batch_celery.items.files.storage.settings import Paths, Storage, StorageOptions
from batch_celery.items.files.text_files import TextFile
from batch_celery.items.values import Formats
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late

MAX_RECORD_SIZE = 8 << 20


class FileSource:
    """Scans files and cuts them into blocks. It holds no position, so a restart can use it to read rows again."""

    block_size = 1 << 17
    allow_subtotals = drop_records = False
    skips_header = False
    """Whether the options say which line is the header. That line is then left out, whatever it holds."""
    control: Control | None = None
    has_trailer_line = True
    """Whether a trailer is the last record of the text."""
    files: InputFiles
    """Set by `bound`, and by a reader's `open`."""

    def __init__(
        self,
        path: Late[Paths],
        row: RowType | None,
        formats: Formats,
        encoding: str,
        footer: int | None,
        limit: int,
        **storage: Unpack[StorageOptions],
    ) -> None:
        try:
            "text".encode(encoding)
        except LookupError:
            raise DefinitionError(f"There is no encoding {encoding!r}. Try 'utf-8', 'cp1252' or 'utf-16'.") from None
        if footer is not None and footer < 0:
            raise DefinitionError(f"footer is the number of rows to leave out at the end, so it cannot be {footer}.")
        if limit < 1:
            raise DefinitionError(f"max_record_size must be at least 1 byte, not {limit}.")
        self.path = self.local_files = path
        self.storage = Storage(**storage)
        self.row_spec = None if row is None else RowSpec(row)
        self.formats = formats
        self.encoding = encoding
        self.footer = footer
        self.max_record_size = limit

    def _use_control(self, control: Control | None) -> None:
        if not isinstance(control, Control | None):
            raise DefinitionError(f"control must be a Control(...), not {control!r:.80}.")
        self.control = control
        if control is not None and control.trailer is not None and self.has_trailer_line:
            self.footer = self.footer or 1

    def giving_dicts(self) -> Self:
        """A copy whose items are dicts of the parsed values, whatever the row type."""
        reader = copy.copy(self)
        reader.row_spec = self.row_spec and self.row_spec.giving_dicts()
        return reader

    def for_totals(self) -> Self:
        """A copy whose items are dicts with at least the fields that `control` adds up."""
        return self.giving_dicts()

    def ends_of(self, file: TextFile, layout: Layout, end: int) -> Ends:
        """The header and the trailer that `control` names. The file's items end at the offset `end`."""
        assert self.control is not None
        return EndRecords(self, self.control, file, layout, end)

    def code_of(self, layout: Layout, record: str) -> str:
        """A record's code, as `control` spells it. Each format that has codes implements this."""
        raise NotImplementedError

    def fields_of(self, layout: Layout, record: str) -> Mapping[str | int, object]:
        """The values of a header or a trailer record. Each format that has codes implements this."""
        raise NotImplementedError

    def bound(self, ctx: StepContext) -> Self:
        """A copy that can open the files of this running step."""
        reader = copy.copy(self)
        reader.files = InputFiles(self.path, self.storage, ctx)
        return reader

    def open_text(self, name: str) -> TextFile:
        """Every file of the reader is opened here."""
        return TextFile(self.files.named(name), self.encoding)

    def layout(self, file: TextFile) -> Layout:
        """Inspect the head of the file. Each format implements this."""
        raise NotImplementedError

    def source_line(self, name: str, line: int) -> int:
        """`Layout.source_line`, for a message about a file that is not open."""
        with closing(self.open_text(name)) as file:
            return self.layout(file).source_line(line)

    def with_fewer_markers(self) -> Sequence[Self]:
        """Copies of this reader without `escapechar`, `null` or both, since a restart may have added these options."""
        return ()

    def scan_files(self, grid_size: int) -> list[Span]:
        """Check the files, and split them into about `grid_size` spans, with at least one for each file."""
        inputs = self.files.own()
        sizes = [each.size() for each in inputs]
        total, spans = sum(sizes) or 1, []
        for each, size in zip(inputs, sizes, strict=True):
            with closing(self.open_text(each.name)) as file:
                spans += self.scan_file(file, max(1, round(grid_size * size / total)))
        check_alike(spans, self.open_text, self.layout)
        if self.control is not None:
            check_control(self.for_totals(), self.control, spans, self.files.ctx)
        return spans

    def compare_files(self, files: InputFiles, names: Sequence[str]) -> None:
        """Check files that each get a partition. Fail if `header_line` fits only some, or `control` not all."""
        reader, spans = copy.copy(self), []
        reader.files = files
        if self.control is not None:
            for name in names:
                with closing(reader.open_text(name)) as file:
                    check_control(reader.for_totals(), self.control, reader.scan_file(file, 1), None)
        if not self.skips_header:
            return
        for name in names:
            # An unreadable file should fail only its own partition.
            with suppress(InputError), closing(reader.open_text(name)) as file:
                spans += reader.scan_file(file, 1)
        check_alike(spans, reader.open_text, reader.layout)

    def scan_file(self, file: TextFile, parts: int) -> list[Span]:
        layout, limit = self.layout(file), self.max_record_size
        # Where a record has a code, `check_control` goes by that, and no guess is needed.
        header = self.control and self.control.header
        trailer = self.control.trailer if self.control is not None and self.footer else None
        if self.skips_header and not (self.drop_records or header):
            check_header(file.path, layout)
        if trailer and not any(
            layout.extents(each.data) for each in self.blocks_of(file, layout, layout.start, layout.line, None)
        ):
            raise no_record(file.path, "trailer", trailer, "")
        spans = scan(
            file,
            layout,
            parts=parts,
            footer=self.footer,
            limit=limit,
            allow_subtotals=self.allow_subtotals,
            drop_records=self.drop_records or (trailer is not None and self.footer == 1),
        )
        return [span.with_formats(self.formats) for span in spans]

    def blocks_of(self, file: TextFile, layout: Layout, offset: int, line: int, end: int | None) -> Iterator[Block]:
        return read_blocks(file, layout, offset, line, end=end, size=self.block_size, limit=self.max_record_size)
