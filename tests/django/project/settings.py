"""A small Django project. The environment names its database, so that workers and commands find the test's."""

import importlib
import json
import os
import sys

from sqlalchemy import make_url

ENGINES = {"sqlite": "sqlite3", "postgresql": "postgresql", "mysql": "mysql"}


def entry(url):
    """The DATABASES entry for one of the test servers' URLs."""
    url = make_url(url)
    found = {"ENGINE": f"django.db.backends.{ENGINES[url.get_backend_name()]}", "NAME": url.database}
    if url.host:
        found |= {"HOST": url.host, "PORT": url.port, "USER": url.username}
    if url.get_backend_name() == "mysql":
        found["OPTIONS"] = {"ssl_disabled": True} if "pymysql" in DRIVERS else {"ssl_mode": "DISABLED"}
    return found


def _use_psycopg2():
    """Django takes psycopg2 only if it cannot import psycopg, which the test servers need."""
    hidden = sys.modules.get("psycopg")
    sys.modules["psycopg"] = None
    importlib.import_module("django.db.backends.postgresql.base")
    del sys.modules["psycopg"]
    if hidden:
        sys.modules["psycopg"] = hidden


# Left to itself, Django takes psycopg 3 before psycopg2, and mysqlclient.
DRIVERS = (os.environ.get("BILLING_DRIVERS") or os.environ.get("TEST_DRIVERS", "")).split(",")
if "psycopg2" in DRIVERS:
    _use_psycopg2()
if "pymysql" in DRIVERS:
    importlib.import_module("pymysql").install_as_MySQLdb()

_URLS = json.loads(os.environ.get("BILLING_DATABASES", '{"default": "sqlite:///:memory:"}'))
DATABASES = {alias: entry(url) for alias, url in _URLS.items()}
INSTALLED_APPS = ["batch_celery.django", "tests.django.project.billing"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
SECRET_KEY = "for tests"
USE_TZ = True
TIME_ZONE = "Europe/Berlin"

CELERY_BROKER_URL = "batch://"
CELERY_BATCH_HEARTBEAT_INTERVAL = 0.5
CELERY_BATCH_UNREACHABLE_AFTER = 2
CELERY_BATCH_REMOVE_AFTER = 4
CELERY_BATCH_POLL_INTERVAL = 0.05
