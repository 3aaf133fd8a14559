"""`ctx.session`. It has a module of its own because the ORM is slow to import, and most steps never need it."""

from typing import Any

from sqlalchemy import event, inspect
from sqlalchemy.orm import Session
from sqlalchemy.orm.attributes import flag_modified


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


@event.listens_for(StepSession, "persistent_to_transient")
def _links_are_new_again(session: Session, instance: Any) -> None:
    """A rolled-back object still takes its many-to-many rows for saved, so a second attempt would leave them out."""
    state = inspect(instance)
    for relationship in state.mapper.relationships:
        if relationship.secondary is not None and not relationship.viewonly and relationship.key in state.dict:
            flag_modified(instance, relationship.key)
