"""The part of the first migration that `batch://` needs."""

from alembic.operations import Operations


def create(op: Operations) -> None:
    pass
