"""More jobs for the project of docs/django.md. test_new_project.py copies this file into it."""

from customers.models import Customer
from django.conf import settings
from django.db import connections
from shop.celery import batch

from batch_celery import Tasklet


def add(ctx):
    Customer.objects.create(email=settings.EMAIL_BACKEND)


def touch_other(ctx):
    connections["other"].cursor().execute("CREATE TABLE touched (id INTEGER)")


adding = batch.job("adding", Tasklet("add", add, database="default"))
touching = batch.job("touching", Tasklet("touch", touch_other, transactional=False))
elsewhere = batch.job("elsewhere", Tasklet("nothing", lambda ctx: None, database="other"))
