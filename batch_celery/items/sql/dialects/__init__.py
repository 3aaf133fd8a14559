"""What differs between databases when users' tables are read and written.

To add a database, subclass `TableDialect` and list it here. What differs for the library's own connections is in
`batch_celery.db.dialects`.
"""

import sqlalchemy as sa

from batch_celery.items.sql.dialects.base import TableDialect
from batch_celery.items.sql.dialects.mysql import MySqlTables
from batch_celery.items.sql.dialects.postgresql import PostgreSqlTables
from batch_celery.items.sql.dialects.sqlite import SqliteTables

__all__ = ["TableDialect", "table_dialect"]

_DIALECTS: dict[str, TableDialect] = {
    "postgresql": PostgreSqlTables(),
    "mysql": MySqlTables(),
    "mariadb": MySqlTables(),
    "sqlite": SqliteTables(),
}


def table_dialect(source: sa.Connection | sa.Dialect) -> TableDialect:
    """The dialect of a connection, or the one that goes with a dialect of SQLAlchemy's."""
    return _DIALECTS[(source if isinstance(source, sa.Dialect) else source.dialect).name]
