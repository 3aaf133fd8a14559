"""Procrastinate. It has no join, so the client waits until no job is open, and then adds up those that succeeded."""

import sys
import time
from contextlib import contextmanager

import procrastinate
import psycopg

POLL = 0.02


class Jobs:
    def __init__(self, url):
        self.url = url
        self.app = app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))

        @app.task(name="same")
        async def same(value):
            pass

        @app.task(name="increment")
        async def increment(value, last):
            if value < last:
                await increment.defer_async(value=value + 1, last=last)

        self.same, self.increment = same, increment

    def fan(self, count):
        ids = self.same.batch_defer(*({"value": number} for number in range(count)))
        return self._once_done("sum", min(ids))

    def sequence(self, count):
        return self._once_done("max", self.increment.defer(value=1, last=count))

    def _once_done(self, aggregate, first_id):
        with psycopg.connect(self.url, autocommit=True) as db:
            while db.execute("SELECT FROM procrastinate_jobs WHERE status IN ('todo', 'doing') LIMIT 1").rowcount:
                time.sleep(POLL)
            values = f"SELECT {aggregate}((args->>'value')::int) FROM procrastinate_jobs"
            return db.execute(f"{values} WHERE status = 'succeeded' AND id >= %s", [first_id]).fetchone()[0]


@contextmanager
def start(rig):
    with rig.database() as url:
        jobs = Jobs(url)
        with jobs.app.open():
            jobs.app.schema_manager.apply_schema()
            with rig.two_processes(__name__, url):
                yield jobs


if __name__ == "__main__":
    worker = Jobs(sys.argv[1]).app
    print("ready", flush=True)
    worker.run_worker(concurrency=1)
