"""Bounds a page in bytes. Drivers fetch a whole result at once, so the sizes of the rows must be known beforehand."""

from typing import Any

import sqlalchemy as sa

from batch_celery.items.sql.keyset import Keyset, raw, stored_key

PAGE_BYTES = 8 << 20
_LOOK_AHEAD = 50_000
_SHORT_TEXT = 1000
_SMALL = (sa.Integer, sa.Numeric, sa.Float, sa.Boolean, sa.Date, sa.DateTime, sa.Time, sa.Interval, sa.Uuid, sa.Enum)


def page_ends(
    connection: sa.Connection, keyset: Keyset, after: Any, through: list[Any], page_size: int
) -> list[list[Any]]:
    """Some of the next keys at which a page must end, the nearest last. `through` ends the reading.

    Between two of them, the large rows take about `PAGE_BYTES`. A page of the other rows takes no more than that.
    """
    dialect = connection.dialect
    sizes = [_size(column, dialect) for column in keyset.statement.selected_columns if not _is_small(column.type)]
    if not sizes:
        return [through]
    size = sum(sizes[1:], sizes[0])
    keys = keyset.select(*keyset.labels()).order_by(*keyset.order())
    unread = keys.where(keyset.between(dialect, after, through))
    horizon = connection.execute(unread.offset(max(_LOOK_AHEAD, page_size)).limit(1)).first()
    last = through if horizon is None else stored_key(horizon)
    large = keys.where(keyset.between(dialect, after, last), size > PAGE_BYTES // page_size)
    ends, total = [], 0
    for *key, length in connection.execute(large.add_columns(raw(size).label("batch_size"))):
        if (total := total + length) >= PAGE_BYTES:
            ends.append(stored_key(key))
            total = 0
    return [last, *reversed(ends)]


def _is_small(kind: Any) -> bool:
    if isinstance(kind, _SMALL):
        return True
    if isinstance(kind, sa.TypeDecorator):
        return _is_small(kind.impl_instance)
    return isinstance(kind, sa.String) and 0 < (kind.length or 0) <= _SHORT_TEXT


def _size(column: Any, dialect: sa.Dialect) -> Any:
    if dialect.name != "postgresql":
        length = sa.func.length(column)
    elif isinstance(column.type, sa.LargeBinary):
        length = sa.func.octet_length(column)
    else:
        length = sa.func.octet_length(sa.cast(column, sa.Text))
    return sa.func.coalesce(length, 0, type_=sa.Integer)
