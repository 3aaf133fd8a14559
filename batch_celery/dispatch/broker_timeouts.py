"""The transport options that end a wait on a silent broker. Kombu has none by default."""

from batch_celery.dispatch.internals.kombu_connection import AMQP, REDIS, Connection, driver

# A worker has about five connections to Redis. It finds them silent one after another, so the waits add up.
_LONGEST_REDIS_WAIT = 5.0


def timeout_options(connection: Connection, seconds: float) -> dict[str, float]:
    if driver(connection) == REDIS:
        names = ("socket_timeout", "socket_connect_timeout", "health_check_interval")
        return dict.fromkeys(names, min(seconds, _LONGEST_REDIS_WAIT))
    return dict.fromkeys(("read_timeout", "write_timeout"), seconds) if driver(connection) == AMQP else {}
