"""A wrapper whose alias is not part of the step's transaction. It reads on Django's own connection, and cannot write.

Such a write would commit by itself. A retry, a skip or a takeover would then repeat it, and the job would complete.
"""

import traceback
from collections.abc import Callable
from typing import Any

from batch_celery.runtime.transaction import statements

_MAY_REPEAT = ("logging", "django.core.cache.backends.db")


def is_refused_write(sql: Any, driver: Any) -> bool:
    """Whether the statement writes. Log handlers and the database cache may, since repeating that does no harm."""
    if not statements.writes(statements.text_of(sql, driver)):
        return False
    return not any(frame.f_globals.get("__name__") in _MAY_REPEAT for frame, _ in traceback.walk_stack(None))


class Outside:
    alias: str
    batch_participant: Any
    connection: Any
    atomic_blocks: list[Any]

    def _prepare_cursor(self, cursor: Any) -> Any:
        prepared = super()._prepare_cursor(cursor)  # type: ignore[misc]
        transaction, reason = self.batch_participant.transaction, self.batch_participant.verdicts[self.alias]

        def checking(send: Callable[..., Any]) -> Callable[..., Any]:
            def check_and_send(sql: Any, *rest: Any, **options: Any) -> Any:
                if is_refused_write(sql, self.connection):
                    raise transaction.refuse(
                        f"wrote to Django's database {self.alias!r} outside its transaction, so a retry or a restart "
                        f"could write the same rows twice. {reason} For a write that need not commit with the "
                        "checkpoint, use transaction.on_commit(), or a tasklet with transactional=False."
                    )
                return send(sql, *rest, **options)

            return check_and_send

        if not transaction.may_write_elsewhere:
            prepared.execute, prepared.executemany = checking(prepared.execute), checking(prepared.executemany)
        return prepared

    def on_commit(self, func: Callable[[], object], robust: bool = False) -> None:
        """Wait for the step's commit too. Django would call it at once, for work that may yet be undone."""
        participant = self.batch_participant
        if not callable(func):
            raise TypeError("on_commit()'s callback must be a callable.")
        if len(self.atomic_blocks) > participant.callers_blocks.get(self.alias, 0):
            super().on_commit(lambda: participant.on_commit(func))  # type: ignore[misc]
        else:
            participant.on_commit(func)
