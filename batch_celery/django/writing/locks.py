"""Locks the rows that are about to be saved."""

from typing import Any

from django import db

from batch_celery.db.faults import is_contention
from batch_celery.django.queries import Rows
from batch_celery.runtime.orm.conflicts import Conflict


def locking(model: Any, alias: str) -> Rows:
    """Every process locks in the same order. The weaker lock lets others insert rows that refer to these."""
    no_key = db.connections[alias].features.has_select_for_no_key_update
    return model._base_manager.using(alias).select_for_update(no_key=no_key).order_by("pk")


def fetch_locked(rows: Rows) -> list[Any]:
    try:
        return list(rows)
    except db.OperationalError as error:
        if error.__cause__ is not None and is_contention(error.__cause__):
            raise Conflict(f"the database refused to lock its rows ({str(error).splitlines()[0]})") from error
        raise
