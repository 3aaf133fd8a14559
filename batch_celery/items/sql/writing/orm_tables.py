"""Gives the tables that a session writes the same checks as `TableWriter` gives its table."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import instance_state

from batch_celery.db.dialects import dialect_of
from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.writing.generated_ids import GeneratedIds
from batch_celery.items.sql.writing.sequences import Sequences
from batch_celery.runtime.chunk.pacing import weigh
from batch_celery.runtime.orm.plain_updates import BulkUpdater


class OrmTables:
    """Refuses a table that cannot roll back, and moves sequences past explicit ids. It sees cascaded objects too.

    With `generated`, the ids that new objects are given are added to it.
    """

    def __init__(self, generated: GeneratedIds | None) -> None:
        self._generated = generated
        self._session: Session | None = None
        self._sequences: dict[sa.Table, Sequences] = {}
        self._updaters: dict[sa.Table, BulkUpdater | None] = {}
        self._without_id: list[object] = []

    def watch(self, session: Session) -> None:
        if session is not self._session:
            self._session = session
            sa.event.listen(session, "before_flush", self._before_flush)
            sa.event.listen(session, "after_flush", self._after_flush)

    def check_merge(self, item: object) -> None:
        """Raise `IntegrityError` if merging this new object would replace a row whose id the step has generated."""
        assert self._session is not None and self._generated is not None
        if (serial := _serial(item)) is not None and (given := _value(item, serial)) is not None:
            self._session.flush()
            self._generated.check(serial, [given])

    def bulk_updater(self, connection: sa.Connection, mapper: Any) -> BulkUpdater | None:
        """Call this before updating the rows of a class without a flush."""
        if (table := mapper.persist_selectable) not in self._updaters:
            self._check_tables(connection, mapper)
            self._updaters[table] = table_dialect(connection).bulk_updater(connection, table)
        return self._updaters[table]

    def _check_tables(self, connection: sa.Connection, mapper: Any) -> None:
        links = [each.secondary for each in mapper.relationships if not each.viewonly]
        for table in (*mapper.tables, *links):
            if isinstance(table, sa.Table) and table not in self._sequences:
                dialect_of(connection).require_rollback(connection, table)
                self._sequences[table] = Sequences(connection, table)

    def _before_flush(self, session: Session, *_: object) -> None:
        connection, new = session.connection(), list(session.new)
        for kind in set(map(type, (*new, *session.dirty, *session.deleted))):
            self._check_tables(connection, sa.inspect(kind))
        if new:
            table_dialect(connection).limit_insert_size(connection, map(weigh, new))
        # One flush may insert objects with ids and then objects without, so the sequences are moved first.
        for table, ids in self._explicit_ids(new).items():
            self._sequences[table].advance(connection, ids)
        if self._generated is not None:
            self._without_id = [item for item in new if (c := _serial(item)) is not None and _value(item, c) is None]

    def _after_flush(self, *_: object) -> None:
        ranges = defaultdict(list)
        for item in self._without_id:
            if (serial := _serial(item)) is not None and (given := _value(item, serial)) is not None:
                ranges[serial].append([given, given])
        for serial, new in ranges.items():
            assert self._generated is not None
            self._generated.add(serial, new)

    def _explicit_ids(self, items: list[object]) -> dict[sa.Table, dict[Column, list[object]]]:
        ids: dict[sa.Table, dict[Column, list[object]]] = defaultdict(lambda: defaultdict(list))
        for item in items:
            mapper: Any = instance_state(item).mapper
            for table in filter(self._sequences.__contains__, mapper.tables):
                for column in filter(mapper.columns.contains_column, self._sequences[table].columns):
                    ids[table][column].append(_value(item, column))
        return ids


def _serial(item: object) -> Column | None:
    """The column in which the database generates the object's id, if it does."""
    return getattr(instance_state(item).mapper.base_mapper.local_table, "autoincrement_column", None)


def _value(item: object, column: Column) -> Any:
    """The object's value for a column. None if it has none, or if it has a SQL expression instead."""
    state = instance_state(item)
    value = state.dict.get(state.mapper.get_property_by_column(column).key)
    return None if isinstance(value, sa.ClauseElement) else value
