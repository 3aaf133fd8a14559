"""What the library needs to know about a database."""

from typing import ClassVar

import sqlalchemy as sa

from batch_celery.db import sql_text


class Dialect:
    names: ClassVar[tuple[str, ...]]
    has_server: ClassVar[bool] = True
    has_one_writer: ClassVar[bool] = False
    has_notifications: ClassVar[bool] = False
    can_select_and_update_at_once: ClassVar[bool] = False
    reuses_rolled_back_ids: ClassVar[bool] = False
    begin_takes_write_lock: ClassVar[bool] = False
    _ends_transaction = sql_text.starting_with(sql_text.ENDS_TRANSACTION)

    def ends_transaction(self, statement: str) -> bool:
        return self._ends_transaction.match(statement) is not None

    def require_rollback(self, connection: sa.Connection, table: sa.Table) -> None:
        """Raise `StepError` if a write to the table could not be rolled back."""

    def guard_writes(self, connection: sa.Connection) -> None:
        """From now on, apply `require_rollback` to each table that the connection is about to write to."""
