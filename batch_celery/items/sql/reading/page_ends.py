"""Limits the bytes of a page. A driver fetches a whole result at once, so the database is asked for sizes first."""

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Expression, SqlType
from batch_celery.items.sql.dialects import TableDialect, table_dialect
from batch_celery.items.sql.reading.keyset import Keyset, raw
from batch_celery.items.sql.reading.stored import StoredKey, stored_key

PAGE_BYTES = 8 << 20
_ROWS_AHEAD = 50_000
_SHORT_TEXT = 1000
_SMALL = (sa.Integer, sa.Numeric, sa.Float, sa.Boolean, sa.Date, sa.DateTime, sa.Time, sa.Interval, sa.Uuid, sa.Enum)


def page_ends(
    connection: sa.Connection, keyset: Keyset, after: StoredKey | None, through: StoredKey, page_size: int
) -> list[StoredKey]:
    """The next few keys at which a page must end, the nearest last. The reader's last key is `through`.

    A row is large if `page_size` such rows would exceed `PAGE_BYTES`. The large rows between two of the keys add up
    to about `PAGE_BYTES`.
    """
    dialect = table_dialect(connection)
    sizes = [_size(column, dialect) for column in keyset.statement.selected_columns if not _is_small(column.type)]
    if not sizes:
        return [through]
    size = sum(sizes[1:], sizes[0])
    keys = keyset.select(*keyset.labels()).order_by(*keyset.order())
    unread = keys.where(keyset.between(dialect, after, through))
    furthest = connection.execute(unread.offset(max(_ROWS_AHEAD, page_size)).limit(1)).first()
    last = through if furthest is None else stored_key(furthest)
    large = keys.where(keyset.between(dialect, after, last), size > PAGE_BYTES // page_size)
    ends, total = [], 0
    for *key, length in connection.execute(large.add_columns(raw(size).label("batch_size"))):
        if (total := total + length) >= PAGE_BYTES:
            ends.append(stored_key(key))
            total = 0
    return [last, *reversed(ends)]


def _is_small(kind: SqlType) -> bool:
    if isinstance(kind, _SMALL):
        return True
    if isinstance(kind, sa.TypeDecorator):
        return _is_small(kind.impl_instance)
    return isinstance(kind, sa.String) and 0 < (kind.length or 0) <= _SHORT_TEXT


def _size(column: Expression, dialect: TableDialect) -> Expression:
    return sa.func.coalesce(dialect.size_of(column), 0, type_=sa.Integer)
