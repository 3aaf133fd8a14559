"""The database that a `SqlReader` reads: the step's own, or one that it only reads."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeAlias

import sqlalchemy as sa

from batch_celery.db.connections import without_driver
from batch_celery.db.database import Database, reconnect_timeout
from batch_celery.db.faults import NoConnection
from batch_celery.errors import DefinitionError, InputError
from batch_celery.model.context import StepContext
from batch_celery.model.item_protocols import Late, Param, resolve
from batch_celery.model.raising import contextmanager
from batch_celery.model.settings import LOCAL
from batch_celery.runtime.context import claim_of

SourceOption: TypeAlias = "Late[str | sa.URL] | None"


def check_option(database: object) -> None:
    if isinstance(database, Param):
        raise DefinitionError(
            "SqlReader's database cannot be a Param, because parameters are stored and shown, passwords included. "
            f"Pass a name, and look it up: database=lambda ctx: URLS[ctx.params[{database.name!r}]]."
        )
    if not (database is None or isinstance(database, str | sa.URL) or callable(database)):
        raise DefinitionError(
            "SqlReader's database must be a URL, an alias of Django's or a function of ctx, not a "
            f"{type(database).__name__}. For an engine, give engine.url."
        )


class ReadsDatabase:
    """A reader whose partitioner should look at the same database."""

    database: SourceOption = None


class Source:
    def __init__(self, database: SourceOption, ctx: StepContext) -> None:
        self._ctx = ctx
        self._other: Database | None = None
        if database is not None:
            claim = claim_of(ctx)
            setting = f"the database= of the SqlReader of step {ctx.step_name!r}"
            given: Any = resolve(database, ctx)
            named = claim.worker.repository.source_database(given, setting)
            # Only the step's own connection shows the rows that its open chunk has changed.
            if without_driver(named.url) != without_driver(claim.transaction.database.url):
                self._other = named

    @property
    def is_other(self) -> bool:
        """Whether it is not the database that the step writes to."""
        return self._other is not None

    def connect(self) -> AbstractContextManager[sa.Connection]:
        return self._ctx.read_connection() if self._other is None else self._connect_to(self._other)

    def dump(self) -> dict[str, object]:
        """What a checkpoint or a partition keeps. The host and the user are left out, so that those may change."""
        if self._other is None:
            return {}
        return {"database": f"{self._other.dialect.title} database {os.path.basename(self._other.url.database or '')}"}

    def check_same(self, stored: Mapping[str, Any]) -> None:
        """Refuse to go on in one database from a key that was reached in another."""
        before, now = (each.get("database", "step's own database") for each in (stored, self.dump()))
        if before != now:
            raise InputError(
                f"Step {self._ctx.step_name!r} began reading the {before}, but would now read the {now}. Restore the "
                "reader's database= and restart. Or undo what the job has written, and launch with --new, which "
                "repeats the whole job."
            )

    @contextmanager
    def _connect_to(self, database: Database) -> Iterator[sa.Connection]:
        with ExitStack() as stack:
            # Someone is waiting for a job.run, and the URL may simply be wrong.
            is_local = claim_of(self._ctx).unit.handler == LOCAL
            token = reconnect_timeout.set(
                0.0 if is_local or not database.dialect.has_server else reconnect_timeout.get()
            )
            try:
                connection = stack.enter_context(database.connect())
            except NoConnection as error:
                raise InputError(str(error)) from None
            finally:
                reconnect_timeout.reset(token)
            yield connection
