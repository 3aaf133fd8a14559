"""What Django sets up on a connection of its own, taken from one and applied to the step's for each statement.

That covers its backend's defaults, OPTIONS, and the receivers of `connection_created`. Nothing of it stays in force
between Django's statements, so the library and `ctx.connection` get the values that they always get.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cache
from typing import Any

from batch_celery.db.connections import interruptions
from batch_celery.db.database import Database
from batch_celery.db.drivers.effects import effect_of
from batch_celery.model.raising import contextmanager
from batch_celery.runtime.transaction import statements


class Session:
    """A subclass serves one of Django's vendors. `wrapper` is a new one of Django's, and `driver` is ours."""

    needs_transaction = False
    """Even a read must run in a transaction."""

    def __init__(self, wrapper: Any, driver: Any) -> None:
        self.execute_wrappers = list(wrapper.execute_wrappers)
        self.no_rows = wrapper.features.empty_fetchmany_value
        self.settings: dict[str, Any] = {}
        """Those of Django's session settings that differ from ours."""

    @classmethod
    def may_be(cls, wrapper: Any, database: Database) -> bool:
        """False if it is clear without connecting that the databases differ."""
        return True

    @classmethod
    def with_own(cls, options: dict[str, Any]) -> dict[str, Any]:
        """The OPTIONS for the connection that is examined."""
        return options

    @classmethod
    def is_same_database(cls, wrapper: Any, driver: Any) -> bool:
        return True

    @classmethod
    def obstacle(cls, wrapper: Any, database: Database) -> str | None:
        """Why the alias cannot join although it is the step's database, and the remedy."""
        return None

    def cursor(self, driver: Any, name: str | None) -> Any:
        """A cursor that takes and gives values as Django's own would."""
        raise NotImplementedError

    def execute(self, cursor: Any, sql: Any, params: Any, *, is_raw: bool) -> Any:
        return cursor.execute(sql, params)

    def swap(self, driver: Any, settings: dict[str, Any]) -> dict[str, Any]:
        """Put these settings in force, and return the values that they had."""
        raise NotImplementedError

    @contextmanager
    def in_force(self, driver: Any, statement: str) -> Iterator[None]:
        if not self.settings or statements.is_about_savepoint(statement):
            yield
            return
        ours = self.swap(driver, self.settings)
        try:
            yield
        except tuple(interruptions):  # The connection may still be busy, and is about to be dropped.
            raise
        except Exception:
            # This fails if the connection is lost, or if only a rollback can follow. Either puts the settings back.
            with suppress(Exception):
                self.swap(driver, ours)
            raise
        djangos = self.swap(driver, ours)
        if effect_of(statement, driver.syntax).is_setting:
            self.settings = djangos


def strict_isolation(wrapper: Any, level: str) -> str:
    return (
        f"A step's transaction is READ COMMITTED, and DATABASES[{wrapper.alias!r}] asks for {level.upper()}. Leave "
        "isolation_level out where jobs run, and lock rows with select_for_update()."
    )


def rows(connection: Any, query: str, *values: object) -> list[Any]:
    """Run a query on a driver's connection."""
    with closing(connection.cursor()) as cursor:
        cursor.execute(query, values or None)
        return list(cursor.fetchall())


@cache
def combined(*classes: type) -> type:
    """A cursor class that does what all of these do."""
    needed = [each for each in classes if not any(other is not each and issubclass(other, each) for other in classes)]
    return type(classes[-1].__name__, tuple(dict.fromkeys(needed)), {})
