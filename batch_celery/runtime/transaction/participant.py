"""How an ORM joins the step's transaction."""

from collections.abc import Callable


class Participant:
    """Something that holds work of its own in the step's transaction, such as an ORM's session.

    Override what you need, and give `BaseBatch` a `ParticipantFactory` that makes an instance. Then:

    - Ask for `transaction.connection` each time user code starts some work. That begins the transaction and sets the
      savepoint if need be. Do not keep its driver connection, which is replaced if it dies.
    - For SQL that is sent on the driver connection, past SQLAlchemy, call `transaction.announce` instead. Send it
      inside `db.database.as_statements`, so that a lost connection is noticed.
    - For work that sends no SQL until `flush`, it is enough to call `transaction.scopes.touch`.
    - Never commit or roll back the connection. Savepoints of your own are fine.
    """

    @property
    def is_used(self) -> bool:
        """Whether user code has used it since the transaction last connected, so that it may hold work or objects."""
        return False

    def flush(self) -> None:
        """Send all pending work. Called when a savepoint scope starts or is kept, and before a commit."""

    def undo(self) -> None:
        """Drop the work since the last `flush`. Called just before the SQL of a scope or transaction is rolled back."""

    def savepoint(self) -> Callable[[], None]:
        """A savepoint was set that outlasts several flushes. Returns what to call after a rollback to it."""
        return lambda: None

    def suspend(self) -> None:
        """Leave the transaction until `resume`. What this thread does meanwhile is not the step's work."""

    def resume(self) -> None:
        """Undo `suspend`. It is also called without one."""

    def after_commit(self) -> None:
        """The work has committed, and so has its checkpoint. It must not raise, because the commit cannot be undone."""

    def after_rollback(self) -> None:
        """All work since the last commit was rolled back, including what was flushed."""

    def before_disconnect(self) -> None:
        """Let go of the connection, and of any work that has not committed. The step may connect again."""

    def close(self) -> None:
        """The transaction will not be used again. Called once, after `before_disconnect`."""
