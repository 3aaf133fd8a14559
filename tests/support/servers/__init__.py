"""Throwaway servers, run from the installed binaries on loopback. None of this needs pytest.

with Postgres() as postgres:
    url = postgres.create_database()
    postgres.kill()
    postgres.start()  # the same port and data
"""

from tests.support.servers.base import NotInstalled, Port, Server
from tests.support.servers.brokers import RabbitMQ, Redis
from tests.support.servers.databases import MariaDB, PgBouncer, Postgres

__all__ = ["MariaDB", "NotInstalled", "PgBouncer", "Port", "Postgres", "RabbitMQ", "Redis", "Server"]
