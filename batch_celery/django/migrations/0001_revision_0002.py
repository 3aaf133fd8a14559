"""Creates the tables, or upgrades those of an earlier version. Going back leaves them as they are."""

from django.db import migrations

from batch_celery.django import tables


class Migration(migrations.Migration):
    # The tables are made on a connection of our own.
    atomic = False
    operations = (migrations.RunPython(tables.upgrade, migrations.RunPython.noop),)
