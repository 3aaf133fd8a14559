"""The sets of servers that the soak runs on."""

import contextlib
import functools

from tests.soak.rounds import run_round
from tests.support.servers import MariaDB, PgBouncer, Postgres, RabbitMQ, Redis

# The repository, the database of `database=`, and the broker.
SETUPS = {
    "postgresql": (Postgres, MariaDB, Redis),
    "mariadb": (MariaDB, Postgres, None),
    "sqlite": (None, Postgres, None),
    "pgbouncer": (PgBouncer, None, None),
    "rabbitmq": (Postgres, Postgres, RabbitMQ),
}


def run_setup(name, folder, seed, count):
    """Run one round on servers of its own, since its faults restart them."""
    folder.mkdir()
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(kind):
            return kind and stack.enter_context(kind(server(Postgres)) if kind is PgBouncer else kind())

        return run_round(folder, f"{seed} {name}", count, *map(server, SETUPS[name]))
