"""The questions that readers and writers ask of a database. A dialect overrides the answers that differ for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from decimal import Decimal
from typing import TYPE_CHECKING

import sqlalchemy as sa

from batch_celery.items.sql.aliases import Column, Expression, Select, SqlType
from batch_celery.items.sql.columns import Values
from batch_celery.items.sql.dialects.joined_columns import ColumnFetcher
from batch_celery.items.sql.dialects.protocols import BulkLoader, ColumnSequence, DirectInsert, TextCheck

if TYPE_CHECKING:
    from batch_celery.runtime.orm.plain_updates import BulkUpdater


class TableDialect:
    """A dialect has no state. One object serves every connection to its kind of database."""

    # Reading in the order of a key

    indexes_tuple_comparisons = True
    """Whether an index can serve `(a, b) > (1, 2)`."""

    def sorts_as_it_compares(self, sql_type: SqlType) -> bool:
        """Whether comparing with a value that was read agrees with ORDER BY. If not, the type cannot be a key."""
        is_single = isinstance(sql_type, sa.Float) and not isinstance(sql_type, sa.Double)
        return not (is_single or (isinstance(sql_type, sa.Enum) and sql_type.native_enum))

    def sorted_length(self, connection: sa.Connection, sql_type: SqlType) -> int | None:
        """How many characters of a value ORDER BY looks at, or None if it looks at all of them."""
        return None

    def local_time_columns(
        self, connection: sa.Connection, rows: Select, columns: Sequence[Expression]
    ) -> set[Expression]:
        """Those of a select's columns that store a moment, but return it as local time without its offset."""
        return set()

    def key_processor(self, type_code: object) -> Callable[[object], object] | None:
        """A function that makes the driver's values compare in Python as they do in SQL, if they need one."""
        return None

    def distinct_primary_keys(
        self, connection: sa.Connection, columns: Sequence[Expression]
    ) -> AbstractContextManager[None]:
        """Within this, primary keys that differ in SQL differ in Python too, so the ORM keeps their rows apart."""
        return nullcontext()

    def size_of(self, column: Expression) -> Expression:
        """SQL for roughly how many bytes a value has."""
        return sa.func.length(column)

    def column_fetcher(self, connection: sa.Connection, rows: Select) -> ColumnFetcher | None:
        """A way to fetch the pages of a select by column, if the dialect has one that is faster than by row."""
        return None

    # What SQLAlchemy does not know about a table. Columns are given by name.

    def loose_collations(self, connection: sa.Connection, table: sa.Table) -> dict[str, str]:
        """The collation of each column in which texts that differ in case, accents or trailing spaces are equal."""
        return {}

    def correct_types(
        self, connection: sa.Connection, table: sa.Table, reflected: dict[str, SqlType]
    ) -> dict[str, SqlType]:
        """The reflected types, with those replaced that SQLAlchemy gets wrong."""
        return reflected

    def stored_types(self, connection: sa.Connection, table: sa.Table) -> dict[str, SqlType]:
        """The types that the database has for the columns of a `Table` that the user declared. They may differ."""
        try:
            columns = sa.inspect(connection).get_columns(table.name, connection.schema_for_object(table))
        except sa.exc.NoSuchTableError:  # The step may yet create it.
            return {}
        return self.correct_types(connection, table, {column["name"]: column["type"] for column in columns})

    def unreflected_defaults(self, connection: sa.Connection, table: sa.Table) -> set[str]:
        """Columns that have a default, even if reflection shows none."""
        return set()

    def nullable_key_columns(self, connection: sa.Connection, table: sa.Table) -> set[str]:
        """The columns of the primary key in which the database would store NULL."""
        return set()

    def has_prefix_key(self, connection: sa.Connection, table: sa.Table) -> bool:
        """Whether a unique key covers only the first characters of a column."""
        return False

    def unlogged_since(self, connection: sa.Connection, table: sa.Table) -> str | None:
        """For a table that a server crash empties, a text that changes with each crash. None for any other table."""
        return None

    # What a column can hold

    stores_nan = False
    """Whether a number may be NaN or infinite."""
    stores_time_zones = False
    """Whether a type with `timezone=True` takes account of a value's offset."""
    stores_durations_as_time = False
    """Whether a TIME column takes a `timedelta`."""
    stores_exact_decimals = True
    """Whether a NUMERIC column enforces its scale. Without a scale but with a precision, it then holds integers."""
    clips_excess_whitespace = False
    """Whether a text that is too long only by its last tabs and line ends is clipped without an error."""

    def text_checks(
        self, connection: sa.Connection, table: sa.Table, texts: Mapping[str, SqlType]
    ) -> dict[str, TextCheck]:
        """A check for each of the text columns `texts` in which the database may change a value without an error."""
        return {}

    def fit_own_type(self, values: Sequence[object], sql_type: SqlType) -> Sequence[object]:
        """The values to send to one of this database's own types. Raises `UnfitValue` for one that it would change."""
        return values

    def fit_decimals(self, numbers: Sequence[Decimal | None], scale: int | None) -> Sequence[Decimal | None]:
        """The numbers to send to a NUMERIC column. Raises `UnfitValue` for one that would lose digits."""
        return numbers

    def is_default_decimal(self, sql_type: SqlType) -> bool:
        """Whether this type without decimal places is what the database makes of a plain NUMERIC."""
        return False

    def is_single_precision(self, sql_type: SqlType) -> bool:
        """Whether a float type has 4 bytes."""
        return isinstance(sql_type, sa.REAL)

    def fraction_digits(self, sql_type: SqlType) -> int:
        """How many decimal places of a second a time type keeps."""
        precision = getattr(sql_type, "precision", None)
        return 6 if precision is None else int(precision)

    def shifts_utc_times(self, connection: sa.Connection, sql_type: SqlType) -> bool:
        """Whether a UTC time that is sent without its offset would be taken for a time in another zone."""
        return False

    def element_type(self, sql_type: SqlType) -> SqlType | None:
        """The type of the values inside this type, such as the elements of an array."""
        return getattr(sql_type, "item_type", None)

    # Inserting

    generates_ids_above_highest = True
    """Whether a generated id is always higher than every id in the table."""
    upserts_on_any_unique_key = False
    """Whether `upsert` also updates a row that collides on a unique key other than the given one."""

    def replaces_zero_id(self, connection: sa.Connection) -> bool:
        """Whether the id 0 is replaced with a generated one."""
        return False

    def sequences(
        self, connection: sa.Connection, table: sa.Table, columns: Mapping[str, Column], declared: Mapping[str, str]
    ) -> list[ColumnSequence]:
        """The sequences of these columns. `declared` has the quoted names of those that the `Table` gives."""
        return []

    def bulk_loader(self, connection: sa.Connection, table: sa.Table) -> BulkLoader | None:
        return None

    def as_parameters(self, column: Values) -> Sequence[object]:
        """The values to give to SQLAlchemy's INSERT, with any replaced that a driver would change."""
        return column.values

    def direct_insert(self, connection: sa.Connection, table: sa.Table, keys: Sequence[str]) -> DirectInsert | None:
        """An INSERT of the columns with these keys, if the dialect has one that is faster than SQLAlchemy's."""
        return None

    def upsert(
        self, table: sa.Table, key: Sequence[Column], changed: Sequence[str], also_set: Mapping[str, object]
    ) -> sa.Insert | None:
        """A statement that inserts a row or updates the one with its key, if the database has such a statement.

        An update takes the `changed` columns from the new row, and gives the columns in `also_set` those values.
        """
        return None

    def direct_upsert(
        self,
        connection: sa.Connection,
        columns: Sequence[Column],
        key: Sequence[Column],
        changed: Sequence[str],
        also_set: Mapping[str, object],
    ) -> DirectInsert | None:
        """What `upsert` does for rows with these columns, if the dialect has a faster way than SQLAlchemy's."""
        return None

    def bulk_updater(self, connection: sa.Connection, table: sa.Table) -> BulkUpdater | None:
        return None

    def limit_insert_size(self, connection: sa.Connection, row_sizes: Iterable[int]) -> None:
        """Keep the ORM's next INSERTs, of rows with about these sizes in bytes, within what the server accepts."""
