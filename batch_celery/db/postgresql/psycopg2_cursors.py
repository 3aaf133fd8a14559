"""psycopg2's cursors."""

import io
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import psycopg2.errors  # type: ignore[import-untyped]
from psycopg2 import extensions

from batch_celery.db.postgresql.driver import BEGIN_IF_WRITABLE
from batch_celery.db.postgresql.errors import READ_ONLY

_SCROLL = {None: "", True: "SCROLL", False: "NO SCROLL"}


class _ReadOnly(psycopg2.errors.ReadOnlySqlTransaction):  # type: ignore[misc]
    sqlstate = READ_ONLY  # Only an error from the server has a `pgcode`.


class Cursor(extensions.cursor):  # type: ignore[misc]
    def execute(self, query: Any, vars: Any = None) -> None:
        self.connection.run(query, lambda text: self._execute(text, vars), vars)
        if query == BEGIN_IF_WRITABLE and self.fetchone() == ("on",):
            raise _ReadOnly("the connection is read-only")

    def executemany(self, query: Any, vars_list: Any) -> None:
        connection, native, rows = self.connection, super().executemany, list(vars_list)
        # Outside a transaction each row commits by itself, so a failed call of the library's could not be repeated.
        run = connection.run if connection.lent or connection.transaction_status() else connection.run_in_transaction
        run(query, lambda text: connection.blocking(partial(native, text, rows)))

    def callproc(self, procname: str, vars: Any = None) -> Any:
        native = partial(super().callproc, procname, vars)
        self.connection.run(f"SELECT {procname}()", lambda _: self.connection.blocking(native))
        return vars

    def copy_expert(self, sql: Any, file: Any, *arguments: Any, **options: Any) -> None:
        self._copy(partial(super().copy_expert, sql), file, arguments, options)

    def copy_from(self, file: Any, *arguments: Any, **options: Any) -> None:
        self._copy(super().copy_from, file, arguments, options)

    def copy_to(self, file: Any, *arguments: Any, **options: Any) -> None:
        self._copy(super().copy_to, file, arguments, options)

    def _execute(self, query: Any, values: Any) -> None:
        # The values are adapted in this thread, since an adapter may be the user's code.
        self.connection.blocking(partial(super().execute, super().mogrify(query, values) if query else query))

    def _copy(self, native: Callable[..., None], file: Any, arguments: Any, options: Any) -> None:
        watched = (_TextFile if isinstance(file, io.TextIOBase) else _File)(file, self.connection)
        with self.connection.pin.statement():
            self.connection.blocking(partial(native, watched, *arguments, **options))


class NamedCursor(Cursor):
    """Its rows stay on the server until they are fetched."""

    def execute(self, query: Any, vars: Any = None) -> None:
        if self.withhold and self.connection.is_pooled():
            self.connection.note("DECLARE")  # The cursor outlasts its transaction, so the session must stay ours.
        super().execute(query, vars)

    def fetchone(self) -> Any:
        return self.connection.blocking(super().fetchone)

    def fetchmany(self, size: int | None = None) -> Any:
        return self.connection.blocking(partial(super().fetchmany, size))

    def fetchall(self) -> Any:
        return self.connection.blocking(super().fetchall)

    def scroll(self, value: int, mode: str = "relative") -> None:
        self.connection.blocking(partial(super().scroll, value, mode))

    def close(self) -> None:
        if not self.closed:
            self.connection.blocking(super().close)

    def __iter__(self) -> Iterator[Any]:
        while rows := NamedCursor.fetchmany(self, self.itersize):
            yield from rows

    def __next__(self) -> Any:
        return self.connection.blocking(super().__next__)

    def _execute(self, query: Any, values: Any) -> None:
        # psycopg2 would refuse, since it does not know of a transaction that it has not begun. It does fetch from a
        # cursor that someone else has declared.
        hold = "WITH" if self.withhold else "WITHOUT"
        head = f"DECLARE {extensions.quote_ident(self.name, self)} {_SCROLL[self.scrollable]} CURSOR {hold} HOLD FOR "
        self.connection.send(self.mogrify(head) + self.mogrify(query, values))


@cache
def observed(factory: type | None, *, named: bool) -> type:
    """Our cursor class, or a `cursor_factory` of the user's on top of it."""
    ours = NamedCursor if named else Cursor
    if factory is None or issubclass(ours, factory):
        return ours
    return factory if issubclass(factory, ours) else type(factory.__name__, (factory, ours), {})


class _File:
    """The file of a COPY. The time that it takes does not count as silence of the connection."""

    def __init__(self, file: Any, connection: Any) -> None:
        self._file, self._connection = file, connection

    def read(self, *size: Any) -> Any:
        return self._call(self._file.read, *size)

    def readline(self, *size: Any) -> Any:
        return self._call(self._file.readline, *size)

    def write(self, data: Any) -> Any:
        return self._call(self._file.write, data)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        self._connection.in_callback = True
        try:
            return method(*arguments)
        finally:
            self._connection.in_callback = False


class _TextFile(_File, io.TextIOBase):
    """psycopg2 writes text to it, and not bytes."""
