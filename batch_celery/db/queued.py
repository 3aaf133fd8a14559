"""Running the library's frequent statements in few round trips, and with little work in Python.

In a transaction, a statement waits in the driver's queue until an answer is needed, or the connection is used in
another way, or the transaction commits. All that are waiting then travel together. A driver without a queue runs each
statement at once, through SQLAlchemy.

A queued statement passes none of SQLAlchemy's cursor events.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from batch_celery.db.connections import driver_of
from batch_celery.db.drivers.base import Driver
from batch_celery.db.drivers.queues import Request, StatementQueue

_Convert = Callable[[Any], Any]


class Answer:
    """The result of a statement. Reading it sends the statement, if that is still waiting."""

    def __init__(
        self, request: Request, flush: Callable[[], None] = lambda: None, loaders: Sequence[tuple[int, _Convert]] = ()
    ) -> None:
        self._request, self._flush, self._loaders = request, flush, loaders

    def wait(self) -> None:
        if not self._request.is_answered:
            self._flush()
            assert self._request.is_answered, "The statement's transaction has failed or was rolled back."

    def count(self) -> int:
        """How many rows it has changed."""
        self.wait()
        return self._request.rowcount

    def first(self) -> Sequence[Any] | None:
        """Its first row."""
        self.wait()
        if not self._request.rows:
            return None
        row = list(self._request.rows[0])
        for index, load in self._loaders:
            row[index] = load(row[index])
        return row

    def scalar(self) -> Any:
        """The first value of a row that it must have. That of an INSERT is the new row's id."""
        row = self.first()
        assert row is not None
        return row[0]


def send(
    connection: sa.Connection,
    statement: sa.Executable,
    values: Mapping[str, Any],
    if_no_row: Callable[[], Exception] | None = None,
) -> Answer:
    """Run a statement, now or with those that follow. It is compiled once, so keep it in a constant or a cache.

    `if_no_row` is for a statement with RETURNING. If that returns nothing, no later statement runs, not even COMMIT.
    Its error is raised by whatever call sends the statement, and the caller must then roll back.
    """
    if (queue := queue_of(connection)) is None:
        result = connection.execute(statement, values)
        count = result.rowcount
        rows: Any = [result.inserted_primary_key] if result.is_insert else result.all() if result.returns_rows else ()
        if if_no_row is not None and not rows:
            raise if_no_row()
        return Answer(Request(True, rows, count))
    compiled = _compile(queue.dialect, statement, tuple(values))
    is_alone = not driver_of(connection).has_transaction()
    text = compiled.text
    request = _as_statement(connection, text, lambda: queue.add(text, compiled.parameters(values), if_no_row))
    answer = Answer(request, lambda: _as_statement(connection, text, queue.flush), compiled.loaders)
    if is_alone:
        answer.wait()
    return answer


def send_command(connection: sa.Connection, script: str) -> None:
    """Like `send`, for SQL of our own in a transaction. It has no parameters and no result."""
    if (queue := queue_of(connection)) is None:
        connection.exec_driver_sql(script)
    else:
        queue.add_command(script)


def flush(connection: sa.Connection) -> None:
    if (queue := queue_of(connection)) is not None:
        _as_statement(connection, None, queue.flush)


def queue_of(connection: sa.Connection) -> StatementQueue | None:
    driver = driver_of(connection)
    queue = driver.statement_queue() if isinstance(driver, Driver) else None
    # SQLAlchemy passes a commit or a rollback on to the driver only if it has seen a statement or a `begin`.
    if queue is not None and not connection.in_transaction():
        connection.begin()
    return queue


def _as_statement(connection: sa.Connection, text: str | None, call: Callable[[], Any]) -> Any:
    """Have SQLAlchemy wrap the error of a call, and drop a connection that is lost or was interrupted."""
    try:
        return call()
    except BaseException as error:
        # Given a statement, SQLAlchemy would wrap any other error too, such as a soft time limit.
        is_drivers = isinstance(error, connection.dialect.loaded_dbapi.Error)
        connection._handle_dbapi_exception(error, text if is_drivers else None, None, None, None)


class _Compiled:
    """A statement's text, and the conversions that SQLAlchemy would apply to its parameters and its columns."""

    def __init__(self, dialect: sa.Dialect, statement: Any, names: tuple[str, ...]) -> None:
        compiled = statement.compile(dialect=dialect, column_keys=list(names))
        self.text: str = compiled.string
        self._constants: list[object] = []
        self._variables: list[tuple[int, str, _Convert | None]] = []
        for index, name in enumerate(compiled.positiontup):
            parameter = compiled.binds[name]
            dump = parameter.type.dialect_impl(dialect).bind_processor(dialect)
            if name in names or parameter.required:
                self._variables.append((index, name, dump))
                self._constants.append(None)
            else:
                self._constants.append(dump(parameter.value) if dump else parameter.value)
        # The driver itself gives the values of all other types.
        self.loaders: list[tuple[int, _Convert]] = [
            (index, load)
            for index, column in enumerate(statement.exported_columns)
            if isinstance(column.type, sa.TypeDecorator)
            and (load := column.type.dialect_impl(dialect).result_processor(dialect, None))
        ]

    def parameters(self, values: Mapping[str, Any]) -> list[object]:
        parameters = self._constants.copy()
        for index, name, dump in self._variables:
            parameters[index] = dump(values[name]) if dump else values[name]
        return parameters


_compile = lru_cache(maxsize=256)(_Compiled)
