"""Finds out whether one of the app's engines leads to the step's database, by asking both."""

import os
import secrets
import weakref

import sqlalchemy as sa

from batch_celery.db.database import Database

# What decides which table a name means, and which day a time falls on.
_SETTINGS = {
    "postgresql": "SELECT current_schemas(false)::text, (timestamptz '2000-01-01Z')::text, "
    "(timestamptz '2000-07-01Z')::text",
    "mysql": "SELECT FROM_UNIXTIME(946684800), FROM_UNIXTIME(962409600)",
}
_STRICTER = ("REPEATABLE READ", "SERIALIZABLE")

_obstacles: weakref.WeakKeyDictionary[Database, weakref.WeakKeyDictionary[sa.Engine, str | None]]
_obstacles = weakref.WeakKeyDictionary()


def obstacle(engine: sa.Engine, database: Database) -> str | None:
    """Why the engine cannot join a transaction on `database`, and the remedy. None if it can."""
    known = _obstacles.setdefault(database, weakref.WeakKeyDictionary())
    if engine not in known:
        known[engine] = _obstacle(engine, database)
    return known[engine]


def _obstacle(engine: sa.Engine, database: Database) -> str | None:
    elsewhere = f"The step's database is {database}. Give the step the session's URL as database=."
    if engine.dialect.name not in database.dialect.names:
        return elsewhere
    kind = database.dialect.names[0]
    with engine.connect() as apps, database.connect() as ours:
        if not _are_same(apps, ours, database):
            return elsewhere
        if kind not in _SETTINGS:
            return None
        if apps.exec_driver_sql(_SETTINGS[kind]).one() != ours.exec_driver_sql(_SETTINGS[kind]).one():
            return f"Its search_path or time zone differs from the step's. Set the same in {database.setting}."
        # REPEATABLE READ is MySQL's default, so there it shows no wish of the app's.
        if (level := apps.get_isolation_level()) in _STRICTER[kind == "mysql" :]:
            return f"A step's transaction is READ COMMITTED, and that engine is {level}. Lock rows instead."
    return None


def _are_same(apps: sa.Connection, ours: sa.Connection, database: Database) -> bool:
    if (file := database.dialect.file_of(apps)) is not None:
        return bool(file) and os.path.samefile(file, str(database.url.database))
    key = secrets.randbits(62)
    if apps.dialect.name == "postgresql":
        # Advisory locks belong to one database of one server. The transaction keeps this one behind a pooler too.
        if is_autocommit := apps.connection.dbapi_connection.autocommit:  # type: ignore[union-attr]
            apps.exec_driver_sql("BEGIN")
        apps.exec_driver_sql(f"SELECT pg_advisory_xact_lock({key})")
        is_free = ours.exec_driver_sql(f"SELECT pg_try_advisory_xact_lock({key})").scalar_one()
        if is_autocommit:
            apps.exec_driver_sql("ROLLBACK")
        return not is_free
    held = apps.exec_driver_sql(f"SELECT GET_LOCK('{key}', 0), DATABASE()").one()
    seen = ours.exec_driver_sql(f"SELECT IS_USED_LOCK('{key}') IS NOT NULL, DATABASE()").one()
    apps.exec_driver_sql(f"DO RELEASE_LOCK('{key}')")
    return held == seen
