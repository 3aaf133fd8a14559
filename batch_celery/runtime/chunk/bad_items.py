"""Finds the item that has made a write fail, by writing the failed chunk in halves."""

from collections.abc import Callable

from batch_celery.db.rejections import cause_of_rollback
from batch_celery.errors import TransactionEnded
from batch_celery.runtime.chunk.fault_policy import FaultPolicy


def find_bad_item(policy: FaultPolicy, write: Callable[[slice], None], count: int, error: Exception) -> int | None:
    """Which of the `count` items raises an error like `error`, if one does. The caller must roll back afterwards."""
    transaction = policy.claim.transaction

    def probe(low: int, high: int) -> Exception | None:
        try:
            write(slice(low, high))
        except Exception as raised:
            found = cause_of_rollback(raised) or raised
            if not policy.may_be_about_an_item(found):
                raise
            try:
                transaction.scopes.undo()
            except TransactionEnded:  # The rejection has rolled everything back.
                transaction.rollback()
            return found
        return None

    try:
        transaction.rollback()
        transaction.scopes.start()
        low, high = 0, count
        while (middle := (low + high) // 2) > low:
            low, high = (low, middle) if probe(low, middle) else (middle, high)
        return low if type(probe(low, high)) is type(error) else None
    except Exception as trouble:
        # A failed search must not hide the write's error, unless the task has just run out of time.
        if isinstance(trouble, policy.claim.worker.time_limit_errors):
            raise
        return None
