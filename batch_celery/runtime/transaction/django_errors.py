"""Judging Django's database errors as SQLAlchemy's are judged. They are known by name, since Django is optional."""

import sys

from sqlalchemy import exc

from batch_celery.db import faults, rejections
from batch_celery.model.results import causes

_MODULE = "django.db.utils"
_REJECTIONS = {"IntegrityError": exc.IntegrityError, "DataError": rejections.DataError}
_CONNECTION_ERRORS = {"OperationalError": exc.OperationalError, "InterfaceError": exc.InterfaceError}


def is_environmental(error: BaseException) -> bool:
    """Whether an error is about a connection, a lock, a disk, a permission or the schema, and not about an item."""
    for link in causes(error):
        if isinstance(link, exc.DBAPIError):
            break
        if (translated := _translated(link)) is not None:
            return rejections.is_environmental(translated) or _has_fault_before(link, error)
    return rejections.is_environmental(error)


def is_lock_conflict(error: BaseException) -> bool:
    """Whether it is a deadlock, a serialization failure or a lock time-out that either library has raised."""
    found = error if isinstance(error, exc.DBAPIError) else _translated(error)
    return found is not None and faults.is_contention(found)


def is_one_of(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    """`isinstance`, but Django's IntegrityError and DataError count as SQLAlchemy's, and the other way round.

    A user names one of them, while the same row may be rejected in a statement of either library, or by our commit.
    """
    if isinstance(error, kinds):
        return True
    found = error if isinstance(error, exc.DBAPIError) else _translated(error)
    if found is None or (django := sys.modules.get(_MODULE)) is None:
        return False
    return any(
        isinstance(found, getattr(exc, name)) and (isinstance(found, kinds) or issubclass(getattr(django, name), kinds))
        for name in _REJECTIONS
    )


def _has_fault_before(stop: BaseException, error: BaseException) -> bool:
    links = list(causes(error))
    return any(isinstance(link, ConnectionError | MemoryError) for link in links[: links.index(stop)])


def _translated(error: BaseException) -> exc.DBAPIError | None:
    """What SQLAlchemy would have raised in place of one of Django's errors."""
    names = [kind.__name__ for kind in type(error).__mro__ if kind.__module__ == _MODULE]
    if "Error" not in names:
        return None
    known: dict[str, type[exc.DBAPIError]] = {**_REJECTIONS, **_CONNECTION_ERRORS}
    kind = next((known[name] for name in names if name in known), None)
    # Django also raises these classes by itself, as when a row that it saves has been deleted.
    if kind is None and error.__cause__ is None:
        return None
    found = (kind or exc.DBAPIError)(None, None, error.__cause__ or error)
    return (rejections.class_of(found) or type(found))(None, None, error.__cause__ or error)
