"""Moves a column's sequence past the ids that are written explicitly, as AUTO_INCREMENT and SQLite do by themselves.

Sequences do not roll back. One that is moved before a chunk commits is therefore ahead of that chunk after any crash.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from batch_celery.errors import StepError
from batch_celery.items.sql.catalog import mysql_defaults, qualified_name

# setval() would undo the nextval() calls that others made since the sequence was read. So a short distance is covered
# by nextval(), and setval() only jumps further than others can get between two function calls.
_MOST_DRAWS = 10_000
_MOST_DRAWS_WITHOUT_SETVAL = 20_000_000  # A few seconds.

# An identity column owns its sequence. Others name it in a plain nextval() default, or in the `Table`.
# The columns of an updatable view go by the columns of the same name in its table.
_POSTGRESQL_SEQUENCES = sa.text(
    """WITH RECURSIVE tables (id) AS (
        SELECT to_regclass(:table)::oid
        UNION SELECT refobjid FROM tables JOIN pg_rewrite ON ev_class = id AND ev_type = '1'
        JOIN pg_depend ON classid = 'pg_rewrite'::regclass AND objid = pg_rewrite.oid
        WHERE refclassid = 'pg_class'::regclass AND pg_relation_is_updatable(id, false) > 0
    ), used (name, sequence) AS (
        SELECT attname::text, objid FROM tables JOIN pg_attribute ON attrelid = id
        JOIN pg_depend ON refclassid = 'pg_class'::regclass AND refobjid = id AND refobjsubid = attnum
        WHERE classid = 'pg_class'::regclass AND deptype = 'i'
        UNION SELECT attname::text, refobjid FROM tables JOIN pg_attribute ON attrelid = id
        JOIN pg_attrdef ON adrelid = id AND adnum = attnum
        JOIN pg_depend ON classid = 'pg_attrdef'::regclass AND objid = pg_attrdef.oid
        WHERE refclassid = 'pg_class'::regclass AND pg_get_expr(adbin, id) ~ '^nextval[(][^(]*regclass[)]$'
        UNION SELECT name, to_regclass(sequence)::oid
        FROM unnest(CAST(:columns AS text[]), CAST(:sequences AS text[])) AS declared (name, sequence)
    )
    SELECT name, seqrelid::regclass::text, seqrelid::bigint, seqincrement, seqmin, seqmax, seqstart, seqcache > 1,
        has_sequence_privilege(seqrelid, 'USAGE, SELECT'), has_sequence_privilege(seqrelid, 'USAGE, UPDATE'),
        has_sequence_privilege(seqrelid, 'UPDATE')
    FROM used JOIN pg_sequence ON seqrelid = sequence WHERE NOT seqcycle"""
)
# A jump is a whole number of steps, so a sequence of odd ids stays odd.
# The lock makes writers take turns. The error at the end releases it, so that it is not held until the commit.
_ADVANCE = """DO $$ DECLARE place numeric; BEGIN
    PERFORM pg_advisory_xact_lock(1650553955, {oid}::oid::int);
    {discard}
    place := CASE WHEN ({target} - {place}) / {step} <= {most} THEN {place}
        ELSE setval({oid}::oid, ({target} - mod({target} - {place}, {step}))::bigint) END;
    WHILE ({target} - place) / {step} > 0 LOOP place := nextval({oid}::oid); END LOOP;
    RAISE SQLSTATE 'BC000';
