"""The cursor with which Django runs SQL on the step's connection."""

import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from typing import IO, Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, PendingRollbackError

from batch_celery.db.connections import driver_of, interruptions
from batch_celery.db.database import as_statements
from batch_celery.django.orm.sessions import Session
from batch_celery.model.raising import contextmanager
from batch_celery.runtime.transaction import statements
from batch_celery.runtime.transaction.step_transaction import StepTransaction

_BATCH = 2000
_IN_MEMORY = 1 << 22
_COMPILER = "django.db.models.sql.compiler"


@contextmanager
def djangos_way() -> Iterator[None]:
    """Raise the driver's own error in place of SQLAlchemy's, since that is the one that Django translates."""
    try:
        yield
        return
    except DBAPIError as error:
        original = error.orig
    assert original is not None
    raise original


def driver_connection(connection: sa.Connection) -> Any:
    try:
        return driver_of(connection)
    except PendingRollbackError:
        raise connection.dialect.loaded_dbapi.InterfaceError("the step's connection was lost") from None


class StepCursor:
    """Makes the driver's cursor only when there is a statement, which says whether a transaction must begin."""

    def __init__(self, transaction: StepTransaction, session: Session, name: str | None) -> None:
        self._transaction, self._session, self._name = transaction, session, name
        self.outlasts_transaction = False
        """Its rows are copied to a temporary file at once. Commits, rollbacks and writes then cannot disturb them."""
        self._cursor: Any = None
        self._made_on: Any = None
        self._rest: Iterator[Any] | None = None

    def execute(self, sql: Any, params: Any = None) -> Any:
        def send(cursor: Any) -> Any:
            result = self._session.execute(cursor, sql, params, is_raw=not _is_from_compiler())
            if self.outlasts_transaction:
                self._rest = _copied(cursor)
                cursor.close()
            return self if result is cursor else result

        return self._run(sql, params, send)

    def executemany(self, sql: Any, param_list: Any) -> Any:
        return self._run(sql, None, lambda cursor: cursor.executemany(sql, param_list))

    def callproc(self, name: str, *arguments: Any) -> Any:
        return self._run(f"CALL {name}", None, lambda cursor: cursor.callproc(name, *arguments))

    def executescript(self, script: str) -> None:
        raise self._transaction.refuse("called executescript(), which commits. Run each statement with execute().")

    def fetchone(self) -> Any:
        return self._current().fetchone() if self._rest is None else next(self._rest, None)

    def fetchmany(self, *size: int, **named: int) -> Any:
        if self._rest is None:
            return self._current().fetchmany(*size, **named)
        return list(islice(self._rest, next(iter([*size, *named.values()]), 1))) or self._session.no_rows

    def fetchall(self) -> Any:
        return self._current().fetchall() if self._rest is None else list(self._rest)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def close(self) -> None:
        self._rest = None
        if self._cursor is not None:
            self._cursor.close()

    def __getattr__(self, name: str) -> Any:
        # COPY and the like write past `execute`.
        if name.startswith("copy") or name == "stream":
            return self._run("COPY", None, lambda cursor: getattr(cursor, name))
        return getattr(self._current(), name)

    def _current(self) -> Any:
        if self._cursor is None:
            with djangos_way():
                self._open(driver_connection(self._transaction.live()))
        return self._cursor

    def _open(self, driver: Any) -> None:
        if driver is not self._made_on:
            self._cursor, self._made_on = self._session.cursor(driver, self._name), driver

    def _run(self, sql: Any, params: Any, send: Callable[[Any], Any]) -> Any:
        transaction, session = self._transaction, self._session
        self._rest = None
        with djangos_way():
            connection = transaction.live()
            driver = driver_connection(connection)
            text = statements.text_of(sql, driver)
            # Behind a pooler, a named cursor and Django's settings last only as long as a transaction.
            may_stay_outside = not (transaction.has_begun or self._name or session.needs_transaction)
            with as_statements(connection):
                only_reads = may_stay_outside and statements.only_reads(text, driver)
            connection = transaction.announce(text, params, only_reads=only_reads)
            driver = driver_of(connection)
            try:
                with as_statements(connection), session.in_force(driver, text):
                    self._open(driver)
                    return send(self._cursor)
            except BaseException as error:
                # The statement may have been cut short, and its result would then reach the next one.
                if type(error) in interruptions or not isinstance(error, Exception):
                    connection.invalidate()
                raise


def _is_from_compiler() -> bool:
    """Whether the ORM has built the statement. It then converts the values by itself."""
    frame: Any = sys._getframe()
    while frame is not None and (module := frame.f_globals.get("__name__", "")).startswith(
        (__name__, "django.db.backends.")
    ):
        frame = frame.f_back
    return bool(module == _COMPILER)


def _copied(cursor: Any) -> Iterator[Any]:
    file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
    batches = 0
    while rows := cursor.fetchmany(_BATCH):
        _Pickler(file).dump(rows)
        batches += 1
    rows = _rows_in(file, batches)
    next(rows)  # From now on, dropping the generator closes the file.
    return rows


def _rows_in(file: IO[bytes], batches: int) -> Iterator[Any]:
    with file:
        file.seek(0)
        yield None
        for _ in range(batches):
            yield from pickle.load(file)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # psycopg2 gives binary values as memoryviews, which cannot be pickled.
        return (_view_of, (bytes(value),)) if isinstance(value, memoryview) else NotImplemented


def _view_of(data: bytes) -> memoryview:
    return memoryview(data)
