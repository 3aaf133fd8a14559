"""Django's session on PostgreSQL."""

import secrets
from importlib import import_module
from typing import Any

from django.conf import settings

from batch_celery.db.database import Database
from batch_celery.django.orm.sessions import Session, combined, rows, strict_isolation

_CHOSEN = """SELECT name FROM pg_settings WHERE source IN ('client', 'session', 'user', 'database user')
    AND context = 'user' AND name !~ '^(default_)?transaction_|^application_name$|^idle_|^tcp_|^temp_buffers$'"""
_ALWAYS = ("TimeZone", "DateStyle", "IntervalStyle", "client_encoding")
_USERS_SCHEMAS = "SELECT array_to_string(ARRAY(SELECT quote_ident(unnest(current_schemas(false)))), ', ')"
_UTC = {"UTC", "Etc/UTC", "GMT", "Etc/GMT", "UCT", "Etc/UCT"}


class PostgreSQLSession(Session):
    def __init__(self, wrapper: Any, driver: Any) -> None:
        super().__init__(wrapper, driver)
        own = wrapper.connection
        self._cursor_class, self._timezone = own.cursor_factory, wrapper.timezone
        self._adapters = getattr(own, "adapters", None)
        """None under psycopg2, which has `_casters` instead."""
        self._casters = list(getattr(own, "string_types", {}).values())
        self._binds_on_server = wrapper.settings_dict["OPTIONS"].get("server_side_binding") is True
        self.settings = _differences(own, driver)
        self.needs_transaction = bool(self.settings)

    @classmethod
    def is_same_database(cls, wrapper: Any, driver: Any) -> bool:
        # Advisory locks belong to one database of one server. The transaction keeps this one behind a pooler too.
        key = secrets.randbits(62)
        with wrapper.connection.cursor() as cursor:
            cursor.execute(f"BEGIN; SELECT pg_advisory_xact_lock({key})")
            is_free = rows(driver, f"SELECT pg_try_advisory_xact_lock({key})")[0][0]
            cursor.execute("ROLLBACK")
        return not is_free

    @classmethod
    def obstacle(cls, wrapper: Any, database: Database) -> str | None:
        djangos, ours = wrapper.Database.__name__, database.engine.dialect.loaded_dbapi.__name__
        if djangos != ours:
            return (
                f"Django uses {djangos} and the step uses {ours}. Start {database.setting} with postgresql+{djangos}."
            )
        level = wrapper.isolation_level.name.replace("_", " ")
        return None if level.startswith("READ") else strict_isolation(wrapper, level)

    def cursor(self, driver: Any, name: str | None) -> Any:
        cursor: Any
        if self._adapters is None:
            cursor = driver.cursor(name, cursor_factory=self._cursor_class)
            cursor.tzinfo_factory = (lambda offset: self._timezone) if settings.USE_TZ else None
            for caster in self._casters:
                import_module("psycopg2.extensions").register_type(caster, cursor)
            return cursor
        if name is None:
            cursor = combined(driver.cursor_factory, self._cursor_class)(driver)
        elif self._binds_on_server:
            cursor = driver.cursor(name)
        else:
            cursor = import_module("django.db.backends.postgresql.base").ServerSideCursor(driver, name=name)
        # psycopg has no public way to give a cursor another connection's adapters.
        cursor._adapters = type(self._adapters)(self._adapters)
        return cursor

    def swap(self, driver: Any, settings: dict[str, Any]) -> dict[str, Any]:
        calls = ["current_setting(%s)"] * len(settings) + ["set_config(%s, %s, true)"] * len(settings)
        values = [*settings, *(each for pair in settings.items() for each in pair)]
        cursor = driver.send(f"SELECT {', '.join(calls)}", values)
        return dict(zip(settings, cursor.fetchall()[0], strict=False))


def _differences(own: Any, driver: Any) -> dict[str, Any]:
    names = {*_ALWAYS, *(name for (name,) in rows(own, _CHOSEN))}
    query = f"SELECT {', '.join(['current_setting(%s, true)'] * len(names))}"
    pairs = zip(names, rows(own, query, *names)[0], rows(driver, query, *names)[0], strict=True)
    found = {name: djangos for name, djangos, ours in pairs if ours not in (None, djangos) and {djangos, ours} - _UTC}
    ((user,),) = rows(own, "SELECT current_user::text")
    if rows(driver, "SELECT current_user <> %s AND pg_has_role(session_user, %s, 'member')", user, user)[0][0]:
        found["role"] = user
    # "$user" in the path means another schema for another user.
    elif (schemas := rows(own, _USERS_SCHEMAS)) != rows(driver, _USERS_SCHEMAS):
        found["search_path"] = schemas[0][0]
    return found
