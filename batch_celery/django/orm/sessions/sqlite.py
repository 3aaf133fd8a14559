"""Django's session on SQLite."""

import os
import re
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

from batch_celery.db.database import Database
from batch_celery.db.sql_text import FLAGS, STANDARD
from batch_celery.django.orm.sessions import Session, combined

_RECORDED = (
    *("create_function", "create_aggregate", "create_window_function", "create_collation"),
    *("enable_load_extension", "load_extension"),
)
# Those that can change what a statement means and can be set inside a transaction, each with the query that reads it.
_PRAGMAS = {"case_sensitive_like": "SELECT 'a' NOT LIKE 'A'", "recursive_triggers": "PRAGMA recursive_triggers"}
_PARAMETER = re.compile(rf"(?:{STANDARD.literals.pattern})|(?P<parameter>%s|%\(\w+\)s)", FLAGS)
_QUERY = re.compile(r"\s*(?:SELECT|WITH)\b", FLAGS)


class SQLiteSession(Session):
    def __init__(self, wrapper: Any, driver: Any) -> None:
        super().__init__(wrapper, driver)
        own = wrapper.connection
        self._calls: list[tuple[str, Any, Any]] = own.calls
        self._attached = [(file, name) for _, name, file in _rows(own, "PRAGMA database_list")[1:] if file]
        self._cursor_class = type(wrapper.create_cursor())
        self._declared: dict[str, list[str]] = {}
        djangos = {name: _rows(own, query)[0][0] for name, query in _PRAGMAS.items()}
        self.settings = {name: value for name, value in djangos.items() if value != _rows(driver, _PRAGMAS[name])[0][0]}

    @classmethod
    def may_be(cls, wrapper: Any, database: Database) -> bool:
        name = os.fspath(wrapper.settings_dict["NAME"])
        return not wrapper.is_in_memory_db() and (name.startswith("file:") or _is_same(name, database.url.database))

    @classmethod
    def with_own(cls, options: dict[str, Any]) -> dict[str, Any]:
        return options | {"factory": combined(_Recording, options.get("factory", sqlite3.Connection))}

    @classmethod
    def is_same_database(cls, wrapper: Any, driver: Any) -> bool:
        return _is_same(*(_rows(each, "PRAGMA database_list")[0][2] for each in (wrapper.connection, driver)))

    def cursor(self, driver: Any, name: str | None) -> Any:
        done = vars(driver).setdefault("django_calls", [])
        if not any(calls is self._calls for calls in done):
            driver.reads.set_aside()  # No function can be replaced while a statement is running.
            for method, arguments, options in self._calls:
                getattr(driver, method)(*arguments, **options)
            present = {row[1] for row in _rows(driver, "PRAGMA database_list")}
            for file, schema in self._attached:
                if schema not in present:
                    _rows(driver, "ATTACH ? AS ?", file, schema)
            done.append(self._calls)
        classes: list[Any] = [self._cursor_class, type(driver.cursor())]
        return driver.cursor(combined(*classes))

    def execute(self, cursor: Any, sql: Any, params: Any, *, is_raw: bool) -> Any:
        cursor.row_factory = None
        types = self._declared_types(cursor.connection, sql) if is_raw and _QUERY.match(sql) else []
        result = cursor.execute(sql, params)
        if any(converters := [sqlite3.converters.get(each) for each in types]):
            cursor.row_factory = lambda _, row: _converted(row, converters)
        if self.settings and cursor.description:
            cursor.set_aside()  # The rows are computed as they are fetched, and the settings are about to end.
        return result

    def swap(self, driver: Any, settings: dict[str, Any]) -> dict[str, Any]:
        before = {name: _rows(driver, _PRAGMAS[name])[0][0] for name in settings}
        driver.reads.set_aside()
        for name, value in settings.items():
            _rows(driver, f"PRAGMA {name} = {value}")
        return before

    def _declared_types(self, driver: Any, sql: str) -> list[str]:
        """The types of a query's columns. sqlite3 converts by them only on a connection that was opened to do so."""
        if sql not in self._declared:
            if len(self._declared) > 500:
                self._declared.clear()
            query = _PARAMETER.sub(lambda found: "NULL" if found["parameter"] else found[0], sql).replace("%%", "%")
            driver.reads.set_aside()
            try:
                _rows(driver, f"CREATE TEMP VIEW batch_celery_types AS {query}")
                try:
                    columns = _rows(driver, "PRAGMA temp.table_info(batch_celery_types)")
                finally:
                    _rows(driver, "DROP VIEW temp.batch_celery_types")
            except sqlite3.OperationalError:  # It is no plain query, or it is about to fail with its own error.
                return []
            self._declared[sql] = [re.split(r"[ (]", column[2])[0].upper() for column in columns]
        return self._declared[sql]


class _Recording(sqlite3.Connection):
    """Notes the functions that Django and the app define, since SQLite cannot be asked for their code."""

    calls: Sequence[tuple[str, Any, Any]] = ()


def _recorded(name: str) -> Callable[..., None]:
    def method(self: _Recording, *arguments: Any, **options: Any) -> None:
        getattr(super(_Recording, self), name)(*arguments, **options)
        self.calls = [*self.calls, (name, arguments, options)]

    return method


for _name in _RECORDED:
    setattr(_Recording, _name, _recorded(_name))


def _converted(row: Sequence[Any], converters: list[Any]) -> tuple[Any, ...]:
    return tuple(
        convert(value if isinstance(value, bytes) else str(value).encode()) if convert and value is not None else value
        for value, convert in zip(row, converters, strict=True)
    )


def _rows(connection: Any, query: str, *values: object) -> list[Any]:
    """A plain cursor, so that the statement does not count as the step's."""
    with closing(sqlite3.Cursor(connection)) as cursor:
        return cursor.execute(query, values).fetchall()


def _is_same(first: Any, second: Any) -> bool:
    with suppress(OSError):
        return os.path.samefile(first, second)
    return False
