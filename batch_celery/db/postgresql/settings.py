"""Repeating a step's session settings on PostgreSQL."""

import re

import sqlalchemy as sa

from batch_celery.db.drivers.setting_log import Setting

_SET_CONFIG = re.compile(r"set_config\s*\(\s*(?:'([\w.]+)'|%\((\w+)\)s)?", re.I)
_ALL_LOCAL = re.compile(r"(?!.*false).*,\s*true\s*\)", re.I | re.S)


def with_values(connection: sa.Connection, setting: Setting) -> list[Setting]:
    """Replace calls of set_config by calls that set the present values. Any other statement is kept as it is."""
    statement, parameters = setting
    names = [name or (key and parameters[key]) for name, key in _SET_CONFIG.findall(statement)]
    if not names or not all(names) or ";" in statement.rstrip("; \n"):
        return [setting]
    if _ALL_LOCAL.match(statement):
        return []
    return [["SELECT pg_catalog.set_config(%s, %s, false)", [name, _value_of(connection, name)]] for name in names]


def _value_of(connection: sa.Connection, name: str) -> object:
    return connection.exec_driver_sql("SELECT current_setting(%s, true)", (name,)).scalar()
