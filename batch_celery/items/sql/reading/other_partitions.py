"""Notices that a job moved a row into another partition, when the user's own WHERE picks each partition's rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import sqlalchemy as sa
from sqlalchemy.sql import operators

from batch_celery.engine.partitions import other_values
from batch_celery.errors import InputError
from batch_celery.items.sql.aliases import Expression
from batch_celery.items.sql.reading.changed_keys import assigns_to
from batch_celery.items.sql.reading.keyset import Keyset
from batch_celery.model import codec
from batch_celery.model.context import StepContext
from batch_celery.runtime.context import claim_of

_ROWS_PER_QUERY = 500
_COMPARED_PARTITIONS = 3


class OtherPartitions:
    """`keyset_of` makes the select of a partition from its values and its name."""

    def __init__(
        self, ctx: StepContext, keyset: Keyset, keyset_of: Callable[[Mapping[str, object], str], Keyset]
    ) -> None:
        self._ctx, self._keyset, self._keyset_of = ctx, keyset, keyset_of
        self._sets_filter = assigns_to(_terms(keyset), in_any_table=not keyset.identity)
        self._updates: set[str] = set()
        self._may_move_rows: Callable[[str], bool] | None = None

    def before_statement(self, statement: str) -> None:
        if self._sets_filter(statement):
            self._updates.add(statement)

    def check(self, keys: Sequence[Sequence[object]]) -> None:
        """Raise `InputError` if a row that was read with one of these keys has left this partition for another."""
        updates, self._updates = self._updates, set()
        if not updates:
            return
        self._may_move_rows = self._may_move_rows or self._test_for_moving_updates()
        if not any(map(self._may_move_rows, updates)):
            return
        columns = [key.column for key in self._keyset.keys]
        places = [place for place, column in enumerate(columns) if column in set(self._keyset.identity or columns)]
        gone = {tuple(key[place] for place in places) for key in keys}
        gone -= self._selected(self._keyset, places, list(gone))
        for name, other in self._others(None) if gone else ():
            if other.names == self._keyset.names and (moved := self._selected(other, places, list(gone))):
                raise InputError(
                    f"The job moved the row {', '.join(map(str, moved.pop()))} from partition "
                    f"{self._ctx.partition_name!r} to {name!r}, which could then read it again. Partition by columns "
                    "that the job leaves alone, or give the select a WHERE that leaves out the rows that are done."
                )

    def _test_for_moving_updates(self) -> Callable[[str], bool]:
        """A test of whether a statement sets a column in a condition that differs between partitions.

        A condition that they all share, such as one on a status, cannot move a row from one to another.
        """
        others = [_terms(other) for _, other in self._others(_COMPARED_PARTITIONS)]
        own = [term for term in _terms(self._keyset) if not all(any(map(term.compare, each)) for each in others)]
        return assigns_to(own, in_any_table=not self._keyset.identity)

    def _others(self, limit: int | None) -> list[tuple[str, Keyset]]:
        with claim_of(self._ctx).reads.read() as connection:
            plan = other_values(connection, claim_of(self._ctx).unit, limit)
        return [(name, self._keyset_of(codec.loads(values), name)) for name, values in plan.items()]

    def _selected(self, keyset: Keyset, places: list[int], rows: list[tuple[object, ...]]) -> set[tuple[object, ...]]:
        keyset.timestamps = self._keyset.timestamps
        columns = [keyset.exact(keyset.keys[place].column) for place in places]
        found: set[tuple[object, ...]] = set()
        with self._ctx.read_connection() as connection:
            for start in range(0, len(rows), _ROWS_PER_QUERY):
                among = sa.tuple_(*columns).in_(rows[start : start + _ROWS_PER_QUERY])
                found.update(map(tuple, connection.execute(keyset.select(*columns).where(among))))
        return found


def _terms(keyset: Keyset) -> list[Expression]:
    """The conditions that the select's WHERE joins with AND."""
    if (where := keyset.statement.whereclause) is None:
        return []
    return list(where.clauses) if getattr(where, "operator", None) is operators.and_ else [where]
