"""`ctx.session`. It has a module of its own because the ORM is slow to import, and most steps never need it."""

from typing import Any

from sqlalchemy.orm import Session


class StepSession(Session):
    """Closing it keeps its work for the step's commit.

    An ordinary session would roll back to its savepoint, and so silently drop what `ctx.connection` wrote as well.
    """

    def close(self) -> None:
        if self.in_transaction() and self.is_active:
            self.commit()
        super().close()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if error is not None:
            self.rollback()
        self.close()

    def discard(self) -> None:
        super().close()
