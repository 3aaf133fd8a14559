"""The settings of a reader of text files, and the work that needs no open reader."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Self

from batch_celery.errors import DefinitionError, InputError
from batch_celery.items.files.checks.left_out import check_header
from batch_celery.items.files.checks.many_files import check_alike
from batch_celery.items.files.layouts import Block, Layout, read_blocks
from batch_celery.items.files.rows import RowSpec, RowType
from batch_celery.items.files.scanning import scan
from batch_celery.items.files.spans import (
    Span,
)
from batch_celery.items.files.text_files import Paths, TextFile, own_files
from batch_celery.items.values import Formats
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late

MAX_RECORD_SIZE = 8 << 20


class FileSource:
    """Scans files and cuts them into blocks. It holds no position, so a restart can use it to read rows again."""

    block_size = 1 << 15
    allow_subtotals = drop_records = False
    skips_header = False
    """Whether the options say which line is the header. That line is then left out, whatever it holds."""

    def __init__(
        self, path: Late[Paths], row: RowType | None, formats: Formats, encoding: str, footer: int | None, limit: int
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
        self.row_spec = None if row is None else RowSpec(row)
        self.formats = formats
        self.encoding = encoding
        self.footer = footer
        self.max_record_size = limit

    def layout(self, file: TextFile) -> Layout:
        """Inspect the head of the file. Each format implements this."""
        raise NotImplementedError

    def with_fewer_markers(self) -> Sequence[Self]:
        """Copies of this reader without `escapechar`, `null` or both, since a restart may have added these options."""
        return ()

    def scan_files(self, ctx: StepContext, grid_size: int) -> list[Span]:
        """Check the files, and split them into about `grid_size` spans, with at least one for each file."""
        paths = own_files(self.path, ctx)
        sizes = [os.path.getsize(path) if os.path.isfile(path) else 0 for path in paths]
        total, spans = sum(sizes) or 1, []
        for path, size in zip(paths, sizes, strict=True):
            with closing(TextFile(path, self.encoding)) as file:
                spans += self.scan_file(file, max(1, round(grid_size * size / total)))
        check_alike(spans, self.encoding, self.layout)
        return spans

    def compare_files(self, paths: Sequence[str]) -> None:
        """Fail if `header_line` fits only some of these files, each of which gets its own partition."""
        if not self.skips_header:
            return
        spans = []
        for path in paths:
            # An unreadable file should fail only its own partition.
            with suppress(InputError), closing(TextFile(path, self.encoding)) as file:
                spans += self.scan_file(file, 1)
        check_alike(spans, self.encoding, self.layout)

    def scan_file(self, file: TextFile, parts: int) -> list[Span]:
        layout, limit = self.layout(file), self.max_record_size
        if self.skips_header and not self.drop_records:
            check_header(file.path, layout)
        spans = scan(
            file,
            layout,
            parts=parts,
            footer=self.footer,
            limit=limit,
            allow_subtotals=self.allow_subtotals,
            drop_records=self.drop_records,
        )
        return [span.with_formats(self.formats) for span in spans]

    def blocks_of(self, file: TextFile, layout: Layout, offset: int, line: int, end: int | None) -> Iterator[Block]:
        return read_blocks(file, layout, offset, line, end=end, size=self.block_size, limit=self.max_record_size)
