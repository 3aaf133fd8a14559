"""Telling a row that the database rejects from a fault of the database itself."""

from sqlalchemy.exc import InterfaceError, OperationalError

from batch_celery.errors import RepositoryUnavailable
from batch_celery.model.results import causes
from batch_celery.repository.faults import is_disconnect, mysql_code

# PyMySQL raises OperationalError for these faults of a row too: a missing or malformed value, a CHECK, a SIGNAL.
_MYSQL_BAD_DATA = (1292, 1364, 1365, 1644, 1690, 3140, 3819, 4025)


def is_environmental(error: BaseException) -> bool:
    """Whether an error says something about a connection, a lock or a disk, and nothing about the item at hand."""
    for link in causes(error):
        if isinstance(link, ConnectionError | MemoryError | RepositoryUnavailable) or is_disconnect(link):
            return True
        if isinstance(link, OperationalError | InterfaceError):
            # Class 54 is a value past one of PostgreSQL's limits.
            too_large = str(getattr(link.orig, "sqlstate", "")).startswith("54")
            return not too_large and mysql_code(link.orig) not in _MYSQL_BAD_DATA
    return False
