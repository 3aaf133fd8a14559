"""Finds and moves the sequences of a MariaDB table. MySQL has none."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Column
from batch_celery.items.sql.dialects.mysql import catalog
from batch_celery.items.sql.dialects.protocols import ColumnSequence

_NEXTVAL = re.compile(r"nextval\((`(?:[^`]|``)+`\.`(?:[^`]|``)+`)\)")


def find_sequences(
    connection: sa.Connection, table: sa.Table, columns: Mapping[str, Column], declared: Mapping[str, str]
) -> list[ColumnSequence]:
    sequences = dict(declared)
    for name, default in catalog.defaults(connection, table).items():
        if name in columns and (found := _NEXTVAL.fullmatch(default)):
            sequences[name] = found[1]
    return [_Sequence(columns[name], sequence) for name, sequence in sequences.items()]


@dataclass
class _Sequence:
    column: Column
    name: str

    def target(self, connection: sa.Connection, ids: list[int]) -> int:
        return max(ids)

    def move(self, connection: sa.Connection, target: int) -> None:
        # SETVAL ignores a value that the sequence has passed.
        connection.exec_driver_sql(f"SELECT SETVAL({self.name.replace('%', '%%')}, {target})", ())
