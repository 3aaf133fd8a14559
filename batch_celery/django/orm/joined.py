"""A wrapper whose alias is the step's database. To Django, the step looks like an outermost atomic() block."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from batch_celery.django.orm.cursor import StepCursor, djangos_way, driver_connection
from batch_celery.runtime.transaction.step_transaction import StepTransaction

# These read the driver connection's properties, and write nothing through it.
_ONLOOKERS = ("django.db.", "sentry_sdk.")
_ALONE = "Do that in a tasklet with transactional=False."


class AtomicState:
    """What Django keeps about atomic() blocks. Aliases of one database share it, as they share the connection."""

    def __init__(self, transaction: StepTransaction) -> None:
        self.transaction = transaction
        self.needs_rollback = False
        self.rollback_exc: BaseException | None = None
        self.savepoint_state = 0
        self.savepoint_ids: list[str | None] = []
        self.atomic_blocks = _Blocks(self)
        self.expired: set[str | None] = set()
        """The savepoints of blocks that were open when a transaction ended, as one around a reader's `yield` is."""

    def check(self) -> None:
        """Raise if Django has marked the whole transaction for rollback."""
        if self.needs_rollback:
            raise self.transaction.refuse(
                "went on after a database error or set_rollback(True), which spoils its whole transaction. Put "
                "`with transaction.atomic():` around the part that may fail, and catch the error outside that block."
            ) from self.rollback_exc

    def note_transaction_ended(self) -> None:
        self.expired = set(self.savepoint_ids)


class _Blocks(list[Any]):
    def __init__(self, state: AtomicState) -> None:
        self._state = state

    def append(self, block: Any) -> None:
        if block.durable:
            self._state.savepoint_ids.pop()
            raise self._state.transaction.refuse(
                "entered atomic(durable=True), but nothing in a step commits before its checkpoint does. Leave "
                "durable=True out, or call that code from a tasklet with transactional=False."
            )
        super().append(block)


def _shared(name: str) -> property:
    return property(
        lambda wrapper: getattr(wrapper.batch_participant.state, name),
        lambda wrapper, value: setattr(wrapper.batch_participant.state, name, value),
    )


def _fixed(value: object) -> property:
    return property(lambda wrapper: value, lambda wrapper, new: None)


class Joined:
    """A mixin for a wrapper. Its properties hide the state of Django's own connection, which stays in the instance."""

    alias: str
    batch_participant: Any

    in_atomic_block = _fixed(True)
    commit_on_exit = _fixed(True)
    autocommit = _fixed(False)
    closed_in_transaction = _fixed(False)
    errors_occurred = _fixed(False)
    needs_rollback = _shared("needs_rollback")
    rollback_exc = _shared("rollback_exc")
    savepoint_state = _shared("savepoint_state")
    savepoint_ids = _shared("savepoint_ids")
    atomic_blocks = _shared("atomic_blocks")

    @property
    def connection(self) -> Any:
        """The driver connection. What user code sends through it cannot be seen, so it counts as a write."""
        transaction = self.batch_participant.transaction
        may_write = not sys._getframe(1).f_globals.get("__name__", "").startswith(_ONLOOKERS)
        transaction.writes += may_write
        with self.wrap_database_errors, djangos_way():  # type: ignore[attr-defined]
            return driver_connection(transaction.connection if may_write else transaction.live())

    @property
    def run_on_commit(self) -> list[Any]:
        return [(set(), callback, True) for callback in self.batch_participant.transaction.commit_callbacks]

    @run_on_commit.setter
    def run_on_commit(self, kept: list[Any]) -> None:
        """Django drops the callbacks of a savepoint that it has rolled back to. The step has done that already."""

    @property
    def Database(self) -> Any:
        return self.batch_participant.transaction.database.engine.dialect.loaded_dbapi

    def ensure_connection(self) -> None:
        """The step connects, reconnects and disconnects by itself."""

    connect = close = close_if_unusable_or_obsolete = close_if_health_check_failed = ensure_connection

    def is_usable(self) -> bool:
        return True

    def create_cursor(self, name: str | None = None) -> StepCursor:
        participant = self.batch_participant
        return StepCursor(participant.transaction, participant.verdicts[self.alias], name)

    def chunked_cursor(self) -> Any:
        cursor = super().chunked_cursor()  # type: ignore[misc]
        cursor.cursor.outlasts_transaction = True
        return cursor

    def on_commit(self, func: Callable[[], object], robust: bool = False) -> None:
        if not callable(func):
            raise TypeError("on_commit()'s callback must be a callable.")
        self.batch_participant.on_commit(func)

    def validate_no_atomic_block(self) -> NoReturn:
        raise self.batch_participant.transaction.refuse(
            "called Django's commit(), rollback() or set_autocommit(), but a step commits its own writes, together "
            f"with its checkpoint. {_ALONE}"
        )

    def validate_no_broken_transaction(self) -> None:
        state = self.batch_participant.state
        if not state.atomic_blocks:
            state.check()
        super().validate_no_broken_transaction()  # type: ignore[misc]

    def _savepoint_commit(self, sid: str) -> None:
        if sid not in self.batch_participant.state.expired:
            super()._savepoint_commit(sid)  # type: ignore[misc]

    def _savepoint_rollback(self, sid: str) -> None:
        if sid not in self.batch_participant.state.expired:
            super()._savepoint_rollback(sid)  # type: ignore[misc]
        elif not isinstance(sys.exception(), GeneratorExit):
            # It is not raised, so that it does not hide an error that fails the step anyway.
            self.batch_participant.transaction.refuse(
                "rolled back an atomic() block that was open while a chunk committed. End the block before the "
                "reader yields."
            )
