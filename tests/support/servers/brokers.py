"""Redis and RabbitMQ."""

import contextlib
import itertools
import uuid

import amqp
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.processes import Process
from tests.support.servers.base import HOST, Port, Server, find_program


class Redis(Server):
    """Keeps its data over `stop` and `kill`; call `flush` to lose it."""

    DATABASES = 64

    def __init__(self):
        self._program = find_program("redis-server", "redis-server")
        super().__init__()
        self.url = f"redis://{HOST}:{self.port}/0"
        self._numbers = itertools.cycle(range(1, self.DATABASES))

    def create_database(self):
        """Empty the next numbered database and return its URL. Kombu keeps broadcasts apart by that number too."""
        number = next(self._numbers)
        with self._client(number) as client:
            client.flushdb()
        return f"redis://{HOST}:{self.port}/{number}"

    def flush(self):
        """Empty every database."""
        with self._client() as client:
            client.flushall()

    def _client(self, number=0):
        return redis.Redis(HOST, self.port, number, retry=Retry(NoBackoff(), 0))

    def _command(self):
        options = ["--bind", HOST, "--port", self.port, "--dir", self.folder, "--databases", self.DATABASES]
        return [self._program, *options, "--save", "", "--appendonly", "yes", "--appendfsync", "no"]

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError), self._client() as client:
            return client.ping()
        return False


class RabbitMQ(Server):
    """A node with its own name, cookie, distribution port and epmd, so it never meets another."""

    def __init__(self):
        # Debian's scripts on PATH switch to the system service's user and folders.
        self._program = find_program("rabbitmq-server", "rabbitmq-server", "/usr/lib/rabbitmq/bin")
        self._epmd = find_program("epmd", "rabbitmq-server")
        super().__init__()
        self.url = self._url("/")
        self._epmd_port, distribution_port = (self._cleanup.enter_context(Port()) for _ in range(2))
        erlang = "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +S 1:1 +sbwt none"
        self._env |= {
            "LC_ALL": "C.UTF-8",
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(self._epmd_port),
            "RABBITMQ_NODENAME": f"batch{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(distribution_port),
            "RABBITMQ_CONF_ENV_FILE": str(self._write("rabbitmq-env.conf", "")),
            "RABBITMQ_CONFIG_FILE": str(self._write("rabbitmq.conf", f"listeners.tcp.1 = {HOST}:{self.port}\n")),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(self.folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self._write("enabled_plugins", "[].\n")),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ERL_ARGS": erlang,
            "RABBITMQ_CTL_ERL_ARGS": erlang,
        }

    def create_vhost(self):
        """Add an empty virtual host and return its URL."""
        name = f"test_{uuid.uuid4().hex[:12]}"
        self.control("add_vhost", name)
        self.control("set_permissions", "-p", name, "guest", ".*", ".*", ".*")
        return self._url(name)

    def control(self, *arguments):
        """Run rabbitmqctl against this node."""
        with Port() as port:
            self._env["RABBITMQ_CTL_DIST_PORT_MIN"] = self._env["RABBITMQ_CTL_DIST_PORT_MAX"] = str(port)
            self._run(self._program.with_name("rabbitmqctl"), *arguments)

    def _url(self, vhost):
        return f"amqp://guest:guest@{HOST}:{self.port}/{vhost}"

    def _initialise(self):
        # Left to itself, Erlang starts epmd as a daemon that nothing ever stops.
        command = [self._epmd, "-address", HOST, "-port", self._epmd_port]
        self._cleanup.callback(Process(command, self.folder / "epmd.log", **self._options).kill)

    def _command(self):
        return [self._program]

    def _answers(self):
        with contextlib.suppress(OSError, amqp.AMQPError), amqp.Connection(f"{HOST}:{self.port}"):
            return True
        return False
