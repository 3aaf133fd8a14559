"""Money is in cents. Each instance of the job keeps to the rows of its own `run`."""

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData()


def _table(name: str, *columns: sa.Column[Any]) -> sa.Table:
    run = sa.Column("run", sa.BigInteger, primary_key=True, autoincrement=False)
    return sa.Table(name, metadata, run, sa.Column("reference", sa.String(32), primary_key=True), *columns)


ledger = _table("reconcile_ledger", sa.Column("cents", sa.BigInteger, nullable=False))
statement = _table("reconcile_statement", sa.Column("cents", sa.BigInteger, nullable=False))
breaks = _table(
    "reconcile_breaks",
    sa.Column("kind", sa.String(32), nullable=False),
    sa.Column("ledger_cents", sa.BigInteger, nullable=False),
    sa.Column("bank_cents", sa.BigInteger, nullable=False),
)
