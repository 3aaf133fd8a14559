"""Finding skipped items among any number of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from batch_celery.engine.units import partitions_of
from batch_celery.model.results import SkippedItem
from batch_celery.model.text import is_found_only_in_secrets, redact, redact_record, storable
from batch_celery.queries.execution_records import ExecutionRecord
from batch_celery.repository.columns import AnyRow
from batch_celery.repository.schema import SKIP_COLUMNS, skips, units

# The order of `celery batch skips`. NULL is replaced, since the databases differ in where they put it.
_FILE_ORDER = (
    skips.c.step_name,
    sa.func.coalesce(skips.c.source, ""),
    sa.func.coalesce(skips.c.line, 0),
    sa.func.coalesce(skips.c.partition_name, ""),
    skips.c.position,
    skips.c.id,
)
# A reader's errors all start with the file's path, which would make them all match.
_ERROR = sa.func.replace(skips.c.error, sa.func.coalesce(skips.c.source, ""), "", type_=sa.Text)
_SEARCHED = (skips.c.record, skips.c.item, _ERROR, skips.c.error_type, skips.c.partition_name)
_LINE = sa.func.coalesce(skips.c.line, skips.c.position)
_LONG = ("error", "item", "record", "header")
_MOST_DIGITS = 15
_ROWS_PER_QUERY = 1000


class Found(NamedTuple):
    ids: list[int]
    offset: int
    total: int


class Kinds(NamedTuple):
    """How many skips have each value."""

    step: Counter[str]
    source: Counter[str]
    error_type: Counter[str]


@dataclass(frozen=True)
class SkipSearch:
    """Among what an execution, and the ones that it continues, have skipped. An empty value matches everything."""

    record: ExecutionRecord
    step: str = ""
    source: str = ""
    error_type: str = ""
    text: str = ""
    """A part of the record, the item, the error or the partition's name, in any case. Or the number of a line.

    What a page hides is not found.
    """
    unit_id: int | None = None
    """One step execution, with its partitions, or one partition."""

    def page(self, connection: sa.Connection, size: int, offset: int) -> Found:
        """An offset past the end gives the last page."""
        every = self.ids(connection) if self.text else None
        counted = sa.select(sa.func.count()).where(*self._conditions())
        count = connection.execute(counted).scalar_one() if every is None else len(every)
        offset = offset if offset < count else max(0, count - 1) // size * size
        if every is None:
            return Found(list(connection.scalars(self._ordered().limit(size).offset(offset))), offset, count)
        return Found(every[offset : offset + size], offset, count)

    def ids(self, connection: sa.Connection, limit: int | None = None) -> list[int]:
        """In the order of the files and their lines, which is not that of the commits."""
        ids = list(connection.scalars(self._ordered().limit(None if self.text else limit)))
        texts, hidden = sa.select(skips.c.id, _LINE, skips.c.header, *_SEARCHED), set()
        for first in range(0, len(ids) if self.text else 0, _ROWS_PER_QUERY):
            rows = connection.execute(texts.where(skips.c.id.in_(ids[first : first + _ROWS_PER_QUERY])))
            hidden |= {row.id for row in rows if self._hides(row)}
        return [each for each in ids if each not in hidden][:limit]

    def items(
        self, connection: sa.Connection, ids: Sequence[int], characters: int | None = None
    ) -> dict[int, SkippedItem]:
        """By id, in the order of `ids`. With `characters`, only that much of each long text is fetched."""
        columns = [
            sa.func.substr(skips.c[name], 1, characters) if characters and name in _LONG else skips.c[name]
            for name in SKIP_COLUMNS.values()
        ]
        # Given the instance as well, SQLite would walk all of its skips.
        query = sa.select(skips.c.id, skips.c.instance_id, skips.c.execution_id, *columns).where(skips.c.id.in_(ids))
        found = {
            row.id: SkippedItem(*row[3:])
            for row in connection.execute(query)
            if row.instance_id == self.record.instance_id and row.execution_id <= self.record.id
        }
        return {each: found[each] for each in ids if each in found}

    def kinds(self, connection: sa.Connection) -> Kinds:
        """The values that are there to filter by, whatever this search has chosen."""
        keys = (skips.c.step_name, skips.c.source, skips.c.error_type)
        query = sa.select(sa.func.count(), *keys).where(*SkipSearch(self.record)._conditions()).group_by(*keys)
        found = Kinds(Counter(), Counter(), Counter())
        for count, *values in connection.execute(query):
            for counter, value in zip(found, values, strict=True):
                counter.update({} if value is None else {value: count})
        return found

    def _ordered(self) -> "sa.Select[int]":
        return sa.select(skips.c.id).where(*self._conditions()).order_by(*_FILE_ORDER)

    def _hides(self, row: AnyRow) -> bool:
        _, line, header, record, *others = (each or "" for each in row)
        shown = [redact_record(record, header), *map(redact, others)]
        return line != self._line() and is_found_only_in_secrets(_as_stored(self.text), [record, *others], shown)

    def _line(self) -> int | None:
        text = self.text
        return int(text) if text.isascii() and text.isdecimal() and len(text) <= _MOST_DIGITS else None

    def _conditions(self) -> list[sa.ColumnElement[bool]]:
        instance_id = self.record.instance_id
        conditions = [skips.c.instance_id == instance_id, skips.c.execution_id <= self.record.id]
        equal = {skips.c.step_name: self.step, skips.c.source: self.source, skips.c.error_type: self.error_type}
        conditions += [column == _as_stored(value) for column, value in equal.items() if value]
        if self.unit_id is not None:
            partitions = sa.select(units.c.id).where(partitions_of(instance_id, self.unit_id))
            conditions.append((skips.c.unit_id == self.unit_id) | skips.c.unit_id.in_(partitions))
        if text := self.text:
            places = [column.icontains(_as_stored(text), autoescape=True) for column in _SEARCHED]
            if (line := self._line()) is not None:
                places.append(_LINE.in_([line]))
            conditions.append(sa.or_(*places))
        return conditions


def _as_stored(text: str) -> str:
    return storable(text, len(text))
