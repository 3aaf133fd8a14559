"""PostgreSQL, PgBouncer and MariaDB.

Nothing is synced to disk, but each commit still reaches the operating system, so it survives `kill`.

The URLs name the drivers in TEST_DRIVERS, such as `TEST_DRIVERS=psycopg2,mysqlclient`, or else the installed ones.
"""

import contextlib
import functools
import importlib.util
import os
import signal
import uuid

import sqlalchemy as sa
from sqlalchemy import make_url

from tests.support.servers.base import HOST, Server, find_program

_NO_SUCH_THREAD = 1094
_MODULES = {"psycopg": "psycopg", "psycopg2": "psycopg2", "pymysql": "pymysql", "mysqlclient": "MySQLdb"}


def _choose(*drivers):
    wanted = os.environ.get("TEST_DRIVERS", "").lower().replace(",", " ").split()
    assert set(wanted) <= set(_MODULES), f"TEST_DRIVERS may name only {', '.join(_MODULES)}."
    installed = [name for name in drivers if importlib.util.find_spec(_MODULES[name])]
    return next(name for name in (*wanted, *installed, *drivers) if name in drivers)


POSTGRES_DRIVER = _choose("psycopg", "psycopg2")
MYSQL_DRIVER = _choose("pymysql", "mysqlclient")


def _new_name():
    return f"test_{uuid.uuid4().hex[:12]}"


@functools.cache
def _engine(url):
    return sa.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)


def _connect(url):
    return _engine(url).connect()


def _answers(url):
    with contextlib.suppress(sa.exc.DBAPIError), _connect(url) as connection:
        connection.exec_driver_sql("SELECT 1")
        return True
    return False


class Postgres(Server):
    """`settings` are further server settings, such as `fsync="on"` for a benchmark."""

    stop_signal = signal.SIGINT  # SIGTERM would wait for the clients to leave
    abort_signal = signal.SIGQUIT  # SIGKILL would leak a shared memory segment

    def __init__(self, **settings):
        self.bin = find_program("initdb", "postgresql", "/usr/lib/postgresql/*/bin").resolve().parent
        super().__init__()
        self.url = self._url("postgres")
        self._settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "dynamic_shared_memory_type": "mmap",
            "max_connections": 300,
            "fsync": "off",
            "full_page_writes": "off",
        } | settings

    def create_database(self, copy_of=None):
        """`copy_of` is the URL of a database that nobody is connected to."""
        name, template = _new_name(), make_url(copy_of).database if copy_of else "template1"
        with _connect(self.url) as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self._url(name)

    def drop_database(self, url):
        """Drop the database, ending any connections to it."""
        with _connect(self.url) as connection:
            connection.exec_driver_sql(f"DROP DATABASE IF EXISTS {make_url(url).database} WITH (FORCE)")

    def _url(self, database):
        return f"postgresql+{POSTGRES_DRIVER}://postgres@{HOST}:{self.port}/{database}"

    def _initialise(self):
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        self._run(self.bin / "initdb", *options, self.folder / "data")

    def _command(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        return [self.bin / "postgres", "-D", self.folder / "data", *settings]

    def _answers(self):
        return _answers(self.url)


class PgBouncer(Server):
    """A transaction-mode pool in front of every database of a running `Postgres`."""

    stop_signal = signal.SIGQUIT  # the one signal that means "now" in every version

    def __init__(self, postgres, **settings):
        self._program = find_program("pgbouncer", "pgbouncer")
        super().__init__()
        self.postgres = postgres
        self.url = self.url_for(postgres.url)
        self._settings = {
            "listen_addr": HOST,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "trust",
            "auth_file": self._write("users.txt", '"postgres" ""\n'),
            "pool_mode": "transaction",
            "max_client_conn": 300,
            # Changing connection at every chance shows up code that relies on session state.
            "server_round_robin": 1,
            "server_login_retry": 1,
        } | settings

    def url_for(self, direct_url):
        """The same database, reached through the pool."""
        return make_url(direct_url).set(port=self.port).render_as_string(hide_password=False)

    def create_database(self):
        return self.url_for(self.postgres.create_database())

    def drop_database(self, url):
        self.postgres.drop_database(url)

    def _command(self):
        lines = ["[databases]", f"* = host={HOST} port={self.postgres.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in self._settings.items()]
        return [self._program, self._write("pgbouncer.ini", "\n".join(lines) + "\n")]

    def _answers(self):
        return _answers(self.url)


class MariaDB(Server):
    """`settings` are further server options, such as `innodb_buffer_pool_size="1G"`."""

    def __init__(self, **settings):
        self._program = find_program("mariadbd", "mariadb-server")
        self._installer = find_program("mariadb-install-db", "mariadb-server")
        super().__init__()
        self.url = self._url("")
        settings = {
            "datadir": self.folder / "data",
            "tmpdir": self.folder,
            "socket": self.folder / "socket",
            "bind_address": HOST,
            "port": self.port,
            "max_connections": 300,
            "character_set_server": "utf8mb4",
            "debug_no_sync": 1,
            "innodb_flush_method": "nosync",
            "innodb_flush_log_at_trx_commit": 2,
            "innodb_doublewrite": 0,
            "innodb_file_per_table": 0,
            "innodb_log_file_size": "32M",
        } | settings
        self._arguments = [f"--{name}={value}" for name, value in settings.items()]

    def create_database(self, copy_of=None):
        """`copy_of` is the URL of a database whose tables and rows it starts with."""
        name = _new_name()
        with _connect(self.url) as connection:
            connection.exec_driver_sql(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
            if copy_of:
                template = make_url(copy_of).database
                for table in connection.exec_driver_sql(f"SHOW TABLES FROM {template}").scalars().all():
                    connection.exec_driver_sql(f"CREATE TABLE {name}.{table} LIKE {template}.{table}")
                    connection.exec_driver_sql(f"INSERT INTO {name}.{table} SELECT * FROM {template}.{table}")
        return self._url(name)

    def drop_database(self, url):
        """Drop the database, ending any connections to it."""
        name = make_url(url).database
        with _connect(self.url) as connection:
            sessions = connection.exec_driver_sql(
                "SELECT id FROM information_schema.processlist WHERE db = %s", (name,)
            )
            for session in sessions.scalars().all():
                try:
                    connection.exec_driver_sql(f"KILL {session}")
                except sa.exc.DBAPIError as error:
                    if error.orig.args[0] != _NO_SUCH_THREAD:
                        raise
            connection.exec_driver_sql(f"DROP DATABASE IF EXISTS {name}")

    def _url(self, database):
        place = f"root@{HOST}:{self.port}/{database}?charset=utf8mb4"
        # Otherwise PyMySQL loads the system's certificates for every connection, which is most of its cost.
        return f"mysql+pymysql://{place}&ssl_disabled=true" if MYSQL_DRIVER == "pymysql" else f"mysql+mysqldb://{place}"

    def _initialise(self):
        options = ["--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve"]
        self._run(self._installer, "--no-defaults", *options, *self._arguments)

    def _command(self):
        return [self._program, "--no-defaults", "--skip-name-resolve", *self._arguments]

    def _answers(self):
        return _answers(self.url)
