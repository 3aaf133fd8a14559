"""Measures, on default settings, the seconds from a fault of the network until a job gets on again."""

import argparse
import contextlib
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.soak.network import Network, set_read_only
from tests.support.cluster import Cluster
from tests.support.proxy import Proxy
from tests.support.servers import MariaDB, PgBouncer, Postgres, RabbitMQ, Redis
from tests.support.waiting import wait_until
from tests.support.workers import Workers

READ_ONLY_SECONDS = 8


def at_commit(fault, lose="request"):
    def strike(network):
        def is_commit(link, data):
            return b"COMMIT" in data and b"COMMITTED" not in data

        assert network.proxies[0].when(is_commit, fault, after=b"INSERT INTO numbers", lose=lose).wait(60)

    return strike


def read_only(network):
    set_read_only(*network.databases[0], True)
    time.sleep(READ_ONLY_SECONDS)
    set_read_only(*network.databases[0], False)


FAULTS = {
    "The answer to a COMMIT never comes": at_commit("stall", "answer"),
    "Packets are dropped, from a COMMIT on": at_commit("drop"),
    "A connection is closed toward the worker only": at_commit("half_close"),
    "All of the worker's connections stall": lambda network: network.proxies[0].strike("stall"),
    f"Writes are allowed again after {READ_ONLY_SECONDS} s": read_only,
}


@contextlib.contextmanager
def cluster_on(url, broker_url="batch://"):
    with tempfile.TemporaryDirectory() as folder:
        cluster = Cluster(Workers(Path(folder)), url, broker_url, conf={}, transferable=True)
        with contextlib.closing(cluster):
            cluster.batch.migrate()
            yield cluster


def database_fault(server, fault):
    """One worker of two slots, and a transferable chunk step that commits every 0.3 s."""
    url = server.create_database()
    with Network() as network, cluster_on(url) as cluster:
        cluster.start(conf={"batch_database_url": network.to_database(server, url)}, concurrency=2)
        cluster.launch("load", rows=100_000, pause=0.025)
        wait_until(cluster.numbers, what="the first commit")
        fault(network)
        began, before = time.monotonic(), len(cluster.numbers())
        # The commit that was under way may have got through.
        wait_until(lambda: len(cluster.numbers()) > before + 10, 120, "a later commit")
        return time.monotonic() - began


def broker_fault(postgres, broker):
    """All of an idle worker's connections to its broker stall, and then a job is launched."""
    url = broker.create_database() if isinstance(broker, Redis) else broker.create_vhost()
    with Proxy(url) as proxy, cluster_on(postgres.create_database(), url) as cluster:
        cluster.start(conf={"broker_url": proxy.url}, concurrency=2)
        cluster.ends(cluster.launch("note"))
        proxy.strike("stall")
        began = time.monotonic()
        cluster.ends(cluster.launch("note", run="2"), timeout=120)
        return time.monotonic() - began


def cell(futures):
    times = [future.result() for future in futures]
    return f"{statistics.median(times):.0f} ({max(times):.0f})"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak.broken_connections", description=__doc__)
    parser.add_argument("--samples", type=int, default=3)
    samples = range(parser.parse_args().samples)
    with contextlib.ExitStack() as stack:
        postgres, mariadb, redis, rabbitmq = (
            stack.enter_context(kind()) for kind in (Postgres, MariaDB, Redis, RabbitMQ)
        )
        servers = {"PostgreSQL": postgres, "PgBouncer": stack.enter_context(PgBouncer(postgres)), "MariaDB": mariadb}
        # One at a time on each server, since MariaDB can only be read-only as a whole.
        lanes = {name: stack.enter_context(ThreadPoolExecutor(1)) for name in (*servers, "brokers")}
        brokers = {
            name: [lanes["brokers"].submit(broker_fault, postgres, broker) for _ in samples]
            for name, broker in {"Redis": redis, "RabbitMQ": rabbitmq}.items()
        }
        print("| Fault |", " | ".join(servers), "|\n|" + " --- |" * (len(servers) + 1))
        for fault_name, fault in FAULTS.items():
            rows = [
                [lanes[name].submit(database_fault, each, fault) for _ in samples] for name, each in servers.items()
            ]
            print(f"| {fault_name} |", " | ".join(map(cell, rows)), "|", flush=True)
        print("\nA silent broker:", ", ".join(f"{name} {cell(futures)}" for name, futures in brokers.items()))
    print(f"Seconds: the median of {len(samples)}, and the longest in brackets.")


if __name__ == "__main__":
    main()