EXCEPTION WHEN SQLSTATE 'BC000' THEN NULL; END $$"""

_MARIADB_NEXTVAL = re.compile(r"nextval\((`(?:[^`]|``)+`\.`(?:[^`]|``)+`)\)")


class Sequences:
    """The sequences that fill a table's columns."""

    def __init__(self, connection: sa.Connection, table: sa.Table) -> None:
        self._sequences: list[_PostgresSequence | _MariaDbSequence] = []
        columns = {column.name: column for column in table.columns if not isinstance(column.type, sa.String)}
        declared = {
            name: qualified_name(connection, column.default)
            for name, column in columns.items()
            if isinstance(column.default, sa.Sequence) and not column.default.optional
        }
        if connection.dialect.name == "postgresql":
            names = {"table": qualified_name(connection, table), "columns": [*declared]}
            rows = connection.execute(_POSTGRESQL_SEQUENCES, names | {"sequences": [*declared.values()]})
            self._sequences += [_PostgresSequence(columns[name], *rest) for name, *rest in rows if name in columns]
        elif connection.dialect.supports_sequences:
            for name, default in mysql_defaults(connection, table).items():
                if name in columns and (found := _MARIADB_NEXTVAL.fullmatch(default)):
                    declared[name] = found[1]
            self._sequences += [_MariaDbSequence(columns[name], sequence) for name, sequence in declared.items()]
        self.columns = {each.column for each in self._sequences}

    def advance(self, connection: sa.Connection, ids: Mapping[sa.Column[Any], Sequence[Any]]) -> None:
        """Move the sequences past these ids now."""
        with self.passing(connection, ids):
            pass

    @contextmanager
    def passing(self, connection: sa.Connection, ids: Mapping[sa.Column[Any], Sequence[Any]]) -> Iterator[None]:
        """Wrap the statement that writes these ids. If it succeeds, no sequence will give them out. None moves back."""
        moves = []
        for sequence in self._sequences:
            numbers = [int(each) for each in ids.get(sequence.column, ()) if each is not None]
            if numbers and (target := sequence.target(connection, numbers)) is not None:
                moves.append((sequence, target))
        yield  # A rejected row may have a wild id, which must not use the sequence up.
        for sequence, target in moves:
            sequence.move(connection, target)


@dataclass
class _MariaDbSequence:
    column: sa.Column[Any]
    name: str

    def target(self, connection: sa.Connection, ids: list[int]) -> int:
        return max(ids)

    def move(self, connection: sa.Connection, target: int) -> None:
        # SETVAL ignores a value that the sequence has passed.
        connection.exec_driver_sql(f"SELECT SETVAL({self.name.replace('%', '%%')}, {target})", ())


@dataclass
class _PostgresSequence:
    column: sa.Column[Any]
    name: str
    oid: int
    step: int
    lowest: int
    highest: int
    start: int
    is_cached: bool
    may_read: bool
    may_draw: bool
    may_set: bool
    passed: int | None = None
    """An id that needs no further move."""

    def target(self, connection: sa.Connection, ids: list[int]) -> int | None:
        """The id to move to, if any. Raises `StepError` if a move is needed and not allowed."""
        furthest = max if self.step > 0 else min
        target = furthest(ids)
        if not self.lowest <= target <= self.highest:
            within = [each for each in ids if self.lowest <= each <= self.highest]
            return self.target(connection, within) if within else None
        if self.passed is not None and furthest(target, self.passed) == self.passed:
            return None
        if self.may_set or self._can_draw_up_to(connection, target):
            return target
        if self._is_harmless(connection, target):
            return None
        role = connection.scalar(sa.text("SELECT quote_ident(current_user)"))
        raise StepError(
            f"An item has the {self.column.name} {target} for {self.column.table.name!r}, but the role {role} may not "
            f"move the sequence {self.name} past it, so later inserts would fail. "
            f"Run GRANT USAGE, UPDATE ON SEQUENCE {self.name} TO {role}, then restart."
        )

    def move(self, connection: sa.Connection, target: int) -> None:
        # A sequence that has not been used since its start has no last value.
        last = f"pg_sequence_last_value({self.oid}::oid)" if self.may_read else "NULL"
        statement = _ADVANCE.format(
            oid=self.oid,
            target=f"({target})",
            step=f"({self.step})",
            place=f"coalesce({last}, nextval({self.oid}::oid))::numeric",
            most=_MOST_DRAWS if self.may_set else "'Infinity'::float",
            discard="DISCARD SEQUENCES;" if self.is_cached else "",
        )
        connection.exec_driver_sql(statement)
        self.passed = target

    def _can_draw_up_to(self, connection: sa.Connection, target: int) -> bool:
        if not self.may_draw:
            return False
        last = self._last_value(connection)
        return (target - (self.start if last is None else last)) / self.step <= _MOST_DRAWS_WITHOUT_SETVAL

    def _is_harmless(self, connection: sa.Connection, target: int) -> bool:
        """Whether the sequence is past the id, or the table has it already, as when an upsert only updates rows."""
        if (last := self._last_value(connection)) is not None and (target - last) * self.step <= 0:
            return True
        place = (qualified_name(connection, self.column.table), self.column.name)
        if not connection.scalar(sa.select(sa.func.has_column_privilege(*place, "SELECT"))):
            return False
        beyond = self.column >= target if self.step > 0 else self.column <= target
        return bool(connection.scalar(sa.select(sa.exists().where(beyond))))

    def _last_value(self, connection: sa.Connection) -> int | None:
        return connection.scalar(sa.text(f"SELECT pg_sequence_last_value({self.oid}::oid)")) if self.may_read else None
