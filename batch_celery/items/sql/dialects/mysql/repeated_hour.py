"""Tells apart the times in the hour that occurs twice when daylight saving ends.

MySQL returns a TIMESTAMP as local time without its offset, so two different moments can look the same. A reader
therefore reads and compares such a column as seconds since 1970. The SQL for that is here. It is used only for the
columns that `timestamp_columns` has found.
"""

from collections.abc import Sequence
from decimal import Decimal

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Condition, Expression, Select

_TIMESTAMP_TYPE_CODE = 7
_NEVER_TIMESTAMP = (sa.Integer, sa.Numeric, sa.Float, sa.Boolean, sa.String, sa.Uuid, sa.Date)
_LONGEST_CLOCK_CHANGE = 2 * 3600


def timestamp_columns(connection: sa.Connection, rows: Select, columns: Sequence[Expression]) -> set[Expression]:
    """Those of a select's columns that are a TIMESTAMP. The server is asked, as a model may declare one as DateTime."""
    unsure = [column for column in columns if not isinstance(column.type, _NEVER_TIMESTAMP)]
    if not unsure:
        return set()
    select = rows.with_only_columns(*(column.label(None) for column in unsure), maintain_column_froms=True)
    with connection.execute(select.limit(0)) as result:
        codes = [each[1] for each in result.cursor.description]
    return {column for column, code in zip(unsure, codes, strict=True) if code == _TIMESTAMP_TYPE_CODE}


def seconds(column: Expression) -> Expression:
    """A TIMESTAMP as seconds since 1970. MariaDB gives NULL for the zero date. That sorts first, so it becomes 0."""
    return sa.case((column.is_not(None), sa.func.coalesce(sa.func.unix_timestamp(column), 0)))


def is_second_occurrence(column: Expression) -> Condition:
    """Whether the same local time stands for an earlier moment too. Then its text parses to that other moment."""
    return sa.func.unix_timestamp(column) != sa.func.unix_timestamp(sa.func.concat(column))


def index_bound(column: Expression, moment: int | Decimal, *, later: bool) -> Condition:
    """A condition to add to one on `seconds`, which no index can serve.

    With `later`, it holds for all rows from `moment` on, and otherwise for all rows up to it. Near a change of the
    clocks, it holds for some more rows.
    """
    if moment < _LONGEST_CLOCK_CHANGE:
        return sa.true()
    shift = _LONGEST_CLOCK_CHANGE if later else -_LONGEST_CLOCK_CHANGE
    clock = sa.func.from_unixtime(moment)
    # The same moment as local time, using the offset that the zone has a little later, or had a little earlier.
    other = sa.func.timestampadd(sa.text("SECOND"), -shift, sa.func.from_unixtime(moment + shift))
    bound = (sa.func.least if later else sa.func.greatest)(clock, sa.func.coalesce(other, clock))
    condition: Condition = column >= bound if later else column <= bound
    return condition
