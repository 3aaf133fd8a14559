"""Finds the sequences of a PostgreSQL table, and moves them forward safely while other sessions use them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from batch_celery.errors import StepError
from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.dialects.names import qualified_name
from batch_celery.items.sql.dialects.protocols import ColumnSequence

# setval() could move a sequence back, if other sessions have called nextval() since we read it. So we cover a short
# distance by calling nextval(). We use setval() only for a distance that others cannot cover in that moment.
_MOST_NEXTVALS = 10_000
_MOST_NEXTVALS_WITHOUT_SETVAL = 20_000_000  # A few seconds.

# A column has a sequence if it is an identity column, if its default is a plain nextval(), or if the `Table` names one.
# A column of an updatable view has the sequence of the column with the same name in the view's table.
_SEQUENCES = sa.text(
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
# setval() moves by a multiple of the increment, so a sequence of odd ids stays odd.
# The lock lets one writer move the sequence at a time. Raising and catching an error at the end releases the lock,
# which would otherwise be held until the commit.
_ADVANCE = """DO $$ DECLARE place numeric; BEGIN
    PERFORM pg_advisory_xact_lock(1650553955, {oid}::oid::int);
    {discard}
    place := CASE WHEN ({target} - {place}) / {step} <= {most} THEN {place}
        ELSE setval({oid}::oid, ({target} - mod({target} - {place}, {step}))::bigint) END;
    WHILE ({target} - place) / {step} > 0 LOOP place := nextval({oid}::oid); END LOOP;
    RAISE SQLSTATE 'BC000';
EXCEPTION WHEN SQLSTATE 'BC000' THEN NULL; END $$"""


def find_sequences(
    connection: sa.Connection, table: sa.Table, columns: Mapping[str, Column], declared: Mapping[str, str]
) -> list[ColumnSequence]:
    names = {"table": qualified_name(connection, table), "columns": [*declared], "sequences": [*declared.values()]}
    return [_Sequence(columns[name], *rest) for name, *rest in connection.execute(_SEQUENCES, names) if name in columns]


@dataclass
class _Sequence:
    """The fields after `column` are in the order in which `_SEQUENCES` selects them."""

    column: Column
    name: str
    oid: int
    step: int
    lowest: int
    highest: int
    start: int
    is_cached: bool
    may_read: bool
    may_call_nextval: bool
    may_call_setval: bool
    passed: int | None = None
    """The id that this object last moved the sequence past."""

    def target(self, connection: sa.Connection, ids: list[int]) -> int | None:
        """The id to move to, if any. Raises `StepError` if a move is needed and not allowed."""
        furthest = max if self.step > 0 else min
        target = furthest(ids)
        if not self.lowest <= target <= self.highest:
            within = [each for each in ids if self.lowest <= each <= self.highest]
            return self.target(connection, within) if within else None
        if self.passed is not None and furthest(target, self.passed) == self.passed:
            return None
        if self.may_call_setval or self._can_reach_by_nextval(connection, target):
            return target
        if self._needs_no_move(connection, target):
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
            most=_MOST_NEXTVALS if self.may_call_setval else "'Infinity'::float",
            discard="DISCARD SEQUENCES;" if self.is_cached else "",
        )
        connection.exec_driver_sql(statement)
        self.passed = target

    def _can_reach_by_nextval(self, connection: sa.Connection, target: int) -> bool:
        if not self.may_call_nextval:
            return False
        last = self._last_value(connection)
        return (target - (self.start if last is None else last)) / self.step <= _MOST_NEXTVALS_WITHOUT_SETVAL

    def _needs_no_move(self, connection: sa.Connection, target: int) -> bool:
        """Whether the sequence is past the id, or the table is. That is so when an upsert only updates rows."""
        if (last := self._last_value(connection)) is not None and (target - last) * self.step <= 0:
            return True
        place = (qualified_name(connection, self.column.table), self.column.name)
        if not connection.scalar(sa.select(sa.func.has_column_privilege(*place, "SELECT"))):
            return False
        beyond = self.column >= target if self.step > 0 else self.column <= target
        return bool(connection.scalar(sa.select(sa.exists().where(beyond))))

    def _last_value(self, connection: sa.Connection) -> int | None:
        return connection.scalar(sa.text(f"SELECT pg_sequence_last_value({self.oid}::oid)")) if self.may_read else None
