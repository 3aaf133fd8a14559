"""Reads the rows of a SELECT as Arrow batches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from batch_celery.errors import DefinitionError
from batch_celery.items.arrow.sql_columns import ColumnPages, Page
from batch_celery.items.arrow.sql_types import sql_array, sql_field, unrounded
from batch_celery.items.reading import find_delivered
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.reading.page_ends import PAGE_BYTES
from batch_celery.items.sql.reading.pages import Pages
from batch_celery.items.sql.reading.selects import is_entity
from batch_celery.items.sql.reading.source import SourceOption
from batch_celery.items.sql.reading.stored import stored_key
from batch_celery.items.sql.sql_reader import SqlReader
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import BadRecord, BatchReader, Late

_PYTHON_ROWS = 2000
"""How many rows are held as Python objects at a time."""


class ArrowSqlReader(SqlReader, BatchReader):
    """A `SqlReader`, with all of its options, that gives record batches of up to `page_size` rows.

    Each column's Arrow type follows from its SQLAlchemy type. A row with a value that does not fit is a `BadRecord`.
    """

    def __init__(
        self, select: Late[sa.SelectBase], *, key: Any = (), page_size: int = 50_000, database: SourceOption = None
    ) -> None:
        super().__init__(select, key=key, page_size=page_size, database=database)

    def open(self, ctx: StepContext, checkpoint: Any) -> None:
        super().open(ctx, checkpoint)
        statement = self._keyset.statement
        if entity := next(filter(is_entity, statement.column_descriptions), None):
            raise DefinitionError(
                f"ArrowSqlReader reads columns, not {entity['name']} objects. Select the columns that you need, or "
                f"all of them with select({entity['name']}.__table__)."
            )
        self._sql_types = [column.type for column in statement.selected_columns]
        with self._source.connect() as connection:
            with connection.execute(statement.limit(0)) as result:
                named = zip(result.keys(), self._sql_types, strict=True)
            self._schema = pa.schema(sql_field(name, kind, table_dialect(connection)) for name, kind in named)
            self._by_column = ColumnPages.find(connection, self._keyset, self._moved.labels, self._schema)
        columns = map(sa.label, self._schema.names, map(unrounded, statement.selected_columns))
        self._row_keyset = replace(self._keyset, statement=self._keyset.select(*columns))
        self._by_row: Pages | None = None
        self._page = Page(pa.RecordBatch.from_pylist([], self._schema), [], {}, self._through is None)
        self._index = 0
        """The place of the next row in the page."""

    def read_batch(self, limit: int) -> pa.RecordBatch | None:
        self._check_keys()
        self._count.count_ahead(self._after)
        while self._index == len(self._page.rows):
            if self._page.is_last:
                return None
            self._page, self._index = self._fetch(), 0
        page, start = self._page, self._index
        if start in page.faults:
            self._advance(1)
            raise BadRecord(page.faults.pop(start), self._origin_of(page.tracked[start]))
        count = min(start + limit, len(page.rows), *page.faults) - start
        self._delivered.add(self._advance(count))
        return page.rows.slice(start, count)

    def _new_list(self) -> _Runs:
        return _Runs()

    def _advance(self, count: int) -> Sequence[Sequence[object]]:
        """Move past rows of the page, and return their tracking values."""
        tracked = self._page.tracked[self._index : self._index + count]
        self._index += count
        self._move_past(tracked, len(self._page.rows) - self._index if self._page.is_last else None)
        return tracked

    def _fetch(self) -> Page:
        """The rows that follow the last one read. It is safe to call this again after a failure."""
        assert self._through is not None
        if self._by_column is not None:
            with self._source.connect() as connection:
                page = self._by_column.fetch(connection, self._after, self._through, self.page_size)
            if page is not None:
                self._by_row = None
                return page
        size = min(self.page_size, _PYTHON_ROWS)
        pages = self._by_row or Pages(self._source, self._row_keyset, self._moved.labels, self._through, size)
        self._by_row = None  # After a failure, `pages` is past rows that nobody has read.
        page = self._convert_rows(pages)
        self._by_row = pages
        return page

    def _convert_rows(self, pages: Pages) -> Page:
        batches: list[pa.RecordBatch] = []
        tracked: list[Sequence[object]] = []
        faults: dict[int, str] = {}
        after, weight = self._after, 0
        while len(tracked) < self.page_size and weight < PAGE_BYTES:
            rows: list[Any] = []
            if not (taken := pages.take(rows, after, self.page_size - len(tracked))):
                break
            found: dict[int, str] = {}
            arrays = [
                sql_array(field, sql_type, [row[name] for row in rows], found)
                for name, field, sql_type in zip(self._schema.names, self._schema, self._sql_types, strict=True)
            ]
            batches.append(pa.RecordBatch.from_arrays(arrays, schema=self._schema))
            faults |= {len(tracked) + index: message for index, message in found.items()}
            tracked += taken
            after, weight = stored_key(self._key_of(tracked[-1])), weight + batches[-1].nbytes
        whole = pa.Table.from_batches(batches, self._schema).combine_chunks().to_batches()
        return Page(whole[0] if tracked else self._page.rows[:0], tracked, faults, pages.rows_left == 0)


class _Runs(Sequence[Any]):
    """Sequences one after another, without a copy of their entries."""

    def __init__(self) -> None:
        self._runs: list[Sequence[Any]] = []

    def add(self, run: Sequence[Any]) -> None:
        self._runs.append(run)

    def __len__(self) -> int:
        return sum(map(len, self._runs))

    def __getitem__(self, index: Any) -> Any:
        run, place = find_delivered(((run, 0, len(run)) for run in self._runs), index)
        return run[place]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._runs)
