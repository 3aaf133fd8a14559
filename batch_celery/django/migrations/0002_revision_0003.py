"""Upgrades the tables to revision 0003. Going back leaves them as they are."""

from django.db import migrations

from batch_celery.django import tables


class Migration(migrations.Migration):
    # The tables are changed on a connection of our own.
    atomic = False
    dependencies = (("batch_celery", "0001_revision_0002"),)
    operations = (migrations.RunPython(tables.upgrade, migrations.RunPython.noop),)
