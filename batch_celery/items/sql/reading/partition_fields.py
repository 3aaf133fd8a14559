"""Which fields of a `SqlReader`'s items keep its partitions apart."""

from __future__ import annotations

from collections.abc import Mapping

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Expression, Select
from batch_celery.items.sql.dialects import table_dialect
from batch_celery.items.sql.partitioners import ranged_columns
from batch_celery.items.sql.reading.keyset import Keyset
from batch_celery.items.sql.reading.selects import field_name, source_columns
from batch_celery.items.sql.reading.stored import ColumnRange, KeyShare


def disjoint_fields(keyset: Keyset, partition: Mapping[str, object]) -> list[list[str]]:
    """What `Reader.partition_keys` gives."""
    if (share := KeyShare.find(partition)) is not None:
        # Version 0.1.0 ended a share at a value of the whole key, so rows with equal named keys may be in two.
        size = min(len(end or keyset.keys) for end in (share.start.after, share.start.through))
        groups = [[key.column for key in keyset.keys[:size]]]
    elif (column := range_column(keyset, partition)) is not None:
        groups = [[column]]
    else:
        groups = [[column] for column in ranged_columns(keyset.statement)]
    if not groups:
        return []
    groups.append(keyset.identity)
    fields = [[field_name(keyset.statement, column) for column in group] for group in groups if group]
    return [list(group) for group in dict.fromkeys(map(tuple, fields)) if all(group)]


def loose_collations(connection: sa.Connection, statement: Select) -> dict[str, str]:
    """What `Reader.key_collations` gives."""
    found: dict[str, str] = {}
    for table in {each.table for each in source_columns(statement) if isinstance(each.table, sa.Table)}:
        loose = table_dialect(connection).loose_collations(connection, table)
        found |= {field_name(statement, each): loose[each.name] for each in table.c if each.name in loose}
    return found


def range_column(keyset: Keyset, partition: Mapping[str, object]) -> Expression | None:
    """The select's own column by which `key_ranges` or `date_ranges` cut the rows, if any."""
    if (bounds := ColumnRange.find(partition)) is None:
        return None
    return next((each for each in source_columns(keyset.statement) if str(each) == bounds.column_name), None)
