"""PostgreSQL, PgBouncer and MariaDB.

Nothing is synced to disk, but each commit still reaches the operating system, so it survives `kill`.
"""

import contextlib
import signal
import uuid

import psycopg
import pymysql
from pymysql.constants import ER
from sqlalchemy import make_url

from tests.support.servers.base import HOST, Server, find_program


def _new_name():
    return f"test_{uuid.uuid4().hex[:12]}"


def _connect_to_postgres(port):
    return psycopg.connect(host=HOST, port=port, user="postgres", dbname="postgres", autocommit=True)


def _postgres_answers(port):
    try:
        with _connect_to_postgres(port) as connection:
            connection.execute("SELECT 1")
    except psycopg.OperationalError:
        return False
    return True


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
        with _connect_to_postgres(self.port) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self._url(name)

    def drop_database(self, url):
        """Drop the database, ending any connections to it."""
        with _connect_to_postgres(self.port) as connection:
            connection.execute(f"DROP DATABASE IF EXISTS {make_url(url).database} WITH (FORCE)")

    def _url(self, database):
        return f"postgresql+psycopg://postgres@{HOST}:{self.port}/{database}"

    def _initialise(self):
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync"]
        self._run(self.bin / "initdb", *options, self.folder / "data")

    def _command(self):
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        return [self.bin / "postgres", "-D", self.folder / "data", *settings]

    def _answers(self):
        return _postgres_answers(self.port)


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
        return _postgres_answers(self.port)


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
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute(f"CREATE DATABASE {name} CHARACTER SET utf8mb4")
            if copy_of:
                template = make_url(copy_of).database
                cursor.execute(f"SHOW TABLES FROM {template}")
                for (table,) in cursor.fetchall():
                    cursor.execute(f"CREATE TABLE {name}.{table} LIKE {template}.{table}")
                    cursor.execute(f"INSERT INTO {name}.{table} SELECT * FROM {template}.{table}")
        return self._url(name)

    def drop_database(self, url):
        """Drop the database, ending any connections to it."""
        name = make_url(url).database
        with self._connect() as connection, connection.cursor() as cursor:
            cursor.execute("SELECT id FROM information_schema.processlist WHERE db = %s", [name])
            for (session,) in cursor.fetchall():
                try:
                    cursor.execute("KILL %s", [session])
                except pymysql.MySQLError as error:
                    if error.args[0] != ER.NO_SUCH_THREAD:
                        raise
            cursor.execute(f"DROP DATABASE IF EXISTS {name}")

    def _url(self, database):
        # Otherwise PyMySQL loads the system's certificates for every connection, which is most of its cost.
        return f"mysql+pymysql://root@{HOST}:{self.port}/{database}?charset=utf8mb4&ssl_disabled=true"

    def _connect(self):
        return pymysql.connect(host=HOST, port=self.port, user="root", autocommit=True, ssl_disabled=True)

    def _initialise(self):
        options = ["--auth-root-authentication-method=normal", "--skip-test-db", "--skip-name-resolve"]
        self._run(self._installer, "--no-defaults", *options, *self._arguments)

    def _command(self):
        return [self._program, "--no-defaults", "--skip-name-resolve", *self._arguments]

    def _answers(self):
        with contextlib.suppress(pymysql.OperationalError), self._connect():
            return True
        return False
