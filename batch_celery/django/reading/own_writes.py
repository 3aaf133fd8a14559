"""Watches the statements with which a step writes to the tables that it reads."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import sqlalchemy as sa
from django.db import connections
from django.db.models import QuerySet
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler, SQLInsertCompiler, SQLUpdateCompiler

from batch_celery.django.queries import Rows, batches, is_same_database
from batch_celery.items.sql.reading.changed_keys import assigns_to


class OwnWrites:
    """`primary` is the alias whose rows are read, perhaps through a replica. `shared` are fields of other models.

    Before the ORM updates one of the model's own fields in `order`, `before_reorder` gets the rows that it will change.
    """

    def __init__(
        self,
        model: Any,
        primary: str,
        shared: Iterable[Any],
        order: Iterable[Any],
        before_reorder: Callable[[Rows], None],
    ) -> None:
        self._model, self._primary = model, primary
        self._sets_order, self._before_reorder = _assigns_to(order), before_reorder
        self._inserts = _statement(r"(?:INSERT|REPLACE)\b[\w\s]*?\bINTO", [model])
        self._updates = _statement("UPDATE", [model, *model._meta.all_parents])
        self._sets_primary_key, self._sets_shared = _assigns_to(model._meta.pk_fields), _assigns_to(shared)
        self._wrappers: list[tuple[Any, Callable[..., object]]] = []
        self._inserted: list[Any] = []
        self._is_noted = False
        """The running statement's rows are known. The step's connection reports it a second time."""
        self.updated_aliases: set[str] = set()
        self.has_set_primary_key = self.has_set_shared = self.has_unknown_inserts = False

    def watch(self, aliases: Iterable[str]) -> None:
        for alias in aliases:
            self._wrappers.append((connections[alias], wrapper := partial(self._execute, alias)))
            # Django removes a wrapper of the user's by taking the last one.
            connections[alias].execute_wrappers.insert(0, wrapper)

    def close(self) -> None:
        while self._wrappers:
            connection, wrapper = self._wrappers.pop()
            connection.execute_wrappers.remove(wrapper)

    def end_chunk(self) -> None:
        self.updated_aliases, self.has_set_shared = set(), False

    def take_inserted(self) -> list[Any]:
        """The primary keys of the rows that were inserted since the last call."""
        inserted, self._inserted = self._inserted, []
        keys = [each() for each in inserted]
        self.has_unknown_inserts |= not all(map(_is_value, keys))
        return list(filter(_is_value, keys))

    def note(self, alias: str, statement: str) -> None:
        """Note a statement whose rows are not known."""
        if self._is_noted:
            return
        if self._updates(statement):
            self.updated_aliases.add(alias)
            self.has_set_primary_key |= self._sets_primary_key(statement) and is_same_database(alias, self._primary)
        self.has_set_shared |= self._sets_shared(statement)
        self.has_unknown_inserts |= self._adds_rows(alias, statement)

    def _adds_rows(self, alias: str, statement: str) -> bool:
        return bool(self._inserts(statement)) and is_same_database(alias, self._primary)

    def _execute(self, alias: str, execute: Callable[..., object], statement: object, *rest: object) -> object:
        text = str(statement)
        is_reorder = self._updates(text) and self._sets_order(text) and is_same_database(alias, self._primary)
        if is_reorder and (update := _running_query(SQLUpdateCompiler)) is not None:
            self._before_reorder(QuerySet(update.model, update.chain(Query), alias))
        query = _running_query(SQLInsertCompiler) if self._adds_rows(alias, text) else None
        if query is None or (query.on_conflict and not all(_is_value(each.pk) for each in query.objs)):
            self.note(alias, text)
            return execute(statement, *rest)
        there = self._existing([each.pk for each in query.objs]) if query.on_conflict else set()
        new = [each for each in query.objs if not there or self._model._meta.pk.to_python(each.pk) not in there]
        self._is_noted = True
        try:
            result = execute(statement, *rest)
        finally:
            self._is_noted = False
        self._inserted += map(_key_getter, new)
        return result

    def _existing(self, keys: list[Any]) -> set[Any]:
        rows = self._model._base_manager.using(self._primary).values_list("pk", flat=True)
        return {key for batch in batches(keys, len(self._model._meta.pk_fields)) for key in rows.filter(pk__in=batch)}


def _running_query(compiler: type[SQLCompiler]) -> Any:
    """The ORM's query that is being sent, or None for raw SQL. Bulk writes show their rows to no signal or hook."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "execute_sql" and isinstance(caller := frame.f_locals.get("self"), compiler):
            return caller.query
        frame = frame.f_back
    return None


def _key_getter(instance: Any) -> Callable[[], object]:
    """A key that the database generates is set only after the statement."""
    key = instance.pk
    return (lambda: key) if _is_value(key) else (lambda: instance.pk)


def _is_value(key: object) -> bool:
    return key is not None and not hasattr(key, "resolve_expression")


def _statement(verb: str, models: list[Any]) -> Callable[[str], object]:
    tables = "|".join(re.escape(each._meta.db_table.strip('"`')) for each in models)
    return re.compile(rf"""\s*(?:/\*.*?\*/\s*)?{verb}\s+(?:\S+\.)?["`]?(?:{tables})\b""", re.IGNORECASE).match


def _assigns_to(fields: Iterable[Any]) -> Callable[[str], bool]:
    return assigns_to(sa.table(each.model._meta.db_table, sa.column(each.column)).c[0] for each in fields)
