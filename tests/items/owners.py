"""Calls a reader or writer as a step would, for tests that look at one call or interleave two owners."""

import contextlib
import copy
from dataclasses import dataclass, field

from batch_celery.errors import Superseded


@dataclass
class Owner:
    """Stands in for `ctx`."""

    engine: object = None
    fence: int = 1
    partition_name: str | None = None
    partition: dict = field(default_factory=dict)
    params: dict = field(default_factory=dict)
    superseded: bool = False
    execution_id: int = 1
    step_name: str = "step"
    step_key: str = "1-step"
    connection: object = None

    def read_connection(self):
        return contextlib.nullcontext(self.connection) if self.connection else self.engine.connect()

    def check_owner(self):
        if self.superseded:
            raise Superseded("Another owner has this step.")

    def open(self, component, checkpoint=None):
        opened = copy.copy(component)
        opened.open(self, checkpoint)
        return opened


def write(engine, writer, items):
    """Write the items in one transaction."""
    with engine.begin() as connection:
        Owner(engine, connection=connection).open(writer).write(items)


def execute(engine, *statements):
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement.replace("%", "%%") if engine.name != "sqlite" else statement)


def query(engine, statement):
    with engine.connect() as connection:
        result = connection.exec_driver_sql(statement) if isinstance(statement, str) else connection.execute(statement)
        return [tuple(row) for row in result]
