"""`manage.py flush`, which TransactionTestCase also runs after each test. Django's own knows only models' tables."""

from typing import Any

from django.core.management.commands import flush
from django.db.models.signals import post_migrate

from batch_celery.django import tables


class Command(flush.Command):
    def handle(self, **options: Any) -> None:
        confirmed = not options["interactive"]

        def confirm(**_: object) -> None:
            """Django tells of the user's answer only by this signal."""
            nonlocal confirmed
            confirmed = True

        post_migrate.connect(confirm)
        try:
            super().handle(**options)
        finally:
            post_migrate.disconnect(confirm)
        if confirmed:
            tables.flush(options["database"])
