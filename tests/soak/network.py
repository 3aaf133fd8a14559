"""The way from the workers and the client to the servers: a proxy for each, and a user that can be made read-only."""

import contextlib

import sqlalchemy as sa

from tests.support.proxy import Proxy
from tests.support.servers import MariaDB, PgBouncer


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self.proxies = []
        self.databases = []
        """The server and the name of each database that can be made read-only."""

    def to_server(self, url):
        self.proxies.append(self.enter_context(Proxy(url)))
        return self.proxies[-1].url

    def to_database(self, server, url):
        if server is None:
            return url
        url = sa.make_url(url)
        server = server.postgres if isinstance(server, PgBouncer) else server
        if isinstance(server, MariaDB):
            # Root may write to a server that is read-only.
            administer(server, "CREATE USER IF NOT EXISTS app", f"GRANT ALL ON {url.database}.* TO app")
            url = url.set(username="app")
        self.databases.append((server, url.database))
        return self.to_server(url.render_as_string(hide_password=False))


def administer(server, *statements):
    with sa.create_engine(server.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def set_read_only(server, name, read_only):
    """On PostgreSQL, sessions that begin meanwhile stay read-only, as on a primary that was demoted."""
    if isinstance(server, MariaDB):
        # It waits for the statements that are running, and one of those may be waiting for a frozen worker.
        with contextlib.suppress(sa.exc.OperationalError) if read_only else contextlib.nullcontext():
            administer(server, "SET lock_wait_timeout = 2", f"SET GLOBAL read_only = {int(read_only)}")
    elif read_only:
        ending = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{name}'"
        administer(server, f"ALTER DATABASE {name} SET default_transaction_read_only = on", ending)
    else:
        administer(server, f"ALTER DATABASE {name} RESET default_transaction_read_only")
