"""Django's session on MariaDB and MySQL. Its driver may differ from ours."""

import uuid
from collections.abc import Iterator
from typing import Any

from django.db import IntegrityError

from batch_celery.db.database import Database
from batch_celery.django.orm.sessions import Session, rows, strict_isolation
from batch_celery.model.raising import contextmanager

# Those that can change what a statement means, or whether it succeeds.
_VARIABLES = (
    *("sql_mode", "time_zone", "collation_connection", "group_concat_max_len", "div_precision_increment"),
    *("foreign_key_checks", "sql_auto_is_null", "sql_safe_updates", "lc_time_names", "default_week_format"),
    *("innodb_lock_wait_timeout", "lock_wait_timeout", "block_encryption_mode", "default_storage_engine"),
)
_TIME = 11  # The protocol's code for the type.


class MySQLSession(Session):
    def __init__(self, wrapper: Any, driver: Any) -> None:
        super().__init__(wrapper, driver)
        own = wrapper.connection
        self._integrity_codes = wrapper.create_cursor().codes_for_integrityerror
        self._decoders_name = _decoders_name(driver)
        djangos = getattr(own, _decoders_name(own))
        if _decoders_name(own) == self._decoders_name:
            self._converters = {self._decoders_name: djangos, "encoders": own.encoders}
        else:
            self._converters = {self._decoders_name: getattr(driver, self._decoders_name) | {_TIME: djangos[_TIME]}}
        values, defaults = (dict(rows(own, f"SHOW {scope} VARIABLES")) for scope in ("SESSION", "GLOBAL"))
        ours = dict(rows(driver, "SHOW SESSION VARIABLES"))
        changed = [name for name in _VARIABLES if values.get(name) not in (defaults.get(name), ours.get(name))]
        self.settings = dict(zip(changed, rows(own, _select(changed))[0], strict=True)) if changed else {}

    @classmethod
    def is_same_database(cls, wrapper: Any, driver: Any) -> bool:
        # A named lock belongs to one server, and ends with its connection.
        lock = f"batch_celery/{uuid.uuid4().hex}"
        djangos = rows(wrapper.connection, "SELECT GET_LOCK(%s, 0), DATABASE()", lock)
        return djangos == rows(driver, "SELECT IS_USED_LOCK(%s) IS NOT NULL, DATABASE()", lock)

    @classmethod
    def obstacle(cls, wrapper: Any, database: Database) -> str | None:
        level = wrapper.isolation_level or "read committed"
        return None if level.startswith("read") else strict_isolation(wrapper, level)

    def cursor(self, driver: Any, name: str | None) -> Any:
        return driver.cursor()

    def swap(self, driver: Any, settings: dict[str, Any]) -> dict[str, Any]:
        (before,) = driver.send(_select(list(settings)))
        driver.send("SET " + ", ".join(f"{name} = %s" for name in settings), list(settings.values()))
        return dict(zip(settings, before, strict=True))

    @contextmanager
    def in_force(self, driver: Any, statement: str) -> Iterator[None]:
        with super().in_force(driver, statement):
            ours = {name: getattr(driver, name) for name in self._converters}
            _assign(driver, self._converters)
            try:
                yield
            except driver.OperationalError as error:
                if error.args[0] in self._integrity_codes:
                    raise IntegrityError(*error.args) from error
                raise
            finally:
                _assign(driver, ours)


def _decoders_name(connection: Any) -> str:
    """PyMySQL's name for them, or else mysqlclient's."""
    return "decoders" if hasattr(connection, "decoders") else "converter"


def _select(names: list[str]) -> str:
    return f"SELECT {', '.join(f'@@{name}' for name in names)} LIMIT 1"


def _assign(driver: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(driver, name, value)
