"""The entries of DATABASES as URLs. Each names Django's own driver, and has the connection arguments in its query."""

import os
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from django.db import connections

from batch_celery.db.connections import parse_url
from batch_celery.errors import ConfigurationError

# These say how Django converts values and runs statements, not how the database is reached.
_DJANGOS_OWN = ("client_flag", "context", "conv", "cursor_factory", "cursorclass", "prepare_threshold")
_DRIVERS = {"MySQLdb": "mysqldb", "sqlite3.dbapi2": "pysqlite"}
_DEFAULT_PORTS = {"postgresql": 5432, "mysql": 3306}


def url_of(alias: str, *, read_only: bool = False) -> sa.URL:
    """The database that `alias` names at this moment. While Django's tests run, that is the test database."""
    if alias not in connections:
        raise ConfigurationError(f"DATABASES has no alias {alias!r}. Its aliases are: {', '.join(connections)}.")
    connection: Any = connections[alias]
    entry = f"DATABASES[{alias!r}]"
    if (primary := connection.settings_dict["TEST"]["MIRROR"]) and not read_only:
        raise ConfigurationError(f"{entry} is a replica of {primary!r}, and jobs must write. Use {primary!r}.")
    return url_from(connection, entry)


def url_from(connection: Any, entry: str) -> sa.URL:
    """The database of one of Django's connections. `entry` is what messages call it."""
    if connection.vendor == "sqlite":
        return parse_url(_sqlite_url(connection, entry), entry)
    if connection.vendor not in _DEFAULT_PORTS:
        raise ConfigurationError(
            f"{entry} has the ENGINE {connection.settings_dict['ENGINE']!r}, which batch jobs do not support. "
            "Give them a PostgreSQL, MariaDB, MySQL or SQLite database, with batch_database_url or a step's database=."
        )
    return parse_url(_server_url(connection, entry), entry)


def aliases_of(url: sa.URL) -> list[str]:
    """The aliases that name the same database as `url`, whatever their user and driver. An exact match comes first."""
    found = {}
    for alias in connections:
        with suppress(ConfigurationError):  # Jobs cannot use that one.
            found[alias] = url_of(alias)
    same = [alias for alias, each in found.items() if identity(each) == identity(url)]
    return sorted(same, key=lambda alias: found[alias] != url)


def scheme_of(connection: Any) -> str:
    """SQLAlchemy's name for the database and the driver of one of Django's connections."""
    driver = connection.Database.__name__
    return f"{connection.vendor}+{_DRIVERS.get(driver, driver)}"


def vendor_of(url: sa.URL) -> str:
    """Django's name for the kind of database."""
    return url.get_backend_name().replace("mariadb", "mysql")


def _sqlite_url(connection: Any, entry: str) -> sa.URL:
    name = os.fspath(connection.settings_dict["NAME"])
    if connection.is_in_memory_db():
        raise ConfigurationError(
            f"{entry} is an in-memory SQLite database, which a job's connections cannot share. Set its NAME to a "
            'file. For tests, add "TEST": {"NAME": BASE_DIR / "test.sqlite3"} to it.'
        )
    return sa.URL.create("sqlite", database=name)


def _server_url(connection: Any, entry: str) -> sa.URL:
    arguments = {name: value for name, value in connection.get_connection_params().items() if name not in _DJANGOS_OWN}
    if isinstance(arguments.get("ssl"), dict):
        arguments |= {f"ssl_{name}": value for name, value in arguments.pop("ssl").items()}
    if role := connection.settings_dict["OPTIONS"].get("assume_role"):
        escaped = role.replace("\\", "\\\\").replace(" ", "\\ ")
        arguments["options"] = f"{arguments.get('options', '')} -c role={escaped}".lstrip()
    parts: dict[str, Any] = {
        "username": arguments.pop("user", None),
        "password": arguments.pop("password", None) or arguments.pop("passwd", None),
        "database": arguments.pop("dbname", None) or arguments.pop("database", None),
    }
    # A socket's folder or a list of hosts fits only in the query.
    if not {"/", ",", "@"} & set(arguments.get("host", "")):
        parts |= {"host": arguments.pop("host", None), "port": int(arguments.pop("port", 0)) or None}
    if connection.vendor == "mysql" and parts.get("host") == "localhost":
        arguments["host"] = "localhost"  # mysqlclient then uses its Unix socket, as it does for Django.
    # A driver would take the text "False" for true.
    query = {name: _text(value, name, entry) for name, value in arguments.items() if not _is_unset(value)}
    return sa.URL.create(scheme_of(connection), query=query, **parts)


def _is_unset(value: object) -> bool:
    return value is None or value is False


def _text(value: object, option: str, entry: str) -> str:
    if not isinstance(value, str | int | float | os.PathLike):
        raise ConfigurationError(
            f"The option {option!r} of {entry} is a {type(value).__name__}, and batch jobs can pass on only text, "
            "numbers and paths. Write the option in one of those forms, or name the database by its URL."
        )
    return str(int(value) if isinstance(value, bool) else value)


def identity(url: sa.URL) -> tuple[object, ...]:
    """What identifies a database. The user, the password and the driver do not."""
    backend = vendor_of(url)
    host = url.query.get("host") or url.query.get("unix_socket") or url.host
    port = url.query.get("port") or url.port or _DEFAULT_PORTS.get(backend)
    # An option file or a service may be all that names the server.
    indirect = [url.query.get(name) for name in ("service", "read_default_file", "read_default_group")]
    return backend, "localhost" if host in (None, "127.0.0.1", "::1") else host, str(port), url.database, *indirect
