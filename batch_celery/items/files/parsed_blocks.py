"""Says where the records of a parsed block are, for skips and errors."""

from __future__ import annotations

from dataclasses import dataclass

from batch_celery.errors import InputError
from batch_celery.items.files.layouts import Block, Layout, RecordIndex
from batch_celery.items.values import AmbiguousValue
from batch_celery.model.caching import cached_property
from batch_celery.model.item_protocols import BadRecord, Origin


@dataclass
class ParsedBlock:
    """A block that has been parsed. It locates records, and does not keep the items, so that those can be freed."""

    path: str
    layout: Layout
    block: Block
    count: int

    @cached_property
    def records(self) -> RecordIndex:
        return RecordIndex(self.block, self.layout, self.count)

    def origin(self, index: int) -> Origin:
        record, layout = self.records[index], self.layout
        header = layout.header and layout.as_shown(layout.header.encode())
        return Origin(self.path, layout.source_line(record.line), layout.as_shown(record.data), header)

    def error(self, index: int, fault: Exception) -> Exception:
        origin = self.origin(index)
        message = f"{self.path}, {self.layout.place(self.records[index].line)}: {str(fault).rstrip('.')}."
        is_about_record = isinstance(fault, ValueError) and not isinstance(fault, AmbiguousValue)
        return BadRecord(message, origin) if is_about_record else InputError(message)
