"""Recording the settings that a step makes in its session, so that a later owner can make them again."""

from collections.abc import Iterator

import sqlalchemy as sa

from batch_celery.db.dialects import dialect_of
from batch_celery.db.drivers import setting_log
from batch_celery.db.drivers.setting_log import Setting
from batch_celery.model.raising import contextmanager


@contextmanager
def recording_settings() -> Iterator[list[Setting]]:
    """Collect the statements that change settings, each with its parameters."""
    made: list[Setting] = []
    token = setting_log.current.set(made)
    try:
        yield made
    finally:
        setting_log.current.reset(token)


def with_values(connection: sa.Connection, made: list[Setting]) -> list[Setting]:
    """Put values in the place of expressions. Run again, an expression could give another value, or write twice."""
    dialect = dialect_of(connection)
    return [fixed for setting in made for fixed in dialect.with_values(connection, setting)]
