"""Bounds a `QuerySetReader` by the highest id at its start, so that it leaves later rows for the next run."""

from __future__ import annotations

from django.db import models
from django.db.models import Max

from batch_celery.django.queries import Rows
from batch_celery.django.reading.keyset import Keyset


def last_id_of(keyset: Keyset) -> int | None:
    """The table's highest id, if ids are generated in rising order."""
    model = keyset.rows.model
    field = model._meta.pk
    while field.remote_field is not None and field.remote_field.parent_link:
        field = field.target_field
    if not isinstance(field, models.AutoField):
        return None
    return int(model._base_manager.using(keyset.alias).aggregate(last=Max("pk"))["last"] or 0)


def up_to(keyset: Keyset, last_id: int | None) -> Rows:
    return keyset.rows if last_id is None else keyset.rows.filter(pk__lte=last_id)
