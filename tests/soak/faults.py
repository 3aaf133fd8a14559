"""The faults. None of them waits for its consequences, so they overlap."""

import contextlib
import signal
import time

import psutil
import sqlalchemy as sa

from batch_celery.dispatch import messages
from tests.soak.network import set_read_only
from tests.soak.standstills import SECONDS_STILL
from tests.support.cluster import QUICK
from tests.support.servers import MariaDB, Postgres, Redis
from tests.support.waiting import wait_until

WORKERS = 3
SLOTS = 3


class Faults:
    def __init__(self, cluster, workload, random, databases, broker, network):
        self.cluster, self.workload, self.random = cluster, workload, random
        self.databases, self.broker = databases, broker
        self.network = network
        self.workers = []
        self.frozen = {}
        """When each frozen worker is to go on."""
        self.read_only = {}
        """When each read-only database is to take writes again."""
        self.weights = {
            self.kill_process: 5,
            self.kill_worker: 3,
            self.kill_all_workers: 0.5,
            self.freeze_briefly: 2,
            self.freeze_past_removal: 4,
            self.warm_shutdown: 2,
            self.cold_shutdown: 1,
            self.stop_job: 1,
            self.restart_database: 1,
            self.drop_connections: 2,
            self.stall_connection: 3,
            self.drop_packets: 3,
            self.half_close_connection: 3,
            self.read_only_briefly: 1,
            self.read_only_for_long: 0.1,
            self.duplicate_messages: 1 if broker else 0,
            self.restart_broker: 0.7 if isinstance(broker, Redis) else 0.2 if broker else 0,
            self.flush_broker: 1 if isinstance(broker, Redis) else 0,
        }

    def plan(self, count):
        return self.random.choices(list(self.weights), list(self.weights.values()), k=count)

    def mend(self):
        """End the faults that are due, and replace the workers that have gone."""
        for database, due in list(self.read_only.items()):
            if time.monotonic() >= due:
                set_read_only(*database, False)
                del self.read_only[database]
        for worker, due in list(self.frozen.items()):
            if time.monotonic() >= due:
                worker.thaw()
                del self.frozen[worker]
        self.workers = [worker for worker in self.workers if worker.running]
        while len(self.workers) - len(self.frozen) < WORKERS:
            # With a broker, the workers disagree about the mode.
            mode = self.random.choice(["broker", "broker", "database"]) if self.broker else "database"
            self.workers.append(self.cluster.start(conf={"batch_mode": mode}, concurrency=SLOTS, wait=False))

    def kill_process(self):
        worker = self._victim()
        with contextlib.suppress(psutil.NoSuchProcess):
            self.random.choice(worker.children() or [psutil.Process(worker.pid)]).kill()

    def kill_worker(self):
        self._victim().kill()

    def kill_all_workers(self):
        for worker in self.workers:
            worker.kill()
        self.frozen.clear()

    def freeze_briefly(self):
        self._freeze(self.random.uniform(0.1, 1) * QUICK["batch_remove_after"])

    def freeze_past_removal(self):
        self._freeze(self.random.uniform(1.5, 2.5) * QUICK["batch_remove_after"])

    def warm_shutdown(self):
        self._victim().terminate()

    def cold_shutdown(self):
        self._victim().send_signal(signal.SIGQUIT)

    def stop_job(self):
        if runs := [(run, execution) for run, execution in list(self.workload.live.items()) if execution]:
            self.workload.stop(*self.random.choice(runs))

    def restart_database(self):
        server = self.random.choice(self.databases)
        self.random.choice([server.stop, server.kill])()
        server.start()
        wait_until(self._repository_answers, what="the repository")  # PgBouncer takes a moment longer

    def drop_connections(self):
        server = self.random.choice([each for each in self.databases if isinstance(each, Postgres | MariaDB)])
        listing, ending = "SELECT id FROM information_schema.processlist WHERE db LIKE 'test%%'", "KILL {}"
        if isinstance(server, Postgres):
            listing = "SELECT pid FROM pg_stat_activity WHERE datname LIKE 'test%%'"
            ending = "SELECT pg_terminate_backend({})"
        with sa.create_engine(server.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT").connect() as connection:
            for session in connection.exec_driver_sql(listing).scalars().all():
                with contextlib.suppress(sa.exc.OperationalError):  # it has gone already
                    connection.exec_driver_sql(ending.format(session))

    def stall_connection(self):
        self._break_connection("stall")

    def drop_packets(self):
        self._break_connection("drop")

    def half_close_connection(self):
        self._break_connection("half_close")

    def read_only_briefly(self):
        self._make_read_only(self.random.uniform(0.2, 1.5) * QUICK["batch_remove_after"])

    def read_only_for_long(self):
        self._make_read_only(1.5 * SECONDS_STILL)

    def duplicate_messages(self):
        """Send each open unit's latest message again, and the one before it."""
        query = "SELECT job_name, id, attempt FROM batch_unit WHERE phase IS NOT NULL"
        with self.cluster.db.connect() as connection:
            units = connection.exec_driver_sql(query).all()
        batch = self.cluster.batch
        with batch.app.connection_for_write() as connection:
            for job, unit, attempt in units:
                for number in {attempt, max(0, attempt - 1)}:
                    pointer = [batch.repository.id, job, unit, number]
                    batch.app.send_task(messages.BROKER_TASK, pointer, connection=connection)

    def restart_broker(self):
        self.broker.kill()
        self.broker.start()

    def flush_broker(self):
        self.broker.flush()

    def _repository_answers(self):
        with contextlib.suppress(sa.exc.OperationalError), self.cluster.db.connect() as connection:
            return connection.exec_driver_sql("SELECT 1").scalar()
        return False

    def _victim(self):
        """A worker that is running a step, if there is one."""
        busy = []
        with contextlib.suppress(sa.exc.OperationalError), self.cluster.db.connect() as connection:
            busy = (
                connection.exec_driver_sql("SELECT node_name FROM batch_unit WHERE phase = 'running'").scalars().all()
            )
        awake = [worker for worker in self.workers if worker not in self.frozen]
        return self.random.choice([worker for worker in awake if worker.name in busy] or awake)

    def _break_connection(self, fault):
        """Any connection as it is, or the next one to get to a moment that matters."""
        proxy = self.random.choice(self.network.proxies)
        moment = self.random.choice([None, None, b"COMMIT", b"INSERT INTO numbers"])
        if moment is None or not proxy.url.startswith(("postgresql", "mysql")):
            proxy.strike(fault, rng=self.random)
        else:
            proxy.when(moment, fault, lose=self.random.choice(["request", "answer"]))

    def _make_read_only(self, seconds):
        database = self.random.choice(self.network.databases)
        self.read_only[database] = max(time.monotonic() + seconds, self.read_only.get(database, 0))
        set_read_only(*database, True)

    def _freeze(self, seconds):
        worker = self._victim()
        worker.signal_group(signal.SIGSTOP)
        self.frozen[worker] = time.monotonic() + seconds
