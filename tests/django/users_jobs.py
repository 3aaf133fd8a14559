"""More jobs for the project of docs/django.md. test_new_project.py copies this file into it."""

from customers.models import Customer
from django.conf import settings
from django.db import connections
from shop.celery import batch

from batch_celery import Tasklet


def add(ctx):
    # From Django 6.1, a new project has MAILERS in place of EMAIL_BACKEND.
    backend = settings.MAILERS["default"]["BACKEND"] if hasattr(settings, "MAILERS") else settings.EMAIL_BACKEND
    Customer.objects.create(email=backend)


def touch_other(ctx):
    connections["other"].cursor().execute("CREATE TABLE touched (id INTEGER)")


adding = batch.job("adding", Tasklet("add", add, database="default"))
touching = batch.job("touching", Tasklet("touch", touch_other, transactional=False))
elsewhere = batch.job("elsewhere", Tasklet("nothing", lambda ctx: None, database="other"))
