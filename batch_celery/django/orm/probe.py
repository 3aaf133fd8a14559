"""Finds out whether an alias is the step's database, by asking both. Their addresses may differ in any way."""

import weakref
from contextlib import closing
from copy import copy
from typing import Any

from django.db import connections

from batch_celery.db.connections import driver_of
from batch_celery.db.database import Database, as_statements
from batch_celery.django.orm.cursor import djangos_way
from batch_celery.django.orm.sessions import Session
from batch_celery.django.orm.sessions.mysql import MySQLSession
from batch_celery.django.orm.sessions.postgresql import PostgreSQLSession
from batch_celery.django.orm.sessions.sqlite import SQLiteSession

_SESSIONS: dict[str, type[Session]] = {"postgresql": PostgreSQLSession, "mysql": MySQLSession, "sqlite": SQLiteSession}
_KEYS = ("ENGINE", "NAME", "HOST", "PORT", "USER", "OPTIONS")

_verdicts: weakref.WeakKeyDictionary[Database, dict[str, Session | str]] = weakref.WeakKeyDictionary()


def examine(wrapper: Any, database: Database) -> Session | str:
    """Django's session, if the alias can join the step's transaction. Otherwise the reason, with its remedy."""
    key = repr([wrapper.alias, wrapper.timezone_name, *map(wrapper.settings_dict.get, _KEYS)])
    known = _verdicts.setdefault(database, {})
    if key not in known:
        known[key] = _examine(wrapper, database)
    return copy(known[key])


def _examine(wrapper: Any, database: Database) -> Session | str:
    alias = wrapper.alias
    elsewhere = f"The step's database is {database}. Give the step database={alias!r}."
    if wrapper.vendor not in _SESSIONS:
        return "A step's database must be PostgreSQL, MariaDB, MySQL or SQLite."
    kind = _SESSIONS[wrapper.vendor]
    if wrapper.vendor not in database.dialect.names or not kind.may_be(wrapper, database):
        return elsewhere
    options = {name: value for name, value in wrapper.settings_dict["OPTIONS"].items() if name != "pool"}
    fresh = type(wrapper)(wrapper.settings_dict | {"OPTIONS": kind.with_own(options), "AUTOCOMMIT": True}, alias)
    # Receivers of connection_created may look the wrapper up by its alias.
    connections[alias] = fresh
    try:
        with closing(fresh), database.connect() as ours:
            fresh.ensure_connection()
            with fresh.wrap_database_errors, djangos_way(), as_statements(ours):
                if not kind.is_same_database(fresh, driver_of(ours)):
                    return elsewhere
                return kind.obstacle(fresh, database) or kind(fresh, driver_of(ours))
    finally:
        connections[alias] = wrapper
