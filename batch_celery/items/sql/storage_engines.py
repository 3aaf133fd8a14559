"""Refuses a MySQL table that cannot roll back. Each failed or repeated chunk would leave its rows in it."""

from __future__ import annotations

import re

import sqlalchemy as sa

from batch_celery.errors import StepError
from batch_celery.repository.columns import MYSQL

_ENGINE = sa.text(
    "SELECT t.table_type, t.engine, e.transactions FROM information_schema.tables t "
    "LEFT JOIN information_schema.engines e ON e.engine = t.engine "
    "WHERE t.table_schema = COALESCE(:schema, DATABASE()) AND t.table_name = :name"
)
_VIEW = sa.text(
    "SELECT view_definition FROM information_schema.views "
    "WHERE table_schema = COALESCE(:schema, DATABASE()) AND table_name = :name"
)
# The server stores a view with every table written as `schema`.`name`.
_QUALIFIED_NAME = re.compile(r"`((?:[^`]|``)+)`\.`((?:[^`]|``)+)`")


def require_rollback(connection: sa.Connection, table: sa.Table) -> None:
    """Raise `StepError` if the table, or one that it is a view of, has a storage engine without transactions."""
    if connection.dialect.name not in MYSQL:
        return
    places: list[tuple[str | None, str]] = [(connection.schema_for_object(table), table.name)]
    for schema, name in places:
        place = {"schema": schema, "name": name}
        kind, engine, transactions = connection.execute(_ENGINE, place).first() or (None, None, None)
        if kind == "VIEW":
            places += sorted(_tables_of(name, connection.scalar(_VIEW, place)).difference(places))
        elif transactions == "NO":
            behind = f", behind the view {table.name!r}," if (schema, name) != places[0] else ""
            raise StepError(
                f"Table {name!r}{behind} uses the {engine} engine, which cannot roll back. A chunk that fails would "
                f"be written twice. Run ALTER TABLE {connection.dialect.identifier_preparer.quote(name)} "
                "ENGINE=InnoDB, then restart."
            )


def _tables_of(view: str, definition: str | None) -> set[tuple[str, str]]:
    if not definition:
        raise StepError(
            f"This database user may not see the definition of the view {view!r}, so it is not known whether its "
            "table can roll back. Grant SELECT and SHOW VIEW on the view, or write to the table itself."
        )
    found = _QUALIFIED_NAME.findall(definition)
    return {(schema.replace("``", "`"), name.replace("``", "`")) for schema, name in found}
